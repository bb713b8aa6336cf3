"""Loads the compiled kernels, and runs one on every thread."""

from __future__ import annotations

import ctypes
import hashlib
import platform
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from ...devices.openmp import parallel_call
from ...errors import FileError
from ...host.files import cache_folder, report_damage, write_atomically
from . import build

INSTRUCTION_SETS = ("portable", "avx2", "avx512")
"""On x86-64, a CPU that has one also has those before it."""


class NotBuilt(Exception):
    pass


class Library:
    def __init__(self, library: ctypes.CDLL, instruction_set: str | None = None) -> None:
        library.best_instruction_set.restype = ctypes.c_char_p
        self.instruction_set: str = instruction_set or library.best_instruction_set().decode()
        self._library = library
        geometry = (ctypes.c_int64 * 2).in_dll(library, f"{self.instruction_set}_geometry")
        self.lanes: int = geometry[0]
        self.panel: int = geometry[1]

    def pitch(self, channels: int) -> int:
        return -(-channels // self.lanes) * self.lanes

    def function(self, name: str) -> Any:
        return getattr(self._library, f"{self.instruction_set}_{name}")

    def run(self, name: str, job: ctypes.Structure, threads: int) -> None:
        function, team = self.function(name), (ctypes.c_int64 * (16 * (1 + threads)))()
        team[0], team[1] = ctypes.addressof(job), threads
        if parallel := parallel_call():  # a second pool would fight torch's spinning threads
            parallel(function, team, threads, 0)
        else:
            list(_own_threads(threads).map(function, [team] * threads))

    def merge_sums(self, job: ctypes.Structure, seen: int, table: Any) -> None:
        """Adds what the job's tasks summed up just now to the moments of `seen` pixels."""
        counts = ctypes.c_int64(seen), ctypes.c_int64(table.shape[1])
        first = ctypes.byref(ctypes.c_double.from_buffer(table.data))
        self.function("merge_sums")(ctypes.byref(job), *counts, first)


@cache
def load_library() -> ctypes.CDLL:
    """The one built at installation. If that is absent or for another machine, builds one."""
    if library := _opened(build.FOLDER / build.LIBRARY_NAME):
        return library
    system = "-".join([platform.system(), platform.machine(), *platform.libc_ver()])
    folder = cache_folder() / "kernels" / f"{system}-{build.source_checksum()}"
    # Named by its own digest, because opening a cut-off library would crash the process.
    for path in folder.glob("*.so"):
        with suppress(OSError):
            if _digest(path.read_bytes()) != path.stem:
                report_damage(path)
                path.unlink()
            elif library := _opened(path):
                return library
    try:
        with tempfile.TemporaryDirectory() as scratch:
            built = Path(scratch, build.LIBRARY_NAME)
            build.compile_library(built)
            kept = folder / f"{_digest(built.read_bytes())}.so"
            with suppress(FileError), write_atomically(kept) as file:
                file.write(built.read_bytes())
            if library := _opened(kept) or _opened(built):
                return library
    except (OSError, subprocess.SubprocessError) as error:
        cause = "there is no C compiler" if isinstance(error, OSError) else "compiling them failed"
        raise NotBuilt(f"the kernels are not built and {cause}; install gcc or clang") from error
    raise NotBuilt("the kernels cannot be loaded; put PIXSERVE_CACHE on a disk without noexec")


def _opened(path: Path) -> ctypes.CDLL | None:
    with suppress(OSError, ValueError):
        library = ctypes.CDLL(str(path))
        if ctypes.c_int64.in_dll(library, "source_checksum").value == build.source_checksum():
            return library
    return None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


@cache
def _own_threads(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count)
