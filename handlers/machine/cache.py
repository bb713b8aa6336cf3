"""Where downloads and measurements are kept. Anything there may be deleted at any time."""

from __future__ import annotations

import logging
import os
from pathlib import Path


def cache_folder() -> Path:
    if chosen := os.environ.get("PIXSERVE_CACHE"):
        return Path(chosen)
    # Unlike Path.home, this cannot raise for a container's user who has no home.
    home_cache = os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(os.environ.get("XDG_CACHE_HOME") or home_cache, "pixserve")


def report_damage(path: Path) -> None:
    """Call it on finding no usable copy at `path`. Says nothing if there is none at all."""
    if os.path.lexists(path):
        logging.getLogger("pixserve").warning(
            "%s in the cache is damaged, and is being made again.", path
        )
