"""A model whose requests a test can hold inside a worker, and let go."""

import json
from pathlib import Path
from tempfile import mkdtemp

from pixserve.archiver.layout import lay_out
from pixserve.archiver.model import resolve
from pixserve.archiver.packing import pack
from tests.support import UPSCALER, eventually, write

QUICK = {"runtime": "torch", "precision": "fp32"}
SCRIPT = """
    import ctypes, json, os, pathlib, threading, time

    def load_model(path):
        return {load}

    def predict(model, payload):
        asked = json.loads(payload)
        if "gate" in asked:
            gate = pathlib.Path(asked["gate"])
            (gate / f"entered-{{os.getpid()}}").touch()
            while not (gate / "open").exists():
                time.sleep(0.02)
        if asked.get("hold"):  # a native call that keeps the interpreter's lock
            threading.Timer(1, ctypes.PyDLL(None).sleep, [9999]).start()
        echo = "." * asked["padding"] if "padding" in asked else asked.get("echo")
        facts = {{"model": model, "pid": os.getpid(), "echo": echo}}
        return json.dumps(facts | {{"started": time.monotonic()}})
"""


def archive(path, model=UPSCALER, settings=QUICK, **files):
    """Packed without a dry run, which is slow and would refuse the broken ones."""
    scratch = Path(mkdtemp(dir=path.parent))
    name = path.name.partition(".")[0]
    lay_out(resolve(model, scratch, name=name, settings=settings, **files), scratch / "model")
    pack(scratch / "model", path)
    return path


def gated(path, load="'first'", **settings):
    """`load` is an expression, whose value each reply repeats."""
    script = write(Path(mkdtemp(dir=path.parent), "gated.py"), SCRIPT.format(load=load))
    return archive(path, settings=settings, script=script)


class Gate:
    def __init__(self, folder):
        self._folder = Path(mkdtemp(dir=folder))
        self.request = json.dumps({"gate": str(self._folder)})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.open()

    def pids(self):
        return [int(path.name.partition("-")[2]) for path in self._folder.glob("entered-*")]

    def entered(self):
        """Waits until a request is held, and gives its worker's process id."""
        return eventually(self.pids, 300)[0]

    def open(self):
        (self._folder / "open").touch()
