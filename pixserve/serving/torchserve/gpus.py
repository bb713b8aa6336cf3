"""Counts GPUs for TorchServe, whose own count aborts on a UUID, takes -1 for a GPU and may hang."""

from __future__ import annotations

import os
import subprocess
from contextlib import suppress
from itertools import takewhile

from ...handlers.torchserve.entry import ORIGINAL_DEVICES

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def gpus_for_frontend() -> tuple[int, dict[str, str]]:
    """The number of GPUs, and the environment variables that keep the frontend from counting."""
    given = os.environ.get(_VISIBLE)
    if given is None:
        count = _count_with_nvidia_smi()
        return count, {_VISIBLE: _indices(count)}
    names = [name.strip() for name in given.split(",")]
    # CUDA stops at the first entry that names no device.
    valid = list(takewhile(lambda name: name.isdecimal() or name[:4] in {"GPU-", "MIG-"}, names))
    if all(name.isdecimal() for name in names):
        return len(names), {_VISIBLE: ",".join(names)}
    return len(valid), {_VISIBLE: _indices(len(valid)), ORIGINAL_DEVICES: given}


def _indices(count: int) -> str:
    return ",".join(map(str, range(max(count, 1))))


def _count_with_nvidia_smi() -> int:
    with suppress(OSError, subprocess.SubprocessError):
        command = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        listing = subprocess.run(command, capture_output=True, timeout=5, check=True).stdout
        return sum(line.strip().isdigit() for line in listing.splitlines())
    return 0
