"""Cuts and joins one job's clip, in its own process. A file that crashes FFmpeg ends only that."""

from __future__ import annotations

import errno
import resource
import sys
from pathlib import Path
from typing import Any

from ...handlers.clips.conversion import Conversion, Segment
from ...handlers.core.limits import Limits
from ...handlers.core.model import Options
from ...handlers.core.settings import SECTION, Settings
from ...handlers.core.traits import Traits
from .failures import cannot_write


class Cutter:
    def __init__(
        self, _: object, folder: Path, options: dict[str, Any], settings: Settings, quota: int
    ) -> None:
        settings = Settings.for_worker({SECTION: settings.to_stored()})  # as the workers have them
        file, limits = (folder / "clip").open("rb"), Limits(settings, Traits("0..1"))
        self._folder = folder
        self._conversion = Conversion(file, folder, Options(**options), limits)
        remedy = "raise `--jobs-max-mb`, which must hold the segments and the result at once"
        self._conversion.limit_result(quota // 2, remedy)

    def done(self) -> float:
        return self._conversion.done

    def take(self) -> Segment | None:
        return self._conversion.take()

    def keep(self, finished: bytes) -> tuple[float, int, list[str]]:
        """Returns the share that is done, the bytes that were freed, and the files that changed."""
        changed: list[Path] = []
        try:
            freed = self._conversion.keep(finished, changed.append)
        except OSError as error:
            raise cannot_write(error) from None
        return self.done(), freed, [path.name for path in changed]

    def join(self, most_bytes: int) -> dict[str, str] | None:
        """Returns the notes for the reply, or None if the result needs more bytes."""
        sys.dont_write_bytecode = True  # the limit would cut a .pyc short
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        most_bytes = most_bytes if before[1] < 0 else min(most_bytes, before[1])
        resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, before[1]))
        try:
            return self._conversion.join(self._folder / "result")
        except OSError as error:
            if error.errno == errno.EFBIG:
                return None
            raise cannot_write(error) from None
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    def leave(self) -> None:
        """The finished segments stay, for the next start."""
