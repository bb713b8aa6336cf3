"""`pixserve bench --explain`: the time of each kernel, and what stays in torch."""

from __future__ import annotations

import time
from collections import Counter
from typing import Any

import torch

from ..compiler.graph import Node, Op, shown
from ..compiler.kernel import Kernel
from ..compiler.symbols import Sizes
from ..core.model import Control
from ..execute.executable import UNLIMITED, Executable
from ..images.frames import empty
from ..loading.binding import UNBOUND
from ..samples import PORTRAIT, sample
from ..targets.interface import KernelTarget, Unavailable
from ..targets.reference.target import TorchTarget

_RUNS = 3


def explain(executable: Executable, side: int) -> dict[str, Any]:
    """It times the plan that serves a picture of this size, or that would serve it in bands."""
    network, target = executable.network, executable.kernels
    size = network.traits.fixed_size or network.traits.padded(side, side)
    report = {"architecture": network.name, "size": f"{size[1]}x{size[0]}", "target": target.label}
    if network.backend:
        return report | {"why_not": f"{network.backend.name} runs its graph as a whole"}
    try:
        plan, sizes = executable.plan(size, UNBOUND, UNLIMITED)
    except Unavailable as reason:
        return report | {"why_not": f"it {reason}"}
    pixels, scale = torch.from_numpy(sample(PORTRAIT, *size).copy()), network.traits.scale
    shape = size[0] * scale, size[1] * scale, network.output_channels
    output, runs = empty(shape, pixels.dtype, pixels.device), list[Counter[Kernel | Node]]()
    for _ in range(1 + _RUNS):
        run = executable.start(plan, sizes, pixels, output, Control())
        runs.append(Counter())
        with torch.inference_mode(), target.computing():
            for launch, owner, _ in plan.calls():
                started = time.perf_counter_ns()
                launch(run)
                if network.device.type == "cuda":
                    torch.cuda.synchronize(network.device)
                runs[-1][owner] += time.perf_counter_ns() - started
    steps, values = [], 0.0
    for owner in runs[0]:
        milliseconds = min(each[owner] for each in runs[1:]) / 1e6
        if isinstance(owner, Kernel) or owner.op in {Op.BREAK, Op.WHOLE, Op.OUTPUT}:
            steps.append(_described(owner, target, sizes) | {"milliseconds": milliseconds})
        else:
            values += milliseconds
    pinned = executable.footprint.compiler.pinned
    return report | {
        "steps": steps,
        "values_milliseconds": values,
        "whole_pictures_run_with": executable.runtime and executable.runtime.label,
        "no_bands_because": executable.footprint.inexact_because,
        "traced_for_each_size_because": None if network.traits.fixed_size else pinned.get("H"),
        "graph": str(plan.program.graph),
    }


def _described(owner: Kernel | Node, target: KernelTarget, sizes: Sizes) -> dict[str, Any]:
    node = owner.result if isinstance(owner, Kernel) else owner
    what, why = str(owner) if isinstance(owner, Kernel) else str(node.op), None
    if node.op is Op.INPUT:
        what = "read the pixels"
    elif node.op is Op.OUTPUT:
        what = "write the pixels"
    elif isinstance(owner, Kernel):
        why = (
            "no other target is in use" if isinstance(target, TorchTarget) else target.lacks(owner)
        )
    elif node.op is Op.BREAK:
        what = node["call"].name
        is_ours = target.replacement(node["call"].function) is not node["call"].function
        why = None if is_ours else node["why"] or "it is part of a graph break"
    else:
        why = "a graph break reads it"
    return {"step": what, "shape": shown(sizes(node.shape)), "in_torch_because": why}
