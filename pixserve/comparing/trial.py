"""Runs one of the two models in a process of its own, so that its time and memory are its alone."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
from tqdm import tqdm

from ..handlers.core.model import Options
from ..handlers.errors import PixserveError, SettingsError
from ..handlers.host.files import writing
from ..handlers.host.memory import release_freed_memory
from ..serving.child import Parent
from ..serving.process import Child

BAR: dict[str, Any] = {"unit": "picture", "leave": False, "delay": 1}

_ENOUGH_SECONDS, _MOST_RUNS = 0.2, 5
"""A quick picture is run again, and its best time counts."""
_LOOK_SECONDS = 0.01


@dataclass(frozen=True)
class Made:
    """One picture's result."""

    path: Path
    milliseconds: float
    input_width: int
    """0 if the model decoded the file itself."""


@dataclass
class Trial:
    outcomes: list[Made | str] = field(default_factory=list)
    """For each picture, its result or why it has none."""
    facts: dict[str, Any] = field(default_factory=dict)


def run_trial(
    label: str,
    entry: Mapping[str, Any],
    params: Mapping[str, object],
    pictures: Sequence[Path],
    scratch: Path,
    progress: bool,
) -> Trial:
    """`entry` has the keywords of `pixserve.load`. The results stay in `scratch`."""
    trial, peak, has_ended = Trial(), 0, threading.Event()
    bar: tqdm[Any] = tqdm(disable=True)

    def watch_memory() -> None:
        nonlocal peak
        with suppress(psutil.Error):
            process = psutil.Process(child.process.pid)
            while not has_ended.wait(_LOOK_SECONDS):
                peak = max(peak, process.memory_info().rss)

    def take(outcome: Made | str | None) -> None:
        nonlocal bar
        if outcome is None:  # it has loaded; the timing of runtimes took memory that is free again
            threading.Thread(target=watch_memory, daemon=True).start()
            bar = tqdm(desc=label, total=len(pictures), disable=not progress, **BAR)
        else:
            trial.outcomes.append(outcome)
            bar.update()

    child = Child(False, None, take, name=f"model {label}", inside=scratch)
    try:
        child.create(f"{__name__}:Runner", Path.cwd())
        trial.facts = child.call("run", dict(entry), dict(params), pictures, scratch / label)
    except PixserveError as error:
        alone = f" For {label} alone, write `--set-{label.lower()} model_file=FILE.py`."
        error.args = (f"Model {label}: {error}{alone * ('--model-file' in str(error))}",)
        raise
    finally:
        has_ended.set()
        bar.close()
        child.close()
    trial.facts["memory_mb"] = round(max(peak / 2**20, trial.facts["memory_mb"]))
    return trial


class Runner:
    """The child's object. Only it imports torch."""

    def __init__(self, parent: Parent, working_folder: Path) -> None:
        self._parent = parent
        os.chdir(working_folder)  # the user's paths are from there

    def run(
        self, entry: dict[str, Any], params: dict[str, object], pictures: list[Path], out: Path
    ) -> dict[str, Any]:
        import torch

        from ..api import load
        from ..handlers.models.base import read_params

        self._model = model = load(**entry)
        if model.signature.gives_tensors or not model.signature.takes_files:
            raise SettingsError("It makes no picture of a picture, so it has no PSNR or SSIM.")
        self._inputs, self._options = read_params(model, params, Options("png"))
        release_freed_memory()
        if on_gpu := torch.cuda.is_initialized():
            torch.cuda.reset_peak_memory_stats()
        self._parent.event(None)
        with writing(out):
            out.mkdir()
        for index, picture in enumerate(pictures):
            self._parent.event(self._outcome(picture, out / f"{index}.png"))
        return {
            "runtime": model.describe().get("runtime"),
            "precision": model.describe().get("precision"),
            "memory_mb": psutil.Process().memory_info().rss / 2**20,
            "gpu_memory_mb": round(torch.cuda.max_memory_allocated() / 2**20) if on_gpu else None,
        }

    def leave(self) -> None:
        pass

    def _outcome(self, picture: Path, target: Path) -> Made | str:
        from ..handlers.core.failures import as_our_error
        from ..handlers.images.picture import Picture
        from ..handlers.images.reading import check_one_frame
        from ..handlers.models.files import call_for, result_of
        from ..handlers.wire.messages import file_content

        model, options, seconds = self._model, self._options, list[float]()
        try:
            while sum(seconds) < _ENOUGH_SECONDS and len(seconds) < _MOST_RUNS:
                # It is read again, because a hook may have drawn on it.
                call = call_for(model, picture, self._inputs, options)
                check_one_frame(photo := next(iter(call.inputs.values())), options.frames)
                started = time.perf_counter()
                outputs = model.complete(call)
                seconds.append(time.perf_counter() - started)
            content = file_content(result_of(model, outputs, options), options)
        except (Exception, SystemExit) as error:
            return str(as_our_error(error))
        with writing(target):
            target.write_bytes(content)
        return Made(target, 1000 * min(seconds), photo.width if isinstance(photo, Picture) else 0)
