"""Compiles the kernels. setup.py runs this file too, so it imports nothing of the package."""

from __future__ import annotations

import os
import shlex
import subprocess
import zlib
from pathlib import Path

FOLDER = Path(__file__).parent
LIBRARY_NAME = "libkernels.so"

_FLAGS = [
    "-O2",
    "-ftree-vectorize",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fPIC",
    "-shared",
    "-fvisibility=hidden",
]


def source_checksum() -> int:
    return zlib.crc32(b"".join(path.read_bytes() for path in sorted(FOLDER.glob("*.[ch]"))))


def compile_library(output: Path, *more_flags: str) -> None:
    """Raises OSError without a compiler, and SubprocessError if it fails."""
    command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS, *more_flags]
    command += [f"-DSOURCE_CHECKSUM={source_checksum()}", "-o", str(output.absolute())]
    # Relative names keep this folder's path out of the library.
    command += [path.name for path in sorted(FOLDER.glob("*.c"))]
    subprocess.run(command, cwd=FOLDER, check=True, capture_output=True, timeout=300)
