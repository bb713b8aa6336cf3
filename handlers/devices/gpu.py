"""Compiles functions for a GPU and launches them, or runs them in Triton's interpreter."""

from __future__ import annotations

import hashlib
import linecache
import os
import shutil
import sysconfig
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ..host.files import cache_folder
from ..host.machine import usable_cores

Launcher = Callable[[int, list[Any]], object]
"""It takes the number of blocks, and the arguments."""

_OLDEST_TRITON = 3, 2
_ALIGNED = {"*i32", "*fp16", "*fp32", "*fp64"}


class Function(NamedTuple):
    """All that Triton compiles. It holds no size, and equal layers have equal functions."""

    name: str
    text: str
    types: tuple[str, ...]
    warps: int
    stages: int


class Gpu(ABC):
    name: str
    has_tensor_cores = True
    """Whether Triton uses them, which it does from sm_80 on."""
    is_timed = True
    pixels_a_block, windows_a_block = 256, 1

    def prepare(self, function: Function) -> None:  # noqa: B027
        """Starts to compile it in the background."""

    @abstractmethod
    def load(self, function: Function) -> Launcher:
        """Raises if it does not compile or does not fit."""

    def suited(self, tilings: list[Any]) -> list[Any]:
        return tilings

    def milliseconds(self, launch: Callable[[], object]) -> float:
        from triton.testing import do_bench

        return do_bench(launch, warmup=1, rep=5, return_mode="median")


class Cuda(Gpu):
    """Functions are compiled from their types alone, so no size can cause a compilation."""

    def __init__(self, name: str, capability: int) -> None:
        os.environ.setdefault("TRITON_CACHE_DIR", str(cache_folder() / "triton"))
        self.name, self.has_tensor_cores = name, capability >= 80
        self._capability, self._compiled = capability, dict[Function, Future[Any]]()
        self._threads = ThreadPoolExecutor(usable_cores(), "triton")

    def prepare(self, function: Function) -> None:
        if function not in self._compiled:
            self._compiled[function] = self._threads.submit(self._compile, _jit(function), function)

    def compiled(self, function: Function) -> Any:
        self.prepare(function)
        return self._compiled[function].result()

    def load(self, function: Function) -> Launcher:
        kernel = self.compiled(function)
        kernel[1, 1, 1]  # which loads it, and checks its shared memory
        return lambda blocks, arguments: kernel[blocks, 1, 1](*arguments)

    def _compile(self, jitted: Any, function: Function) -> Any:
        import triton
        from triton.backends import compiler

        pointers = (index for index, kind in enumerate(function.types) if kind in _ALIGNED)
        if older := getattr(compiler, "AttrsDescriptor", None):  # 3.2, which AWS's images have
            aligned = older.from_hints(dict.fromkeys(pointers, 16))
        else:
            aligned = {(index,): [["tt.divisibility", 16]] for index in pointers}
        signature = dict(zip(jitted.arg_names, function.types, strict=True))
        return triton.compile(
            triton.compiler.ASTSource(jitted, signature, {}, aligned),
            compiler.GPUTarget("cuda", self._capability, 32),
            {"num_warps": function.warps, "num_stages": function.stages},
        )


class Interpreter(Gpu):
    """It spends its time on each block's steps, and so gets few and large ones."""

    name, is_timed = "interpreter", False
    pixels_a_block, windows_a_block = 2**14, 64

    def __init__(self) -> None:
        # It checks each sum for overflow and drops the answer, which takes two thirds of its time.
        with suppress(ImportError, AttributeError, TypeError):
            from triton.runtime.interpreter import interpreter_builder as builder

            builder.options = replace(builder.options, sanitize_overflow=False)

    def load(self, function: Function) -> Launcher:
        jitted = _jit(function, range=_range)

        def launch(blocks: int, arguments: list[Any]) -> None:
            with np.errstate(all="ignore"):
                jitted[(blocks,)](*arguments)

        return launch

    def suited(self, tilings: list[Any]) -> list[Any]:
        first = tilings[0]
        return [first._replace(pixels=8 * first.pixels, depth=256)]


def why_no_triton() -> str | None:
    release = "0.0"
    with suppress(metadata.PackageNotFoundError):
        release = metadata.version("triton")
    if tuple(map(int, release.split(".")[:2])) < _OLDEST_TRITON or torch.version.hip:
        return "Triton 3.2 or later is not installed (it comes with CUDA builds of torch)"
    if not is_interpreted():
        if not any(map(shutil.which, [os.environ.get("CC") or "gcc", "clang"])):
            return "Triton finds no C compiler (`apt-get install gcc libc6-dev`)"
        if not Path(sysconfig.get_path("include"), "Python.h").exists():
            return "Triton finds no headers of Python (`apt-get install python3-dev`)"
    return None


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type == "cpu" or is_interpreted():
        return Interpreter()
    major, minor = torch.cuda.get_device_capability(device)
    return Cuda(torch.cuda.get_device_name(device), 10 * major + minor)


def checksum(function: Function) -> str:
    return hashlib.sha256(repr(function).encode()).hexdigest()[:32]


def _range(count: Any) -> range:
    """The interpreter holds a number as an array, which NumPy 2.4 no longer takes for one."""
    return range(count if isinstance(count, int) else count.handle.data.item())


@cache
def _jit(function: Function, **names: object) -> Any:
    import triton
    import triton.language

    # Triton reads a function's source, and so does a traceback.
    path, text = f"<pixserve {checksum(function)}>", function.text
    linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path
    scope = {"tl": triton.language, "__name__": __name__, **names}
    exec(compile(text, path, "exec"), scope)
    found = scope[function.name]  # in a whole module's text, it is decorated already
    return found if hasattr(found, "fn") else triton.jit(found)
