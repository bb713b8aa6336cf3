"""Starts a handler, and tells its server and this model's later workers how loading went.

TorchServe counts a worker as loaded once `initialize` returns, and one that raises is restarted
for minutes while requests hang. So a worker that cannot load stays up to refuse requests, and
leaves the cause in a file that /ping reads. This file imports nothing heavy, so that even a missing
torch can be reported.
"""

from __future__ import annotations

import faulthandler
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..core.failures import explain
from ..core.settings import Settings
from ..errors import ModelError, ModelUnavailable, PixserveError
from ..host.machine import server_pid
from ..host.memory import seldom_collecting
from ..loading.source import SECTION, Code

_SILENT_DEATHS_FORGIVEN = 1


def start_handler(
    context: Any,
    import_class: Callable[[], Any],
    report: Callable[[ModelUnavailable], None] = lambda _: None,
) -> Any:
    """Returns an archive's handler, loaded and warmed up, or else a `ModelUnavailable`.

    `import_class` imports the handler class to use if the archive has none of the user's.
    `report` hears of a failure that comes before there is a handler to report it.
    """
    try:
        config, folder = context.model_yaml_config, Path(context.system_properties["model_dir"])
        settings, record = Settings.for_worker(config), LoadRecord(context)
        # Importing torch from a cold disk is slow, and is no stall of the user's code.
        with record.loading(settings.load_seconds, last_step=False), seldom_collecting():
            default = import_class()
        with record.loading(settings.stall_seconds, last_step=False):
            own = config.get(SECTION, {}).get("handler")
            handler = default.create(Code.parse(folder / own) if own else None)
    except (Exception, SystemExit) as error:
        report(failure := record_failure(context, error))
        return failure
    handler.initialize(context)
    return handler.failure or handler


class LoadRecord:
    """Files named `.pixserve-<server pid>-<worker pid>.<state>`, in the model's folder or $TEMP."""

    def __init__(self, context: Any) -> None:
        folder = Path(context.system_properties["model_dir"])
        writable = os.access(folder, os.W_OK)
        self._folder = folder if writable else Path(os.environ.get("TEMP") or "/tmp")
        self._model = context.model_name
        self._server = f".pixserve-{server_pid()}"

    @contextmanager
    def loading(self, timeout: float, last_step: bool = True) -> Iterator[None]:
        """Leaves a file behind, with a traceback if Python can write one, if the process dies."""
        self._remove("failed")
        if cause := explain_deaths([trace for _, trace in self._deaths()]):
            raise ModelError(cause)
        self._remove("loading")
        try:
            self._path("loading").write_text(f"{self._model}\n")
            trace = self._path("loading").open("a")
        except OSError:  # a full or read-only disk must not keep a model from loading
            self._remove("loading")
            yield
            return
        with trace:
            faulthandler.enable(trace, all_threads=False)
            faulthandler.dump_traceback_later(timeout, file=trace, exit=True)
            try:
                yield
            finally:
                faulthandler.cancel_dump_traceback_later()
                faulthandler.enable(2)
                self._remove("loading")
        for earlier, _ in self._deaths() if last_step else ():
            earlier.unlink(missing_ok=True)

    def fail(self, cause: str) -> None:
        with suppress(OSError), self._path("failed").open("x", encoding="utf-8") as file:
            file.write(cause)

    def _deaths(self) -> Iterator[tuple[Path, str]]:
        for path in self._folder.glob(f"{self._server}-*.loading"):
            with suppress(OSError, ValueError):
                model, _, trace = path.read_text(errors="replace").partition("\n")
                if model == self._model and not _is_running(int(path.stem.rpartition("-")[2])):
                    yield path, trace

    def _path(self, state: str) -> Path:
        return self._folder / f"{self._server}-{os.getpid()}.{state}"

    def _remove(self, state: str) -> None:
        with suppress(OSError):
            self._path(state).unlink()


def explain_deaths(traces: list[str]) -> str | None:
    """Why earlier workers died while loading, if another try would be pointless."""
    if trace := next(filter(None, map(str.strip, traces)), None):
        places = re.findall(r'File "([^"]*)", line (\d+)', trace.rpartition("Thread 0x")[2])
        place = min(places, key=lambda found: "user-files" not in found[0], default=None)
        where = f" in {Path(place[0]).name} line {place[1]}" if place else ""
        if trace.startswith("Timeout"):
            return f"Loading hung{where}. Correct that, or raise `stall_seconds`."
        return (
            f"It crashed while loading{where} ({trace.splitlines()[0]}). "
            "Check the native libraries that this line uses."
        )
    if len(traces) > _SILENT_DEATHS_FORGIVEN:
        return (
            f"Its worker died {len(traces)} times while loading, without an error. Usually "
            "memory ran out: use fewer workers, or a machine with more."
        )
    return None


def record_failure(context: Any, error: BaseException) -> ModelUnavailable:
    cause = str(error) if isinstance(error, PixserveError) else f"{explain(error)}."
    if isinstance(error, ModuleNotFoundError):
        cause += " Install it into the Python environment that the server runs in."
    failure = ModelUnavailable(f"The model {context.model_name} cannot serve. {cause}")
    logging.getLogger("pixserve").debug("The traceback of the failed load:", exc_info=error)
    LoadRecord(context).fail(str(failure))
    return failure


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True
