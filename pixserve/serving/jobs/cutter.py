"""Cuts and joins one job's clip, in its own process. A file that crashes FFmpeg ends only that."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ...handlers.clips.conversion import Conversion, Segment
from ...handlers.core.limits import Limits
from ...handlers.core.model import Options
from ...handlers.core.settings import SECTION, Settings
from ...handlers.core.traits import Traits


class Cutter:
    def __init__(
        self, _: object, folder: Path, options: dict[str, Any], settings: Settings
    ) -> None:
        settings = Settings.for_worker({SECTION: settings.to_stored()})  # as the workers have them
        file, limits = (folder / "clip").open("rb"), Limits(settings, Traits("0..1"))
        self._folder = folder
        self._conversion = Conversion(file, folder, Options(**options), limits)

    def done(self) -> float:
        return self._conversion.done

    def take(self) -> Segment | None:
        return self._conversion.take()

    def keep(self, finished: bytes) -> float:
        self._conversion.keep(finished)
        return self.done()

    def join(self) -> dict[str, str]:
        return self._conversion.join(self._folder / "result")

    def leave(self) -> None:
        """The finished segments stay, for the next start."""
