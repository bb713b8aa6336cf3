"""Times candidates in a child process, so that one that crashes or hangs costs only itself."""

from __future__ import annotations

import json
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from ..core.settings import Settings
from ..execute.footprint import Footprint
from ..host.machine import describe_exit
from ..host.memory import reuse_freed_memory, seldom_collecting
from ..loading.network import Network, load_network
from ..loading.source import Code, Source
from .fidelity import FidelityCheck, Measurement
from .registry import target_named
from .timing import Timing

Candidate = tuple[str, str]
"""A runtime's name and a precision."""

TOO_SLOW = "not finished within `tune_seconds`"
CUT_SHORT = f"{TOO_SLOW}, so it will be timed at the next start"
"""For a candidate that had only what the others left of the time."""
_CHILD = f"import gc; gc.disable(); import {__name__} as own; gc.enable(); own._child_main()"
"""Collecting garbage would make torch's import a tenth slower."""


def autotune(
    network: Network,
    settings: Settings,
    threads: int,
    candidates: Sequence[Candidate],
    side: int,
    with_rounds: bool = True,
) -> list[Measurement]:
    source, measurements = network.source, list[Measurement]()
    order = {
        "weights": str(source.weights),
        "model_file": source.model_file and str(source.model_file),
        "settings": settings.to_stored() | {"range": network.traits.range},
        "device": str(network.device),
        "threads": threads,
        "side": side,
        "with_rounds": with_rounds,
    }
    deadline = time.monotonic() + settings.tune_seconds
    while waiting := candidates[len(measurements) :]:
        if time.monotonic() < deadline:
            measurements += _in_one_child(order, waiting, deadline)
        else:
            measurements += [Measurement(*candidate, skipped=CUT_SHORT) for candidate in waiting]
    # One that has kept its compiled kernels will be quicker next time.
    if measurements[0].skipped == CUT_SHORT and not target_named(candidates[0][0]).is_tuned:
        measurements[0] = replace(measurements[0], skipped=TOO_SLOW)
    return measurements


def _in_one_child(
    order: dict[str, Any], candidates: Sequence[Candidate], deadline: float
) -> Iterator[Measurement]:
    """Ends after the first candidate that takes the child down."""
    home = Path(__file__).parents[__name__.count(".")]
    child = subprocess.Popen(
        [sys.executable, "-c", _CHILD, json.dumps(order | {"candidates": candidates})],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        # A stray queue.py in the working folder must not pass for the stdlib's.
        env=os.environ
        | {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join([*sys.path, str(home)])},
    )
    lines: queue.Queue[bytes] = queue.Queue()

    def read() -> None:
        for line in child.stdout or ():
            lines.put(line)
        lines.put(b"")

    reader = threading.Thread(target=read, daemon=True)
    with child:
        reader.start()
        try:
            for candidate in candidates:
                try:
                    line = lines.get(timeout=max(0, deadline - time.monotonic()))
                except queue.Empty:
                    yield Measurement(*candidate, skipped=CUT_SHORT)
                    return
                if not line:
                    yield Measurement(*candidate, skipped=f"crashes: {describe_exit(child.wait())}")
                    return
                yield Measurement(**json.loads(line))
        finally:
            child.kill()
            reader.join(5)


@seldom_collecting()
def _child_main() -> None:
    order = json.loads(sys.argv[1])
    # Results get their own descriptor: models and libraries print what they like.
    results = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    # The parent never writes, so the read returns when it is gone.
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
    reuse_freed_memory()
    torch.set_num_threads(order["threads"])
    source = Source(Path(order["weights"]), order["model_file"] and Code.parse(order["model_file"]))
    network = load_network(
        source, Settings.from_stored(order["settings"]), torch.device(order["device"])
    )
    check = FidelityCheck(Footprint(network), order["threads"])
    timing = Timing(check, order["side"], order["with_rounds"])
    for name, precision in order["candidates"]:
        print(json.dumps(asdict(timing.time(name, precision))), file=results)
