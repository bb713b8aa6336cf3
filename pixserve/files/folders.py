"""Lists a folder's files, through its links too."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path

logger = logging.getLogger("pixserve")


def real(path: Path) -> Path:
    """Before Python 3.13, `Path.resolve` raises on a loop of links."""
    return Path(os.path.realpath(path))


def walk(
    top: Path, is_left_out: Callable[[Path], bool], on_error: Callable[[OSError], None]
) -> Iterator[Path]:
    """Every entry but folders and hidden ones. A link to a folder is followed at most once."""
    followed: dict[Path, Path] = {}

    def enters(folder: Path) -> bool:
        if is_left_out(folder):
            return False
        if not folder.is_symlink():
            return True
        target, link = real(folder), real(folder.parent) / folder.name
        way = (top / part for part in folder.relative_to(top).parents)
        if any(real(passed).is_relative_to(target) for passed in way):
            reason = "it is a link to a folder that it lies in"
        elif followed.setdefault(link, folder) != folder:  # links among links would multiply
            reason = f"the same link was followed as {str(followed[link])!r}"
        else:
            return True
        logger.warning("%r is left out, because %s.", str(folder), reason)
        return False

    for folder, inner, names in os.walk(top, onerror=on_error, followlinks=True):
        inner[:] = [n for n in sorted(inner) if n[0] != "." and enters(Path(folder, n))]
        yield from (Path(folder, name) for name in sorted(names) if name[0] != ".")
