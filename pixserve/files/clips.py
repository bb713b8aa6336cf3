"""Runs one animation or video of `pixserve run`, going on from where an earlier run stopped."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from ..handlers.clips.conversion import Conversion, converting, folder_beside
from ..handlers.core.files import cache_folder
from ..handlers.core.limits import Limits
from ..handlers.core.model import Options
from .jobs import Job
from .ledger import Ledger
from .s3 import S3Object


def run_clip(
    job: Job, options: Options, limits: Limits, ledger: Ledger, drive: Callable[[Conversion], None]
) -> None:
    """`drive` has every segment made. The outcome goes into the ledger."""
    if isinstance(job.target, Path):
        folder = folder_beside(job.target)
    else:
        folder = cache_folder() / "clips" / hashlib.sha256(os.fsencode(str(job.target))).hexdigest()
    try:
        source = job.source
        if isinstance(source, S3Object):
            limits.admit_video_bytes(source.size)
            source = source.download_to(folder / "source")
        with converting(source, folder, options, limits, ledger.recipes[job]) as conversion:
            ledger.advance(job, conversion.done, took_no_time=True)
            drive(conversion)
            notes = conversion.join(result := folder / "result")
            ledger.write(job, result, notes)
    except Exception as error:
        ledger.fail(job, error)
