"""Proves that an archive or folder will serve, ours or anyone's. See docs/reference/check.md."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ..archiver.build import build_model
from ..archiver.finding import CHAIN_SUFFIXES
from ..archiver.layout import DEPLOYMENT, SAMPLE_REQUEST, makes_pictures
from ..archiver.unpacking import archive_kind, unpack
from ..handlers.errors import FileError, ModelError, SettingsError
from .child.paths import is_weights
from .contents import MANIFEST, SCRIPT, Contents, files_in, read_contents, wrapping_folder
from .dependencies import Dependencies
from .dry_run import dry_run
from .findings import CheckReport, Finding
from .limits import beyond_limits, measurements
from .lint import SAGEMAKER_MODEL_FOLDER, lint
from .probes import Probe, handles_photos, photo_probes, sample_probe
from .served_code import served_code
from .targets import Target, target_named
from .verdict import Verdict
from .weight_files import as_unused, inspect_weights

PathLike = str | os.PathLike[str]


def check(
    target: PathLike,
    *,
    endpoint: str | None = None,
    workers: int = 1,
    memory_mb: int | None = None,
    gpu: bool = False,
    sample: PathLike | None = None,
    content_type: str | None = None,
    timeout: float | None = None,
) -> CheckReport:
    """Reads a copy of the archive, then runs its code in a child process and sends it requests.

    A chain's YAML file is built into an archive first.
    `endpoint` is "realtime", "serverless", "async" or "torchserve"; by default the archive's
    format decides. `workers`, `memory_mb` and `gpu` describe the machine that will serve.
    `sample` is a request body to send instead of photos. `timeout` bounds each step, in seconds.
    """
    path = Path(target).expanduser()
    if not (path.is_file() or path.is_dir()):
        raise FileError(f"There is no {path}. Give a .mar, a model.tar.gz, a folder or a chain.")
    for name, value in {"workers": workers, "memory_mb": memory_mb, "timeout": timeout}.items():
        if value is not None and not value > 0:
            raise SettingsError(f"{name} is {value}, but must be above 0.")
    if content_type and not sample:
        raise SettingsError("A content type describes a sample. Give one with `--sample FILE`.")
    probe = sample_probe(Path(sample), content_type) if sample else None
    with tempfile.TemporaryDirectory(prefix="pixserve-check-", ignore_cleanup_errors=True) as name:
        scratch = Path(name).resolve()
        root, archive = scratch / "model", path.resolve().name
        try:
            if path.suffix.lower() in CHAIN_SUFFIXES and path.is_file():
                built = "model.mar" if endpoint in (None, "torchserve") else "model.tar.gz"
                path = build_model(path, scratch / built, False, {})
            _copy(path, root)
        except (ModelError, SettingsError) as error:
            cause, _, fix = str(error).rpartition(". ")
            refusal = Finding("error", "archive", archive, None, f"{cause}.", fix)
            return CheckReport(archive, "any server", [refusal])
        files = files_in(root)
        server = target_named(endpoint or _usual_endpoint(path, files), workers, memory_mb, gpu)
        report = CheckReport(archive, server.name, list(_packing_faults(path, files, server)))
        if any(finding.kind == "archive" for finding in report.findings):
            return report
        contents, misplaced = read_contents(root / wrapping_folder(files), server)
        report.findings += misplaced
        if contents.ours and server.on_sagemaker and DEPLOYMENT in contents.files:
            server = replace(server, on_ray=True)
        warm_up = contents.section("pixserveFiles").get("warm_up", SAMPLE_REQUEST)
        if not probe and warm_up in contents.files:
            probe = sample_probe(contents.root / warm_up, None)
        _examine(
            report, contents, server.with_timeouts_of(contents.config), probe, timeout, scratch
        )
    report.findings = _distinct(report.findings)
    return report


def _examine(
    report: CheckReport,
    contents: Contents,
    target: Target,
    sample: Probe | None,
    timeout: float | None,
    scratch: Path,
) -> None:
    trees, syntax_errors = served_code(contents)
    dependencies = Dependencies(contents, target)
    probes = [sample] if sample else photo_probes(trees)
    scripted = not contents.ours or "script" in contents.section("pixserveFiles")
    takes_photos = not scripted or handles_photos(trees) or "image_" in (contents.handler or "")
    takes_photos &= makes_pictures(contents.root)
    weight_faults = list(inspect_weights(contents, target, dependencies.declared))
    report.findings += [
        *syntax_errors,
        *dependencies.findings(trees),
        *weight_faults,
        *lint(trees, contents, target),
    ]
    if not contents.runnable:
        return
    if target.on_sagemaker:
        contents.rewrite_path(SAGEMAKER_MODEL_FOLDER, contents.root)
    run = dry_run(contents, target, probes, timeout, scratch)
    verdict = Verdict(run, contents, target, dependencies, takes_photos)
    faults = verdict.findings()
    report.findings += [*faults, *beyond_limits(run, target, contents, verdict.entry)]
    report.answered = bool(run.all("answer"))
    if report.answered and all(fault.severity != "error" for fault in faults):
        report.findings = [as_unused(f) if f in weight_faults else f for f in report.findings]
    if report.ok:
        report.notes += measurements(run, target)


def _copy(path: Path, root: Path) -> None:
    if path.is_file():
        root.mkdir()
        unpack(path, root)
        return

    def skipped(folder: str, names: list[str]) -> list[str]:
        paths = [Path(folder, name) for name in names]
        return [
            inner.name
            for inner in paths
            if inner.name in {".git", "__pycache__"}
            or inner.resolve() == root.parent
            or not (inner.is_file() or inner.is_dir())
            or (inner.is_symlink() and Path(folder).resolve().is_relative_to(inner.resolve()))
            or (inner / "pyvenv.cfg").exists()
        ]

    try:
        shutil.copytree(path, root, ignore=skipped, copy_function=shutil.copyfile)
    except OSError as error:
        raise ModelError(
            f"Cannot copy {path} ({str(error)[:200]}). Check its files, and the room in TMPDIR."
        ) from None


def _usual_endpoint(path: Path, files: list[str]) -> str:
    inner = [name.removeprefix(wrapper) for wrapper in [wrapping_folder(files)] for name in files]
    scripted = MANIFEST not in inner and any(name.endswith("inference.py") for name in inner)
    is_tar = path.is_file() and archive_kind(path) == "tar"
    return "realtime" if is_tar or scripted or SCRIPT in inner else "torchserve"


def _packing_faults(path: Path, files: list[str], target: Target) -> Iterator[Finding]:
    wrapper = wrapping_folder(files)
    if path.is_file() and is_weights(path.name):
        cause, fix = (
            "These are weights, not an archive.",
            f"Run `pixserve build {path.name}` first.",
        )
        yield Finding("error", "archive", path.name, None, cause, fix)
        return
    if path.is_file() and target.on_sagemaker:
        with path.open("rb") as file:
            if file.read(2) != b"\x1f\x8b":
                cause, fix = "SageMaker takes only a gzipped tar.", "Pack it with `tar -czf`."
                yield Finding("error", "layout", path.name, None, cause, fix)
    # TorchServe's own .tar.gz format has one folder round everything.
    if wrapper and (target.on_sagemaker or path.is_dir() or archive_kind(path) == "zip"):
        cause = f"Everything lies inside {wrapper}, and the server looks at the top level."
        command = f": `tar -czf model.tar.gz -C {wrapper} .`" if target.on_sagemaker else ""
        fix = f"Pack the folder's contents, not the folder{command}."
        yield Finding("error", "wrapping-folder", wrapper, None, cause, fix)


def _distinct(findings: list[Finding]) -> list[Finding]:
    """Reading and running often find the same fault, and so do several requests."""
    distinct: dict[object, Finding] = {}
    for finding in sorted(findings, key=lambda found: found.severity):
        by_name = finding.kind in {"undefined-name", "layout"}
        key = (finding.kind, finding.file, finding.cause if by_name else finding.line)
        distinct.setdefault(key, finding)
    return sorted(
        distinct.values(), key=lambda found: (found.severity, found.file, found.line or 0)
    )
