"""Addresses on the Hugging Face Hub, whose files huggingface_hub lists and downloads."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote, unquote

from tqdm import tqdm

from ..handlers.errors import ModelError
from ..handlers.host.files import write_atomically
from .download import TIMEOUT_SECONDS, Check, DownloadError, refusal, shown, unlogged, unreachable

_REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
_REVISION = r"(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+)"
_SHORT = rf"(?i:hf)://{_REPO}(?:@{_REVISION})?(?:/(?P<file>.*))?"
_PAGE = (
    rf"https://(?:www\.)?(?:huggingface|hf)\.co/(?!datasets/|spaces/){_REPO}"
    rf"(?:/(?:blob|resolve|raw|tree)/{_REVISION})?(?:/(?P<file>[^?]*))?(?:\?.*)?"
)
_OTHER_WEIGHTS = (".bin", ".h5", ".msgpack", ".ot", ".onnx", ".onnx_data", ".tflite", ".gguf")
_OTHER_FOLDERS = ("onnx/", "openvino/", "coreml/")
_DENIED = (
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
        """The cache's folders are named after this text, so it must not change."""
        revision = quote(self.revision, safe="")
        return f"{_endpoint()}/{self.repo}/resolve/{revision}/{quote(self.file)}"

    def download(self, path: Path, check: Check) -> Path:
        def bar(total: int | None, initial: int = 0, **ignored: object) -> tqdm[Any]:
            # The library's own bar is named after a signed address, and needs a terminal.
            return tqdm(desc=path.name, total=total, initial=initial, unit="B", unit_scale=True)

        # Forcing it rules out an unchecked copy from the library's own cache.
        options = {"revision": self.revision, "force_download": True, "tqdm_class": bar}
        with write_atomically(path) as file, TemporaryDirectory(dir=path.parent) as scratch:
            with _api(self) as api:
                arrived = api.hf_hub_download(self.repo, self.file, local_dir=scratch, **options)
            if fault := check(Path(arrived).replace(file.name)):
                raise DownloadError(self.url(), *fault)
        return path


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


def files_of(address: Address, patterns: Sequence[str]) -> dict[str, str]:
    """Maps the names of the repository's files to their addresses, all of one commit."""
    with _api(address) as api:
        facts = api.model_info(address.repo, revision=address.revision, timeout=TIMEOUT_SECONDS)
        names = [file.rfilename for file in facts.siblings]
    if patterns:
        chosen = [name for name in names if any(fnmatchcase(name, p) for p in patterns)]
    else:
        chosen = _without_copies(names)
    if not chosen:
        raise ModelError(
            f"No file of {address.repo} was chosen. It holds {', '.join(names[:10]) or 'nothing'}: "
            "name those you need after `#include=`."
        )
    return {name: f"hf://{address.repo}@{facts.sha}/{quote(name)}" for name in chosen}


def _without_copies(names: list[str]) -> list[str]:
    """Popular repositories hold the same weights in five formats."""
    if any(name.endswith(".safetensors") and "/" not in name for name in names):
        names = [name for name in names if not name.startswith(_OTHER_FOLDERS)]
        names = [name for name in names if "/" in name or not name.endswith(_OTHER_WEIGHTS)]
    return [name for name in names if not name.startswith(".")]


@contextmanager
def _api(address: Address) -> Iterator[Any]:
    from huggingface_hub import HfApi, constants, errors

    # The variable of this name comes too late if the caller has imported the library.
    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        with unlogged("huggingface_hub.file_download", "httpx2"):
            yield HfApi(_endpoint(), library_name="pixserve")
    except Exception as error:  # its HTTP client and Xet share no base class
        if isinstance(error, OSError) and error.errno:  # the disk's, which the writer explains
            raise
        cause = error.__cause__ if type(error) is ValueError and error.__cause__ else error
        if isinstance(cause, errors.FileMetadataError):
            raise DownloadError(address.url(), "that is not a Hub", "Check HF_ENDPOINT.") from None
        if (reply := getattr(cause, "response", None)) is None:
            raise unreachable(address.url(), cause) from None
        remedy = _DENIED if reply.status_code in {401, 403, 404} else None
        raise refusal(address.url(), reply.status_code, remedy) from None


def _endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
