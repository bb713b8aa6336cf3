"""Notes in an archive that its model gives classes or tensors, which only loading it shows."""

from __future__ import annotations

import json
from pathlib import Path

from ..handlers.atomic import write_atomically

NAME = "model-task.json"
FORMAT_VERSION = 1


def note_task(folder: Path, task: str) -> None:
    if task != "pictures":
        with write_atomically(folder / NAME) as file:
            file.write(json.dumps({"version": FORMAT_VERSION, "task": task}).encode())


def makes_pictures(folder: Path) -> bool:
    return not (folder / NAME).is_file()
