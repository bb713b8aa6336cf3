"""Reads an unpacked archive's layout as the server would, and finds what is out of place."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from ..handlers.errors import summarise
from .child.paths import is_weights
from .findings import Finding, Severity
from .targets import Target

MANIFEST = "MAR-INF/MANIFEST.json"
SCRIPT = "code/inference.py"
BUNDLE = "_pixserve_handlers"
_OUR_ENTRY = "pixserve_entry.py"
_BUILD = "`pixserve build WEIGHTS -o model.mar`"


@dataclass
class Contents:
    root: Path
    files: list[str]
    """Relative to `root`, without pixserve's bundled code."""
    manifest: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    handler: str | None = None
    """The manifest's. Without one, SageMaker's hooks are called."""
    entries: list[str] = field(default_factory=list)
    """The user's files that the server imports."""
    requirements: str | None = None
    runnable: bool = True

    @property
    def ours(self) -> bool:
        return self.handler == _OUR_ENTRY

    def section(self, name: str) -> dict[str, Any]:
        found = self.config.get(name)
        return found if isinstance(found, dict) else {}

    def listing(self) -> str:
        names = sorted(self.files, key=lambda name: not is_weights(name))
        more = f" and {len(names) - 8} more" if len(names) > 8 else ""
        return f"The archive holds {', '.join(names[:8]) or 'no files'}{more}."

    def rewrite_path(self, old: str, new: Path) -> None:
        """In this copy's code, so that a path leads where it would on the server."""
        for path in (self.root / name for name in self.files if name.endswith(".py")):
            if old.encode() in (code := path.read_bytes()):
                path.write_bytes(code.replace(old.encode(), bytes(new)))


def files_in(root: Path) -> list[str]:
    paths = (path.relative_to(root) for path in root.rglob("*") if path.is_file())
    skipped = {BUNDLE, "__MACOSX", "__pycache__"}
    return sorted(
        path.as_posix()
        for path in paths
        if not any(part in skipped or part.startswith(".") for part in path.parts)
    )


def wrapping_folder(files: list[str]) -> str:
    """The folders that everything lies in by mistake, or an empty string."""
    tops = {name.partition("/")[0] for name in files}
    if len(tops) != 1 or not all("/" in name for name in files) or tops & {"code", "MAR-INF"}:
        return ""
    inner = wrapping_folder([name.partition("/")[2] for name in files])
    return f"{tops.pop()}/{inner}"


def read_contents(root: Path, target: Target) -> tuple[Contents, list[Finding]]:
    contents = Contents(root, files_in(root))
    findings = list(_read_manifest(contents)) if MANIFEST in contents.files else []
    if not contents.handler and contents.runnable:
        if target.on_sagemaker:
            findings += _find_script(contents)
        else:
            contents.runnable = False
            cause = f"TorchServe needs a manifest that names a handler. {contents.listing()}"
            findings.append(_finding(MANIFEST, cause, f"Make the archive with {_BUILD}."))
    return contents, findings + list(_find_requirements(contents, target))


def _read_manifest(contents: Contents) -> Iterator[Finding]:
    reading = MANIFEST
    try:
        model = contents.manifest = dict(
            json.loads((contents.root / MANIFEST).read_bytes())["model"]
        )
        if model.get("configFile") in contents.files:
            reading = model["configFile"]
            contents.config = dict(yaml.safe_load((contents.root / reading).read_bytes()) or {})
    except (ValueError, KeyError, TypeError, RecursionError, yaml.YAMLError) as error:
        contents.runnable = False
        mark = getattr(error, "problem_mark", None)
        line = mark.line + 1 if mark else getattr(error, "lineno", None)
        cause = f"TorchServe cannot read this file ({summarise(error)})."
        yield Finding("error", "layout", reading, line, cause, "Correct it, or build again.")
        return
    contents.handler = str(model.get("handler") or "") or None
    named = {
        key: str(model.get(key) or "") for key in ("serializedFile", "modelFile", "configFile")
    }
    module = (contents.handler or "").partition(":")[0]
    if module.endswith(".py"):
        named["handler"] = PurePosixPath(module).name
    for key, name in named.items():
        if name and not (contents.root / name).exists():
            contents.runnable = False
            lines = (contents.root / MANIFEST).read_text(errors="replace").splitlines()
            line = next((n for n, text in enumerate(lines, 1) if f'"{key}"' in text), None)
            cause = f"Its {key} is {name}, which is missing. {contents.listing()}"
            yield Finding("error", "layout", MANIFEST, line, cause, "Pack it, or correct the name.")
    dotted = module.replace(".", "/") + ".py"
    code = [named.get("handler", dotted), f"code/{dotted}", named["modelFile"]]
    if contents.ours:
        code = [str(file).partition(":")[0] for file in contents.section("pixserveFiles").values()]
    contents.entries = [name for name in code if name in contents.files and name.endswith(".py")]


def _find_script(contents: Contents) -> Iterator[Finding]:
    scripts = [name for name in contents.files if name.endswith(".py")]
    named = [name for name in scripts if PurePosixPath(name).name.lower() == "inference.py"]
    hooked = (name for name in scripts if b"def model_fn" in (contents.root / name).read_bytes())
    found = SCRIPT if SCRIPT in scripts else next(iter(named), None) or next(hooked, None)
    contents.entries = [found] if found else []
    if found == "inference.py":
        cause = f"SageMaker expects {SCRIPT}. This one is found only by TorchServe's import path."
        yield _finding(found, cause, f"Move it to {SCRIPT}.", "warning")
    elif found and found != SCRIPT and found.startswith("code/") and found.count("/") == 1:
        name = PurePosixPath(found).name
        cause = f"SageMaker looks for {SCRIPT} unless it is told another name."
        yield _finding(found, cause, f'Rename it, or pass entry_point="{name}".', "warning")
    elif found and found != SCRIPT:
        cause = f"SageMaker looks for {SCRIPT}, so it will never call this script."
        yield _finding(found, cause, f"Move it to {SCRIPT}.")
    elif not found and not any(map(is_weights, contents.files)):
        contents.runnable = False
        cause = f"There is neither a script nor a model. {contents.listing()}"
        yield _finding(SCRIPT, cause, "Run `pixserve build WEIGHTS -o model.tar.gz`.")


def _find_requirements(contents: Contents, target: Target) -> Iterator[Finding]:
    named = str(contents.manifest.get("requirementsFile") or "requirements.txt")
    expected = "code/requirements.txt" if target.on_sagemaker else named
    if expected in contents.files:
        contents.requirements = expected
    elif named in contents.files:
        cause = f"SageMaker installs {expected} only, and ignores this file."
        yield _finding(named, cause, f"Move it to {expected}.", "warning")


def _finding(file: str, cause: str, fix: str, severity: Severity = "error") -> Finding:
    return Finding(severity, "layout", file, None, cause, fix)
