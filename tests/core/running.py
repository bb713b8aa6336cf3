"""Runs a function of one image through the compiler and a target, and gives its floats."""

import ctypes
import math
import mmap
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from pixserve.handlers.compiler.graph import Op
from pixserve.handlers.compiler.program import Compiler
from pixserve.handlers.core.traits import Traits
from pixserve.handlers.devices.device import CPU
from pixserve.handlers.devices.gpu import Cuda, Interpreter, is_interpreted
from pixserve.handlers.execute import memory
from pixserve.handlers.execute.executable import UNLIMITED
from pixserve.handlers.execute.plan import Compiled, Plan, Run
from pixserve.handlers.loading.binding import UNBOUND
from pixserve.handlers.targets.cpu.target import CpuTarget
from pixserve.handlers.targets.cuda.target import TritonTarget
from pixserve.handlers.targets.reference.target import TorchTarget

NETWORK = SimpleNamespace(device=CPU, traits=Traits("-1..1"))
needs_triton = pytest.mark.skipif(bool(why := TritonTarget.missing()), reason=str(why))
needs_interpreter = pytest.mark.skipif(
    bool(why) or not is_interpreted(), reason=why or "Triton compiles for this machine's GPU"
)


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


class Tiles(Interpreter):
    """Triton's interpreter with a GPU's own tiles."""

    windows_a_block = 1

    def suited(self, tilings):
        import triton.language

        return [each for each in tilings if hasattr(triton.language, "gather") or not each.shifts]


class Remote(Cuda):
    """A real GPU for a plan that lies on the CPU. Each launch takes its tensors there and back."""

    is_timed = False

    def load(self, function):
        launch = super().load(function)

        def there_and_back(blocks, arguments):
            def whole(tensor):
                return tensor.new_empty(0).set_(tensor.untyped_storage())

            tensors = {i: each for i, each in enumerate(arguments) if torch.is_tensor(each)}
            copies = {i: whole(each).cuda() for i, each in tensors.items()}
            moved = {i: copies[i][each.storage_offset() :] for i, each in tensors.items()}
            launch(blocks, [moved.get(i, each) for i, each in enumerate(arguments)])
            for index, each in tensors.items():
                each.copy_(moved[index].cpu().as_strided(each.shape, each.stride()))

        return there_and_back


@cache
def emulated_gpu():
    if is_interpreted():
        return Tiles()
    major, minor = torch.cuda.get_device_capability()
    return Remote("remote", 10 * major + minor)


def in_triton(way=0, gpu=None):
    """`way` picks one of each kernel's ways by its place, and none may fail."""
    target = TritonTarget(NETWORK, "fp16", None, gpu or emulated_gpu())
    target.arena = SimpleNamespace(empty=guarded_empty)
    target.tuner.prepare = lambda ways: None
    target.tuner.choose = lambda kernel, ways, *_: ways[way % len(ways)]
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
        self.kernels = list(compiled.kernels)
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

        def read(run, top, band):
            self.target.copy(band, image[:, :, top : top + band.shape[2]])

        def write(run, top, band):
            bands.append(band.to(torch.float32, copy=True))

        run = Run(self.sizes, read, write, self.target.tally())
        with self.target.computing():
            for launch, *_ in self.plan.calls():
                launch(run)
                after_each(run)
        self.overflows = bool(run.tally.overflow)
        return torch.pixel_shuffle(torch.cat(bands, 2), self.graph.output["shuffle"])

    @property
    def left_to_torch(self):
        kernels = (each for each in self.kernels if each.result.op is not Op.INPUT)
        return [str(kernel) for kernel in kernels if self.target.lacks(kernel)]

    @property
    def convolutions(self):
        ours = (kernel for kernel in self.kernels if not self.target.lacks(kernel))
        return [conv for kernel in ours for conv in kernel.convolutions]


def assert_close(planned, function, image, tolerance=1e-3):
    with torch.no_grad():
        expected = function(image.clone())
    actual = planned(image)
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() <= tolerance * expected.abs().max()
    return planned
