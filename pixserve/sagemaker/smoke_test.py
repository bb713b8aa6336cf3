"""The test request that ends a deploy. An endpoint can be in service with a broken model."""

from __future__ import annotations

import logging
import mimetypes
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..archiver.model import PathLike
from ..handlers.errors import BadRequest, FileError, InferenceError
from ..handlers.samples import PORTRAIT
from .archives import Archive
from .endpoint import NoAnswer, admit_body
from .predictor import Predictor

logger = logging.getLogger("pixserve")

_ATTEMPTS = 3


@dataclass(frozen=True)
class Sample:
    body: bytes
    content_type: str


def read_sample(path: PathLike, kind: str) -> Sample:
    try:
        body = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}. Check `--sample`.") from None
    admit_body(len(body), kind)
    guessed = "application/x-npy" if Path(path).suffix == ".npy" else mimetypes.guess_type(path)[0]
    return Sample(body, guessed or "application/octet-stream")


def try_out(predictor: Predictor, archives: Sequence[Archive], sample: Sample | None) -> None:
    for archive in archives:
        logger.info("Sending %s a test request...", archive.name)
        target = archive.name if len(archives) > 1 else None
        try:
            request = sample or read_sample(archive.sample or PORTRAIT, predictor.endpoint.kind)
            _send(predictor, request, archive, target)
        except (BadRequest, InferenceError) as refusal:
            if sample or archive.sample or archive.takes_images:
                raise type(refusal)(f"{archive.name} failed its test request: {refusal}") from None
            logger.warning(
                "%s is up, but untested, since it refused a PNG: %s\n"
                "`--sample FILE` tests it with a request that it takes.",
                *(archive.name, refusal),
            )


def _send(predictor: Predictor, sample: Sample, archive: Archive, target: str | None) -> None:
    for attempt in range(1, _ATTEMPTS + 1):
        try:
            if archive.takes_images:
                predictor.predict(sample.body, target_model=target)
            else:
                predictor.invoke(sample.body, content_type=sample.content_type, target_model=target)
            return
        except NoAnswer:
            # TorchServe reports health while the model is still loading.
            if attempt == _ATTEMPTS:
                raise
            logger.info("  No answer yet. The model may still be loading.")
