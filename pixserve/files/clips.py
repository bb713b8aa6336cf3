"""Runs one animation or video of `pixserve run`, going on from where an earlier run stopped."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from ..handlers.blobs import framing
from ..handlers.clips.conversion import Conversion, converting, folder_beside
from ..handlers.core.limits import Limits
from ..handlers.core.model import Options
from ..handlers.host.files import cache_folder
from ..s3 import S3Object
from .ledger import Ledger
from .places import size_of
from .plan import RunItem
from .recipes import is_tiled

_ROOM = "room"
"""Lies among the segments, and says what memory they were made in."""


def run_clip(
    item: RunItem,
    options: Options,
    limits: Limits,
    ledger: Ledger,
    drive: Callable[[Conversion], None],
) -> None:
    """`drive` has every segment made. The outcome goes into the ledger."""
    if isinstance(item.target, Path):
        folder = folder_beside(item.target)
    else:
        folder = (
            cache_folder() / "clips" / hashlib.sha256(os.fsencode(str(item.target))).hexdigest()
        )
    try:
        source = item.source
        assert isinstance(source, Path | S3Object)
        limits.admit_video_bytes(size_of(source))  # before it is fetched, or read for its digest
        if isinstance(source, S3Object):
            source = source.download_to(folder / "source")
        with suppress(OSError, ValueError):
            if ledger.recipes.may_be_exact_now(json.loads((folder / _ROOM).read_bytes())):
                for segment, _ in _tiled_segments(folder):
                    segment.unlink()
        recipe = ledger.recipes.record(item).recipe
        with converting(source, folder, options, limits, recipe) as conversion:
            (folder / _ROOM).write_text(json.dumps(ledger.recipes.room))
            ledger.advance(item, conversion.done, took_no_time=True)
            drive(conversion)
            notes = conversion.join(result := folder / "result")
            for _, fit in _tiled_segments(folder):  # a resumed clip may have both kinds
                notes["Fit"] = fit
            ledger.write(item, result, notes)
    except (Exception, SystemExit) as error:
        ledger.fail(item, error)


def _tiled_segments(folder: Path) -> Iterator[tuple[Path, str]]:
    for path in sorted(folder.glob("*.segment")):
        with suppress(EOFError, ValueError, KeyError), path.open("rb") as file:
            if is_tiled(notes := framing.read(file, head_only=True)[0]["notes"]):
                yield path, notes["Fit"]
