"""Counts GPUs for TorchServe, whose own count aborts on a UUID, takes -1 for a GPU and may hang."""

from __future__ import annotations

import logging
import os
import subprocess
from itertools import takewhile

from ...handlers.torchserve.entry import ORIGINAL_DEVICES

logger = logging.getLogger("pixserve")

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_COUNTING_SECONDS = 60
"""Without the persistence daemon, it first wakes each GPU, which takes seconds."""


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
    command = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, timeout=_COUNTING_SECONDS, check=True)
    except FileNotFoundError:
        return 0
    except (OSError, subprocess.SubprocessError) as error:
        logger.warning(
            "The number of GPUs is unknown, so every worker will use the first. %s List them in "
            "%s, as in 0,1,2,3.",
            *(f"{error}".rstrip(".") + ".", _VISIBLE),
        )
        return 0
    return sum(line.strip().isdigit() for line in done.stdout.splitlines())
