"""Times pixserve's PNG encoder against Pillow's default, in turns, and compares their sizes.

python benchmarks/png.py [IMAGE...] [--rounds N] [--threads N] [--without-isal]
"""

from __future__ import annotations

import argparse
import io
import platform
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import PIL
from PIL import Image

from pixserve.handlers.images.encode import deflate, encode
from pixserve.handlers.images.picture import Picture

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor() or platform.machine()


def compare(name: str, image: Image.Image, rounds: int, threads: int) -> None:
    picture = Picture(np.array(image))

    def with_pillow() -> bytes:
        file = io.BytesIO()
        Image.fromarray(picture.rgb).save(file, "PNG")
        return file.getvalue()

    sides: list[Callable[[], bytes]] = [with_pillow, lambda: encode(picture, "png", None, threads)]
    pillow_bytes, our_bytes = (len(side()) for side in sides)
    times: list[list[float]] = [[], []]
    for _ in range(rounds):
        for side, taken in zip(sides, times, strict=True):
            start = time.perf_counter()
            side()
            taken.append(1000 * (time.perf_counter() - start))
    pillow_ms, our_ms = map(statistics.median, times)
    print(
        f"| {name} | {image.width}×{image.height} | {pillow_ms:.0f} | {our_ms:.1f} "
        f"| {pillow_ms / our_ms:.1f}× | {our_bytes / pillow_bytes:.2f}× |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="*", type=Path)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--without-isal", action="store_true")
    args = parser.parse_args()
    paths = args.images or [*sorted(DATA.glob("expected/*")), *sorted(DATA.glob("images/photos/*"))]
    if not paths:
        parser.error(f"there are no images in {DATA}: name some")
    if args.without_isal:
        deflate.isal = None
    engine = "zlib" if deflate.isal is None else "isal"
    print(f"{cpu_name()}; Pillow {PIL.__version__}; {engine}; {args.threads} thread(s)\n")
    print("| Image | Pixels | Pillow, ms | pixserve, ms | Speed | Size |\n" + "|---" * 6 + "|")
    for path in paths:
        compare(path.name, Image.open(path).convert("RGB"), args.rounds, args.threads)
    first = Image.open(paths[0]).convert("RGB")
    for scale in (2, 4):
        smooth = first.resize((first.width * scale, first.height * scale), Image.Resampling.BICUBIC)
        compare(f"{paths[0].name}, bicubic ×{scale}", smooth, args.rounds, args.threads)


if __name__ == "__main__":
    main()
