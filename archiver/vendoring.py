"""Copies an installed distribution, with what it requires and their licences, into a folder."""

from __future__ import annotations

import json
import logging
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress
from importlib import machinery, metadata
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ..handlers.host import extensions

logger = logging.getLogger("pixserve")

_ALWAYS_THERE = {"torch", "numpy", "pillow", "pyyaml", "pixserve", "torchserve"}
_ALWAYS_THERE |= {"typing-extensions", "filelock", "sympy", "networkx", "jinja2", "fsspec"}
"""What an archive asks of the place where it is served, and what torch itself requires."""
_STOOD_IN_FOR = {"spandrel": {"torchvision", "safetensors"}}
_LICENCES = Path(__file__).parent / "licences"
"""For the distributions whose wheels leave theirs out."""
_LICENCE_NAME = re.compile(r"LICEN[CS]E|COPYING|NOTICE|AUTHORS", re.IGNORECASE)


def vendor(distribution: metadata.Distribution, folder: Path) -> None:
    waiting, seen = [(distribution, set[str]())], set[tuple[str, frozenset[str]]]()
    while waiting:
        current, extras = waiting.pop()
        if (key := (canonicalize_name(current.name), frozenset(extras))) in seen:
            continue
        seen.add(key)
        code = dict(_code_files(current))
        if any(place.name.endswith(tuple(machinery.EXTENSION_SUFFIXES)) for place in code):
            logger.warning(
                "The architecture needs %s, which holds compiled code and so is left out of the "
                "archive. Install it where the model is served, or list it in `--requirements`.",
                current.name,
            )
            continue
        for place, file in code.items():
            (folder / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / place)
        _add_metadata(current, folder)
        waiting += _required(current, extras)


def _required(
    distribution: metadata.Distribution, extras: Collection[str]
) -> Iterator[tuple[metadata.Distribution, set[str]]]:
    needless = _ALWAYS_THERE | _STOOD_IN_FOR.get(distribution.name, set())
    for line in distribution.requires or []:
        # The architecture has just been loaded without whatever is not installed.
        with suppress(InvalidRequirement, metadata.PackageNotFoundError):
            required = Requirement(line)
            marker = required.marker
            applies = not marker or any(marker.evaluate({"extra": e}) for e in ["", *extras])
            if applies and canonicalize_name(required.name) not in needless:
                yield metadata.distribution(required.name), required.extras


def _code_files(distribution: metadata.Distribution) -> Iterator[tuple[Path, Path]]:
    """Each file's place in the folder, and where it is now."""
    # RECORD lists what was installed. An egg-info's list is of a source tree.
    recorded = (distribution.files or []) if distribution.read_text("RECORD") else []
    installed = [
        file
        for file in recorded
        if not re.fullmatch(r"\.\.|.*\.(dist-info|pth)", file.parts[0]) and file.suffix != ".pyc"
    ]
    if installed and not _is_editable(distribution):
        located = ((Path(file), Path(str(file.locate()))) for file in installed)
        yield from ((place, file) for place, file in located if file.is_file())
        return
    # An editable install leaves its code where it was written.
    entries = distribution.entry_points.select(group=extensions.ARCHITECTURES)
    names = {entry.module.partition(".")[0] for entry in entries}
    names |= set((distribution.read_text("top_level.txt") or "").split())
    for spec in filter(None, map(find_spec, names or [distribution.name.replace("-", "_")])):
        roots = spec.submodule_search_locations or [str(spec.origin)]
        for root in map(Path, roots):
            files = [root] if root.is_file() else root.rglob("[!.]*")
            for file in (file for file in files if file.is_file() and file.suffix != ".pyc"):
                yield Path(spec.name if root.is_dir() else root.name, file.relative_to(root)), file


def _is_editable(distribution: metadata.Distribution) -> bool:
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    return bool(origin.get("dir_info", {}).get("editable"))


def _add_metadata(distribution: metadata.Distribution, folder: Path) -> None:
    name = canonicalize_name(distribution.name)
    info = folder / f"{name.replace('-', '_')}-{distribution.version}.dist-info"
    (info / "licenses").mkdir(parents=True, exist_ok=True)
    texts = {
        "METADATA": distribution.read_text("METADATA") or distribution.read_text("PKG-INFO"),
        "entry_points.txt": distribution.read_text("entry_points.txt"),
    }
    for file_name, text in texts.items():
        if text:
            (info / file_name).write_text(text, encoding="utf-8")
    for file in distribution.files or []:
        beside_the_code = len(file.parts) == 1 or file.parts[0].endswith(".dist-info")
        is_licence = "licenses" in file.parts or _LICENCE_NAME.match(file.name)
        if beside_the_code and is_licence and Path(str(file.locate())).is_file():
            place = "-".join(part for part in file.parts[1:] if part != "licenses") or file.name
            shutil.copyfile(str(file.locate()), info / "licenses" / place)
    if (ours := _LICENCES / f"{name}.txt").is_file():
        shutil.copyfile(ours, info / "licenses" / ours.name)
