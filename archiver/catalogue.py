"""The models that are known by name."""

from __future__ import annotations

import hashlib
import http.client
import os
import urllib.request
from pathlib import Path

from tqdm import tqdm

from ..handlers import sniff
from ..handlers.atomic import write_atomically
from ..handlers.errors import ModelError
from ..handlers.machine.cache import cache_folder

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
_LARGEST_DOWNLOAD = 64 * 2**20
_PATIENCE_SECONDS = 30


def weights_of(name: str) -> Path:
    """The named model's weights, downloaded first if the cache has no intact copy."""
    if name == DEFAULT_MODEL:
        return Path(__file__).parent / "weights" / f"{name}.pt"
    path, blob = cache_folder() / "weights" / f"{name}.pt", ANIMEGAN_BLOBS[name]
    if path.is_file() and git_blob_id(path.read_bytes()) == blob:
        return path
    url = f"{(os.environ.get('PIXSERVE_MIRROR') or _ANIMEGAN_HOME).rstrip('/')}/{name}.pt"
    by_hand = f"Try again, or fetch it another way and save it as {path}."
    try:
        content = _download(url, name)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise ModelError(f"Cannot download {url}: {error}. {by_hand}") from None
    if git_blob_id(content) != blob:
        raise ModelError(
            f"What came from {url} is not {name}: its checksum differs, and it has "
            f"{len(content):,} bytes and is {sniff.describe(content[:4096])}. {by_hand}"
        )
    with write_atomically(path) as file:
        file.write(content)
    return path


def git_blob_id(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def _download(url: str, label: str) -> bytes:
    content = bytearray()
    with urllib.request.urlopen(url, timeout=_PATIENCE_SECONDS) as response:
        total = int(response.headers.get("Content-Length") or 0) or None
        with tqdm(desc=label, total=total, unit="B", unit_scale=True) as progress:
            while len(content) < _LARGEST_DOWNLOAD and (chunk := response.read(2**16)):
                content += chunk
                progress.update(len(chunk))
    return bytes(content)
