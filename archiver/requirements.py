"""Makes a model's requirements importable on this machine, without changing its environment."""

from __future__ import annotations

import errno
import hashlib
import json
import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..handlers.blobs.text import as_text
from ..handlers.errors import FileError, ModelError
from ..handlers.host.files import cache_folder, report_damage, write_atomically
from .download import sha256_of
from .finding import ModelSpec

logger = logging.getLogger("pixserve")

_RECORD = ".pixserve-files.json"

TRANSLATION = "translation"
"""Stands among a model's runtimes if its file is translated for torch."""


def with_requirements(environment: dict[str, str], files: Iterable[Path | None]) -> dict[str, str]:
    """The environment for a child process that needs these requirements."""
    folders = [str(folder) for file in files if file and (folder := install_missing(file))]
    path = os.pathsep.join(filter(None, [*folders, environment.get("PYTHONPATH")]))
    return environment | {"PYTHONPATH": path} if folders else environment


def install_missing(requirements: Path) -> Path | None:
    """A cached folder with the packages that this Python lacks, or None if it lacks none."""
    if not requirements.read_bytes().strip():
        return None
    plan = json.loads(_pip(requirements, "--dry-run", "--report", "-", "-r", str(requirements)))
    wanted = sorted(map(_pinned, plan["install"]))
    if not wanted:
        return None
    key = hashlib.sha256(json.dumps([sys.version, sys.platform, wanted]).encode()).hexdigest()
    folder = cache_folder() / "packages" / key[:32]
    if folder.exists() and not _is_intact(folder):
        report_damage(folder)
        shutil.rmtree(folder, ignore_errors=True)
    if not folder.is_dir():
        logger.info("Installing %d packages for %s into %s", len(wanted), requirements.name, folder)
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            partial = Path(tempfile.mkdtemp(dir=folder.parent))
        except OSError as error:
            raise FileError(
                f"Cannot write {folder}: {error.strerror}. Set PIXSERVE_CACHE."
            ) from None
        try:
            _pip(requirements, "--no-deps", "--target", str(partial), *wanted)
            files = [path.relative_to(partial) for path in partial.rglob("*") if path.is_file()]
            digests = {str(name): sha256_of(partial / name) for name in files}
            with write_atomically(partial / _RECORD) as file:
                file.write(json.dumps({"version": 1, "files": digests}).encode())
            with suppress(OSError):  # another process was first
                partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return folder.absolute()


def _is_intact(folder: Path) -> bool:
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        digests = json.loads((folder / _RECORD).read_bytes())["files"]
        return all(sha256_of(folder / name) == digest for name, digest in digests.items())
    return False


def _pinned(item: dict[str, Any]) -> str:
    name, source = item["metadata"]["name"], item["download_info"]
    if not item.get("is_direct"):
        return f"{name}=={item['metadata']['version']}"
    if vcs := source.get("vcs_info"):
        return f"{name} @ {vcs['vcs']}+{source['url']}@{vcs['commit_id']}"
    return f"{name} @ {source['url']}"


def _pip(requirements: Path, *words: str) -> str:
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", "install", "--quiet"]
    done = subprocess.run([*command, *words], capture_output=True, text=True, errors="replace")
    if done.returncode:
        lines = done.stderr.strip().splitlines() or ["no reason given"]
        reason = next((line for line in reversed(lines) if line.startswith("ERROR")), lines[-1])
        full = os.strerror(errno.ENOSPC) in done.stderr
        fix = "Make room in TMPDIR and PIXSERVE_CACHE." if full else "Correct that line."
        raise ModelError(f"pip cannot install {requirements.name} ({reason[:300]}). {fix}")
    return done.stdout


def with_runtimes(model: ModelSpec, runtimes: Iterable[tuple[str, str]], scratch: Path) -> Path:
    """The requirements, with the releases that the dry run ran on unless they name their own."""
    from ..handlers.backends.choice import needed_by

    lines = as_text(model.requirements.read_bytes()).splitlines() if model.requirements else []
    for runtime, kind in runtimes:
        if kind == "repository":  # only loading shows which of them it needs
            needed = [(name, name) for name in ("transformers", "timm", "scipy") if find_spec(name)]
        else:
            needed = [(backend.module, backend.package) for backend in needed_by(runtime, kind)]
        needed += [("onnx", "onnx")] if (runtime, kind) == (TRANSLATION, "onnx") else []
        for module, name in needed:
            named = rf"\s*{name.replace('-', '[-_.]')}([-_](cpu|gpu))?(?![\w-])"
            if not any(re.match(named, line, re.IGNORECASE) for line in lines):
                package = metadata.packages_distributions().get(module, [name])[0]
                lines.append(f"{package}=={metadata.version(package)}")
    path = scratch / "requirements.txt"
    path.write_text("\n".join([*lines, ""]), encoding="utf-8")
    return path
