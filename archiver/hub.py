"""Addresses on the Hugging Face Hub, which serves its files over plain HTTPS."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from urllib.parse import quote, unquote

from ..handlers.errors import ModelError
from .download import DownloadError, opened, shown

_REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
_REVISION = r"(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+)"
_SHORT = rf"(?i:hf)://{_REPO}(?:@{_REVISION})?(?:/(?P<file>.*))?"
_PAGE = (
    rf"https://(?:www\.)?(?:huggingface|hf)\.co/(?!datasets/|spaces/){_REPO}"
    rf"(?:/(?:blob|resolve|raw|tree)/{_REVISION})?(?:/(?P<file>[^?]*))?(?:\?.*)?"
)
_OTHER_WEIGHTS = (".bin", ".h5", ".msgpack", ".ot", ".onnx", ".onnx_data", ".tflite", ".gguf")
_OTHER_FOLDERS = ("onnx/", "openvino/", "coreml/")
DENIED = (
    "Check the names and the revision. For a private or gated model, accept its terms and "
    "put an access token in HF_TOKEN."
)


@dataclass(frozen=True)
class Address:
    repo: str
    revision: str
    file: str
    """Empty for the whole repository."""

    def url(self) -> str:
        revision = quote(self.revision, safe="")
        return f"{_endpoint()}/{self.repo}/resolve/{revision}/{quote(self.file)}"


def parse(text: str) -> Address | None:
    """None for an address elsewhere."""
    if match := re.fullmatch(_SHORT, text) or re.fullmatch(_PAGE, text):
        revision, file = unquote(match["revision"] or "main"), unquote(match["file"] or "")
        return Address(match["repo"], revision, file)
    if text.lower().startswith("hf:"):
        raise ModelError(
            f"{shown(text)} names no repository. Write hf://OWNER/REPO/FILE, "
            "or hf://OWNER/REPO@REVISION/FILE."
        )
    return None


def token() -> str | None:
    return os.environ.get("HF_TOKEN", "").strip() or None


def files_of(address: Address, patterns: Sequence[str]) -> list[Address]:
    """The repository's files, all of one commit."""
    url = f"{_endpoint()}/api/models/{address.repo}/revision/{quote(address.revision, safe='')}"
    with opened(url, token()) as download:
        listing = b"".join(download.chunks())
    try:
        facts = json.loads(listing)
        commit, names = str(facts["sha"]), [str(file["rfilename"]) for file in facts["siblings"]]
    except (ValueError, KeyError, TypeError):
        raise DownloadError(url, "the answer lists no files", "Check HF_ENDPOINT.") from None
    if patterns:
        chosen = [name for name in names if any(fnmatchcase(name, p) for p in patterns)]
    else:
        chosen = _without_copies(names)
    if not chosen:
        raise ModelError(
            f"No file of {address.repo} was chosen. It holds {', '.join(names[:10]) or 'nothing'}: "
            "name those you need after `#include=`."
        )
    return [Address(address.repo, commit, name) for name in chosen]


def _without_copies(names: list[str]) -> list[str]:
    """Popular repositories hold the same weights in five formats."""
    if any(name.endswith(".safetensors") and "/" not in name for name in names):
        names = [name for name in names if not name.startswith(_OTHER_FOLDERS)]
        names = [name for name in names if "/" in name or not name.endswith(_OTHER_WEIGHTS)]
    return [name for name in names if not name.startswith(".")]


def _endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
