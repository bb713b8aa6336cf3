"""TorchScript, whose functions are deprecated, and from torch 2.16 on are only private."""

from __future__ import annotations

import logging
import warnings
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch

from ..errors import ModelError

logger = logging.getLogger("pixserve")


def load(path: Path, device: torch.device | str) -> torch.jit.ScriptModule:
    try:
        own = resolve_name("torch.jit._serialization:load")
    except (ImportError, AttributeError):
        raise ModelError(
            f"torch {torch.__version__} no longer reads TorchScript, which {path.name} is. "
            "Install torch 2.16 or older."
        ) from None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return own(str(path), map_location=device)


def unoptimised() -> AbstractContextManager[object]:
    """Surrounds a forward pass, since the optimiser would compile anew for every size."""
    switch = _of_the_fuser("optimized_execution")
    return switch(False) if switch else nullcontext()


def stop_fusing() -> None:
    """For the whole process, since a network's Python may call scripted functions too.

    A fused kernel would read the data of a capture's tensors, which have none, and that spoils
    CUDA for good. It would also be compiled anew for each size.
    """
    if switch := _of_the_fuser("set_fusion_strategy"):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            switch([("STATIC", 0)])


@cache
def _of_the_fuser(name: str) -> Any:
    try:
        return resolve_name(f"torch.jit._fuser:{name}")
    except (ImportError, AttributeError):
        logger.warning(
            "torch %s no longer has torch.jit.%s, so TorchScript runs slower at each new size. "
            "Install torch 2.16 or older.",
            *(torch.__version__, name),
        )
        return None
