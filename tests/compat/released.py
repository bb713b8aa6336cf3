"""Reads v1/, which holds what the first release offered and wrote.

A test in this folder that fails means that a user's code or files would break. Change the product,
and neither the test nor v1/.
"""

import argparse
import inspect
import json
import runpy
import sys
import tarfile
import zipfile
from functools import cache, reduce
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest
import yaml

V1 = Path(__file__).parent / "v1"
PLAIN = {"runtime": "torch", "precision": "fp32"}
ROLE = "arn:aws:iam::123456789012:role/serving"
SCRIPT = """
    import io
    from PIL import Image, ImageOps

    def load_model(path):
        return None

    def predict(model, payload):
        return ImageOps.mirror(Image.open(io.BytesIO(payload)))
"""
PROBE = """
    import json
    from pathlib import Path

    import torch

    import pixserve.handlers
    from pixserve.handlers.errors import BadRequest


    class Probe(pixserve.handlers.ImageHandler):
        def initialize(self, context):
            from ts.torch_handler.base_handler import BaseHandler

            super().initialize(context)
            self.seen = {
                "base": isinstance(self, BaseHandler),
                "pipeline": isinstance(self.pipeline, pixserve.handlers.Pipeline),
                "served": self.served is self.pipeline,
                "settings": isinstance(self.settings, pixserve.handlers.Settings),
                "model": isinstance(self.model, torch.nn.Module),
                "device": isinstance(self.device, torch.device),
                "context": self.context is context,
                "folder": Path(context.system_properties["model_dir"]).is_dir(),
                "manifest": isinstance(self.manifest, dict),
            }

        def preprocess(self, picture):
            if picture.width == 13:
                raise BadRequest("Not that width.")
            if picture.width == 17:
                raise KeyError("a fault of the hook")
            return super().preprocess(picture).noting({"Steps": "pre"})

        def inference(self, picture):
            result = super().inference(picture)
            return result.noting({"Steps": picture.notes["Steps"] + " run"})

        def postprocess(self, picture):
            wrong = [name for name, is_right in self.seen.items() if not is_right]
            notes = {"Steps": picture.notes["Steps"] + " post", "Wrong": json.dumps(wrong)}
            return super().postprocess(picture).noting(notes)

        def describe(self):
            return super().describe() | {"probe": "here"}
"""
GENERATOR_FACTS = {
    *("task", "architecture", "range", "scale", "multiple", "min_side", "fixed_size", "runtime"),
    *("precision", "device", "threads", "memory_mb", "large_images", "warnings", "trials"),
}
CLASSIFIER_FACTS = {
    *("task", "takes_photos", "inputs", "outputs", "range", "runtime", "device", "threads"),
    "warnings",
}

_P = inspect.Parameter
_POSITIONAL = (_P.POSITIONAL_ONLY, _P.POSITIONAL_OR_KEYWORD)
_VARIADIC = (_P.VAR_POSITIONAL, _P.VAR_KEYWORD)


@cache
def released():
    return yaml.safe_load((V1 / "interface.yaml").read_text(encoding="utf-8"))


def stored(name):
    return json.loads((V1 / name).read_bytes())


def as_tar(archive, folder):
    """Packs the files of a .mar, unchanged, as the model.tar.gz that `deploy` uploads as it is."""
    with zipfile.ZipFile(archive) as files:
        files.extractall(folder / "files")
    with tarfile.open(folder / "model.tar.gz", "w:gz") as tar:
        for path in (folder / "files").iterdir():
            tar.add(path, path.name)
    return folder / "model.tar.gz"


def find(name):
    """Takes `module:attribute.attribute`."""
    module, _, inner = name.partition(":")
    return reduce(getattr, inner.split("."), import_module(module))


def parameters_of(function):
    return [p for p in inspect.signature(function).parameters.values() if p.name != "self"]


def breaks(text, function):
    """Lists the ways in which a call that suited the released parameters could now go wrong."""
    old, new = parameters_of(eval(f"lambda {text[1:-1]}: None")), parameters_of(function)
    by_name, faults = {p.name: p for p in new}, []
    for place, was in enumerate(old):
        now = by_name.get(was.name)
        if was.kind in _VARIADIC:
            if was.kind not in {p.kind for p in new}:
                faults.append(f"{was} is gone")
        elif now is None:
            faults.append(f"{was.name} is gone")
        elif now.kind != was.kind:
            faults.append(f"{was.name} is now {now.kind.description}")
        elif was.kind in _POSITIONAL and new.index(now) != place:
            faults.append(f"{was.name} has moved")
        elif was.default is not _P.empty and now.default is _P.empty:
            faults.append(f"{was.name} is now required")
        elif was.default not in (_P.empty, ...) and repr(now.default) != repr(was.default):
            faults.append(f"{was.name} now defaults to {now.default!r}")
    known = {p.name for p in old}
    added = [p for p in new if p.name not in known and p.kind not in _VARIADIC]
    return faults + [f"{p.name} is new and required" for p in added if p.default is _P.empty]


def broken_members(kind, thing):
    """Compares an object with the members that are listed for its kind."""
    faults = []
    for name, text in released()["objects"][kind].items():
        if not hasattr(thing, name):
            faults.append(f"{name} is gone")
        elif text != "attribute":
            faults += [f"{name}: {fault}" for fault in breaks(text, getattr(thing, name))]
    return faults


def status_of(*words):
    """Runs `python -m pixserve` in this process, which saves importing torch again."""
    line = ["pixserve", *map(str, words)]
    with mock.patch.object(sys, "argv", line), pytest.raises(SystemExit) as ended:
        runpy.run_module("pixserve", run_name="__main__")
    return ended.value.code or 0


class _Parsed(BaseException):
    pass


def parse_only(*words):
    """Gives the parser, the values and the unknown words of a command, which does not run."""
    parse = argparse.ArgumentParser.parse_known_args

    def parse_and_stop(parser, *arguments, **options):
        with mock.patch.object(argparse.ArgumentParser, "parse_known_args", parse):
            raise _Parsed(parser, *parse(parser, *arguments, **options))

    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", parse_and_stop):
        # A harmless command goes first, so that a `deploy` can never run for real.
        for line in (["config"], list(words)):
            with pytest.raises(_Parsed) as stopped:
                status_of(*line)
    return stopped.value.args
