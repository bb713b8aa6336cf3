"""A server's private folder: its configuration, and a folder for each version of each model."""

from __future__ import annotations

import itertools
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from ...archiver.layout import lay_out
from ...archiver.model import ForeignArchive, ModelSpec
from ...archiver.requirements import install_missing
from ...handlers.errors import FileError
from ...handlers.loading.source import MANIFEST
from .properties import properties_text

_LONGEST_SOCKET_FOLDER = 60
"""Workers' sockets live in the temp folder, and their paths may have about 100 bytes."""
_GPU_BATCH = 8


class Store:
    def __init__(self, gpu_count: int) -> None:
        self._gpu_count = gpu_count
        self._numbers = itertools.count(1)
        with _needing_room():
            roomy = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_SOCKET_FOLDER
            self.folder = Path(tempfile.mkdtemp(prefix="pixserve-", dir=None if roomy else "/tmp"))

    def configure(self, changes: Mapping[str, object]) -> None:
        with _needing_room():
            (self.folder / "config.properties").write_text(properties_text(changes))

    def workers_of(self, model: ModelSpec) -> int:
        return model.settings.workers or self._gpus_for(model) or 1

    def add(self, model: ModelSpec | ForeignArchive, as_new_version: bool = False) -> str:
        """Returns the name of its folder in the store."""
        number = next(self._numbers)
        target = self.folder / "store" / f"{number}.d"  # no suffix that TorchServe unpacks
        try:
            with _needing_room():
                if isinstance(model, ForeignArchive):
                    shutil.copytree(model.folder, target)
                else:
                    self._lay_out(model, target)
                manifest = json.loads((target / MANIFEST).read_bytes())
                manifest["model"]["modelName"] = model.name
                if as_new_version:
                    manifest["model"]["modelVersion"] = f"r{number}"
                (target / MANIFEST).write_text(json.dumps(manifest))
        except BaseException:
            self.remove(target.name)
            raise
        return target.name

    def remove(self, name: str) -> None:
        shutil.rmtree(self.folder / "store" / name, ignore_errors=True)

    def delete(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _lay_out(self, model: ModelSpec, target: Path) -> None:
        batch_size = model.settings.batch_size or (_GPU_BATCH if self._gpus_for(model) else 1)
        settings = replace(model.settings, workers=self.workers_of(model), batch_size=batch_size)
        lay_out(replace(model, settings=settings), target)
        # The folder is on its own workers' path, so each model and version gets its own packages.
        packages = model.requirements and install_missing(model.requirements)
        for package in packages.iterdir() if packages else ():
            with suppress(FileExistsError):
                (target / package.name).symlink_to(package)

    def _gpus_for(self, model: ModelSpec) -> int:
        return self._gpu_count if model.settings.device in {"auto", "cuda"} else 0


@contextmanager
def _needing_room() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # shutil.copytree gathers its errors in a list.
        reason = error.strerror or error.args[0][0][-1]
        raise FileError(
            f"Cannot write the server's temp folder: {reason}. "
            "Make room, or point TMPDIR at a larger disk."
        ) from None
