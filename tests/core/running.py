"""Runs a function of one image through the compiler and a target, and gives its floats."""

import ctypes
import math
import mmap
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

from pixserve.handlers.compiler.graph import Op
from pixserve.handlers.compiler.program import Compiler
from pixserve.handlers.core.traits import Traits
from pixserve.handlers.devices.device import CPU
from pixserve.handlers.execute import memory
from pixserve.handlers.execute.executable import UNLIMITED
from pixserve.handlers.execute.plan import Compiled, Plan, Run
from pixserve.handlers.loading.binding import UNBOUND
from pixserve.handlers.targets.cpu.target import CpuTarget
from pixserve.handlers.targets.reference.target import TorchTarget

NETWORK = SimpleNamespace(device=CPU, traits=Traits("-1..1"))


class Forward(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, image, binding=UNBOUND):
        return self.function(image, **binding.values)


def guarded_empty(shape, dtype=torch.float32):
    """It ends at a page that faults."""
    nbytes = math.prod(shape) * dtype.itemsize
    end = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
    pages[:end] = 0xFF  # NaN, so that reading what was never written shows
    guard = ctypes.c_void_p(pages.ctypes.data + end)
    assert ctypes.CDLL(None).mprotect(guard, mmap.PAGESIZE, 0) == 0
    return torch.from_numpy(pages[end - nbytes : end]).view(dtype).view(*shape)


def in_torch():
    return TorchTarget(NETWORK, "fp32", None)


def on_cpu(library=None, levels=False, threads=2, guarded=False):
    target = CpuTarget(NETWORK, "int16" if levels else "fp32", threads, library)
    if guarded:
        target.arena = target._launcher.arena = SimpleNamespace(empty=guarded_empty)
    return target


def compiler_of(function):
    return Compiler(Forward(function), CPU)


def program_of(function, height, width):
    return compiler_of(function).program(height, width, UNBOUND)[0]


class Planned:
    """Call it with an image. `apart` gives each band memory of its own, instead of a place."""

    def __init__(
        self, function, size, target, rows=None, budget=UNLIMITED, binding=UNBOUND, apart=False
    ):
        compiler = function if isinstance(function, Compiler) else compiler_of(function)
        self.program, self.sizes = compiler.program(*size, binding)
        with torch.inference_mode():
            compiled = Compiled(self.program, target)
        self.plan, self.target = (
            Plan(self.program, compiled, target, self.sizes, budget, rows),
            target,
        )
        self.schedule, self.graph = self.plan.memory.schedule, self.program.graph
        if apart:
            stages = {step.stage for step in self.schedule.steps}
            self.storing({each for each in stages if each.kernel.result.op is not Op.INPUT})

    def storing(self, stages, room=UNLIMITED, narrowed=()):
        placed = memory._placed(self.schedule, self.target, frozenset(stages) | frozenset(narrowed))
        self.plan.memory = replace(placed, stored_bytes=room, narrowed=frozenset(narrowed))
        return self

    @torch.inference_mode()
    def __call__(self, image, after_each=lambda run: None):
        bands = []
        run = Run(
            self.sizes, lambda a, b: image[:, :, a:b], lambda *made: bands.append(made[2].clone())
        )
        with self.target.computing():
            for launch, *_ in self.plan.calls():
                launch(run)
                after_each(run)
        return torch.pixel_shuffle(torch.cat(bands, 2), self.graph.output["shuffle"])

    @property
    def left_to_torch(self):
        kernels = (each for each in self.program.kernels if each.result.op is not Op.INPUT)
        return [str(kernel) for kernel in kernels if self.target.lacks(kernel)]

    @property
    def convolutions(self):
        ours = (kernel for kernel in self.program.kernels if not self.target.lacks(kernel))
        return [conv for kernel in ours for conv in kernel.convolutions]


def assert_close(planned, function, image, tolerance=1e-3):
    with torch.no_grad():
        expected = function(image.clone())
    actual = planned(image)
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() <= tolerance * expected.abs().max()
    return planned
