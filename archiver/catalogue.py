"""The models that are known by name."""

from __future__ import annotations

import hashlib
import logging
import os
from collections.abc import Callable
from pathlib import Path

from ..handlers.blobs import sniff
from ..handlers.host.files import cache_folder
from .download import DownloadError, download

logger = logging.getLogger("pixserve")

DEFAULT_MODEL = "upscale-x2"
ANIMEGAN_BLOBS = {
    "face_paint_512_v2": "d75102f8f201ddaf8dbe6b913b1a97585b55f838",
    "face_paint_512_v1": "19c1a1da4d9580186109a2b055d91044e5127de6",
    "celeba_distill": "3b7ea61b02254980831cc3bc77af30666dbc999c",
    "paprika": "58086c9db9fc7a9e5c2876ca31b8079599352643",
}
"""Git blob ids of the public AnimeGANv2 checkpoints."""
NAMES = (DEFAULT_MODEL, *ANIMEGAN_BLOBS)

_ANIMEGAN_HOME = (
    "https://raw.githubusercontent.com/bryandlee/animegan2-pytorch/"
    "25d7b017267208dfaf34026aa3425e518372aa2f/weights"
)
_YUNET_HOME = (
    "https://raw.githubusercontent.com/ShiqiYu/libfacedetection.train/"
    "0047ac24afb1a50a0c6105001c89d1b5b805dbf1/onnx"
)
_YUNET_SHA256 = "104ee26c71d5c270ce79a6b3dced91c91013260d29a6bf18f9296c5b8c4c2b12"
_LARGEST_DOWNLOAD = 64 * 2**20


def weights_of(name: str) -> Path:
    """The named model's weights, downloaded first if the cache has no intact copy."""
    if name == DEFAULT_MODEL:
        return Path(__file__).parent / "weights" / f"{name}.pt"
    return _fetched(name, f"{name}.pt", _ANIMEGAN_HOME, git_blob_id, ANIMEGAN_BLOBS[name])


def face_detector() -> Path:
    def sha256(content: bytes) -> str:
        return hashlib.sha256(content).hexdigest()

    return _fetched("yunet", "yunet_n_dynamic.onnx", _YUNET_HOME, sha256, _YUNET_SHA256)


def _fetched(
    name: str, file_name: str, home: str, checksum: Callable[[bytes], str], due: str
) -> Path:
    path = cache_folder() / "weights" / file_name
    if path.is_file():
        if checksum(path.read_bytes()) == due:
            return path
        logger.warning("%s in the cache is damaged, and is being fetched again.", path)
    url = f"{(os.environ.get('PIXSERVE_MIRROR') or home).rstrip('/')}/{file_name}"
    by_hand = f"Try again, or fetch it another way and save it as {path}."

    def check(file: Path) -> tuple[str, str] | None:
        if checksum(content := file.read_bytes()) == due:
            return None
        return (
            f"what came is not {name}: its checksum differs, and it has "
            f"{len(content):,} bytes and is {sniff.describe(content[:4096])}"
        ), by_hand

    try:
        return download(url, path, check, label=name, most_bytes=_LARGEST_DOWNLOAD)
    except DownloadError as error:
        raise DownloadError(url, error.cause, by_hand) from None


def git_blob_id(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
