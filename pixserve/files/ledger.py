"""Knows which items an earlier run left done, writes results, and keeps the report."""

from __future__ import annotations

import errno
import logging
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from tqdm import tqdm

from ..handlers.blobs import sniff
from ..handlers.clips.formats import SUFFIXES
from ..handlers.core.settings import Settings
from ..handlers.errors import FileError, PixserveError
from ..handlers.host.files import put, remove_leftovers, write_atomically
from ..handlers.loading.source import Source
from ..s3 import REQUESTS_AT_ONCE, S3Object, Unreachable
from .places import Place
from .plan import RunItem, RunPlan
from .recipes import Recipes, is_tiled
from .seeds import Seed

logger = logging.getLogger("pixserve")

_BAR = "{percentage:3.0f}%|{bar}| {desc} [{elapsed} gone, {remaining} left]"
_FORMATS_OF_SCRIPTS = ("jpeg", "webp", "avif", "gif", "bmp", "tiff", "heic", "npy")
_QUIET_SECONDS = 1
"""One file that takes less than this shows no bar."""
_FAULTS_OF_ONE_NAME = {
    errno.EISDIR,
    errno.EEXIST,
    errno.ENAMETOOLONG,
    errno.EINVAL,
    errno.EILSEQ,
    errno.EFBIG,
}


@dataclass
class Report:
    """Its entries are paths, or objects on S3, whose `str` is their URI."""

    written: list[Place] = field(default_factory=list)
    skipped: list[Place] = field(default_factory=list)
    """Results that an earlier run left, from the same input, model and settings."""
    failed: dict[Place | Seed, PixserveError] = field(default_factory=dict)
    """By input."""
    moved: dict[Place, Place] = field(default_factory=dict)
    """Files that lay in a result's place, each with the name that it now has."""
    unfinished: list[Place | Seed] = field(default_factory=list)
    """Inputs that were left out, because the output could not be written to or S3 was away."""


class Ledger:
    def __init__(
        self, plan: RunPlan, source: Source, settings: Settings, progress: bool, writers: int = 1
    ) -> None:
        if any(isinstance(item.target, S3Object) for item in plan.items):
            writers = REQUESTS_AT_ONCE
        self._writers, self._room = ThreadPoolExecutor(writers), threading.Semaphore(writers)
        self.report, self._journal = Report(), plan.journal
        self._plan, self._settled, self._lock = plan, set[RunItem](), threading.RLock()
        self.has_stopped = False
        """Whether a read or a write has failed in a way that every later one would."""
        self.recipes = Recipes(plan, source, settings)
        folders = {item.target.parent for item in plan.items if isinstance(item.target, Path)}
        for folder in folders | (plan.journal.folders if plan.journal else set()):
            remove_leftovers(folder)
        with ThreadPoolExecutor(max(4, writers)) as readers:
            results = dict(
                zip(plan.items, readers.map(self._earlier_result, plan.items), strict=True)
            )
        self.report.skipped = [result for result in results.values() if result]
        self._due = [item for item, result in results.items() if not result]
        self.waiting = [item for item in self._due if not item.fault]
        self._bar = tqdm(
            total=len(plan.items),
            initial=len(self.report.skipped),
            bar_format=_BAR if self._journal else _BAR.replace("{desc} ", ""),
            desc=f"{len(self.report.skipped)}/{len(plan.items)}",
            delay=0 if self._journal else _QUIET_SECONDS,
            miniters=0,
            smoothing=0,
            disable=not progress,
        )
        self._shares: dict[RunItem, float] = {}
        for item in (item for item in self._due if item.fault):
            self.fail(item, FileError(item.fault))

    def __enter__(self) -> Ledger:
        return self

    def __exit__(self, *_: object) -> None:
        self._writers.shutdown()
        self._bar.close()
        if self.has_stopped:
            self.report.unfinished = [j.source for j in self.waiting if j not in self._settled]

    def advance(self, item: RunItem, done: float, took_no_time: bool = False) -> None:
        """Shows that this share of an item is done."""
        with self._lock:
            step = max(0, done - self._shares.get(item, 0))
            self._shares[item] = self._shares.get(item, 0) + step
            if not self._bar.disable:
                self._bar.initial += step * took_no_time  # type: ignore[attr-defined]
                settled = len(self._settled) + len(self._plan.items) - len(self._due)
                self._bar.desc = f"{settled}/{len(self._plan.items)}"
                self._bar.update(min(step, len(self._plan.items) - self._bar.n))

    def save(self, item: RunItem, content: bytes, notes: Mapping[str, str]) -> None:
        """Writes it in the background. It waits for a writer, so results cannot pile up."""
        self._room.acquire()
        self._writers.submit(self._save, item, content, notes)

    def _save(self, item: RunItem, content: bytes, notes: Mapping[str, str]) -> None:
        try:
            if not self.has_stopped:
                self.write(item, content, notes)
        except Exception as error:
            self.fail(item, error)
        finally:
            self._room.release()

    def write(self, item: RunItem, content: bytes | Path, notes: Mapping[str, str]) -> None:
        """As `save`, but at once, and it raises. The caller gives that error to `fail`."""
        target = item.target
        if self.recipes.follows_script and self._journal and isinstance(content, bytes):
            format = sniff.image_format(content[:4096]) or item.format
            self._plan.protect_inputs(target := _as_format(target, format))
        try:
            is_new = self._write(item, target, content, is_tiled(notes))
        except FileError as error:
            with self._lock:
                self.fail(item, error)
                self.has_stopped |= _spoils_all(error)
            raise
        self._settled.add(item)
        (self.report.written if is_new else self.report.skipped).append(target)
        self.advance(item, 1)
        for name, text in notes.items():
            if text not in {"whole", "bands", notes.get("Runtime"), notes.get("Seed")}:
                if not self._bar.disable and self._bar.format_dict["elapsed"] > _QUIET_SECONDS:
                    self._bar.clear()  # it comes back at its next step
                logger.info("%r: %s: %s", item.source.name, name, text)

    def fail(self, item: RunItem, error: BaseException) -> None:
        from ..handlers.core.failures import as_our_error

        with self._lock:
            if item in self._settled or self.has_stopped:
                return
            failure = as_our_error(error)
            # A fresh error, since the old one's traceback holds the whole image.
            kind = FileError if isinstance(error, FileError) else type(failure)
            self.report.failed[item.source] = kind(str(failure))
            self.has_stopped = isinstance(error, Unreachable)
            self._settled.add(item)
            self.advance(item, 1)

    def _earlier_result(self, item: RunItem) -> Place | None:
        formats = _FORMATS_OF_SCRIPTS if self.recipes.follows_script else ()
        for target in item.target, *(_as_format(item.target, format) for format in formats):
            if self._journal and self.recipes.holds(self._journal.record_of(target), item):
                return target
        return None

    def _write(self, item: RunItem, target: Place, content: bytes | Path, is_tiled: bool) -> bool:
        """Returns False if the result lay there already."""
        if not self._journal:  # the user named this very file
            if isinstance(target, S3Object):
                target.write(content, {})
            else:
                with write_atomically(target) as file:
                    put(content, file)
            return True
        record = self.recipes.record(item, is_tiled)
        if self._journal.adopt(target, content, record):
            return False
        if kept := self._journal.write(target, content, record, self._plan.other_names(target)):
            self.report.moved[target] = kept
            logger.warning(
                "%r was in the way of the result of %r, and is now %r.",
                *map(str, (target, item.source, kept)),
            )
        return True


def _as_format(target: Place, format: str) -> Place:
    return target.with_name(Path(target.name).stem + SUFFIXES.get(format, f".{format}"))


def _spoils_all(error: FileError) -> bool:
    """Whether the fault lies with the disk or the bucket, and not with this one file's name."""
    return getattr(error.__cause__, "errno", None) not in _FAULTS_OF_ONE_NAME
