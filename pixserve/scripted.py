"""A `--script` without a server, for `pixserve run` and `pixserve.load`."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from PIL import Image
from ts.context import Context, RequestProcessor

from .archiver.model import ModelSpec
from .files.journal import stamp
from .handlers.errors import FileError
from .handlers.images.encode import encode
from .handlers.images.picture import Picture
from .handlers.images.reading import ImageLike, as_picture
from .handlers.loading.imports import local_modules
from .handlers.models.script import Script


class ScriptedModel:
    """Has the part of `Pipeline`'s interface that makes sense for a script."""

    def __init__(self, model: ModelSpec) -> None:
        assert model.source.script
        self._path, self._weights = model.source.script, model.source.weights
        context = Context(model.name, str(self._weights), {}, 1, None, "")
        context.request_processor = [RequestProcessor({})]
        with _inside(self._path.parent):
            self._script = Script(self._path, self._weights, context)

    def __call__(self, image: ImageLike) -> Image.Image:
        return self.process(self.decode(image)).to_pil()

    @property
    def fingerprint(self) -> str:
        weights = [stamp(path) for path in (self._weights, *sorted(self._weights.glob("*")))]
        code = [path.read_bytes() for path in local_modules(self._path)]
        return hashlib.sha256(repr((weights, code)).encode()).hexdigest()

    def decode(self, image: ImageLike) -> bytes:
        """A script does its own decoding, so this gives it a file's bytes."""
        if isinstance(image, str | os.PathLike):
            try:
                return Path(image).read_bytes()
            except OSError as error:
                raise FileError(f"Cannot read {image}: {error.strerror}. Check the path.") from None
        return (
            bytes(image)
            if isinstance(image, bytes | bytearray)
            else encode(as_picture(image), "png")
        )

    def process(self, payload: bytes) -> Picture:
        return self._script.picture(payload)


@contextlib.contextmanager
def _inside(folder: Path) -> Iterator[None]:
    earlier = Path.cwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(earlier)
