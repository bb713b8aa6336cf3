"""Decides between a GPU and the CPU for a generator, by running it on both."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from typing import TypeVar

import torch

from ..core.settings import Settings
from ..devices import device as devices
from ..execute.footprint import Footprint
from ..loading.network import Network
from .choice import choose_runtime
from .fidelity import FidelityCheck
from .registry import TARGETS

logger = logging.getLogger("pixserve")

Found = TypeVar("Found")


def place(
    settings: Settings, gpu_id: int | None, threads: int, load: Callable[[torch.device], Found]
) -> tuple[Found | Network, str | None]:
    """Returns what `load` made and, if a GPU had to be passed over, why."""

    def load_and_check(device: torch.device) -> Found:
        found = load(device)
        if isinstance(found, Network) and device != devices.CPU:
            FidelityCheck(Footprint(found), threads).require_agreement_with_the_cpu()
        return found

    kinds = {
        kind
        for runtime in TARGETS.values()
        if settings.runtime in {"auto", runtime.name}
        and settings.precision in {"auto", *runtime.precisions}
        for kind in runtime.devices
    }
    found, warning = devices.load_on_best_device(settings.device, gpu_id, load_and_check, kinds)
    is_free = settings.device == settings.runtime == settings.precision == "auto"
    if is_free and isinstance(found, Network) and found.device == devices.MPS:
        return _faster(found, settings, threads), warning
    return found, warning


def _faster(network: Network, settings: Settings, threads: int) -> Network:
    """A Mac's GPU is near enough to its cores that our kernels may beat it."""

    def milliseconds_a_pixel(each: Network) -> float:
        timed = (m for m in choose_runtime(each, settings, threads).measurements if not m.skipped)
        best = next(timed, None)
        return best.milliseconds / best.side**2 if best and best.milliseconds and best.side else 0

    if not (twin := network.on_cpu()):
        return network
    if (milliseconds_a_pixel(twin) or math.inf) >= milliseconds_a_pixel(network):
        return network
    logger.info("%s is faster on this machine's CPU than on its GPU.", network.name)
    return twin
