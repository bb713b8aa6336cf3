"""Tells the parent what happens, a line at a time, so that a crash loses nothing."""

from __future__ import annotations

import json
import traceback
from pathlib import Path
from typing import Any

Place = tuple[str, int | None]


class Journal:
    def __init__(self, path: Path, root: Path, files: list[str]) -> None:
        self._file = path.open("a", buffering=1)
        self._names = {str(root / name): name for name in files if name != "pixserve_entry.py"}
        self.step: dict[str, Any] = {"step": "load"}

    def begin(
        self,
        step: str,
        probe: str = "",
        guess: bool = False,
        other_size: bool = False,
        batch: int = 0,
    ) -> None:
        self.step = {"step": step, "probe": probe, "guess": guess, "other_size": other_size}
        self.step["batch"] = batch
        self.write("step")

    def write(self, event: str, **facts: Any) -> None:
        self._file.write(json.dumps({"event": event, **self.step, **facts}) + "\n")

    def place(self, frames: list[traceback.FrameSummary]) -> Place | None:
        """The innermost line of the archive's own code."""
        places = (self.place_in(frame.filename, frame.lineno) for frame in reversed(frames))
        return next(filter(None, places), None)

    def place_in(self, filename: str, line: int | None) -> Place | None:
        name = self._names.get(str(Path(filename).absolute()))
        return (name, line) if name else None

    def place_of(self, function: object) -> Place | None:
        code = getattr(function, "__code__", None)
        return self.place_in(code.co_filename, code.co_firstlineno) if code else None

    def here(self) -> Place | None:
        return self.place(traceback.extract_stack())
