"""Reads the server's output: our own lines are passed on, and the rest is kept for a failure."""

from __future__ import annotations

import logging
import re
import threading
from collections import deque
from typing import IO

from ...archiver.stock_handlers import SEARCH_FAILED
from ...handlers.worker.log import PREFIX

logger = logging.getLogger("pixserve")

_ERROR = re.compile(r"^ERROR |\w(Error|Exception)\b|Fatal Python error|\.py: error: | Error: ")
_DEATH = re.compile(r"INFO WorkerThread \d+ Worker disconnected. WORKER_MODEL_LOADED")


class ServerOutput:
    def __init__(self, stream: IO[bytes]) -> None:
        self.lines: deque[str] = deque(maxlen=1000)
        self.listening = False
        self._stream = stream
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def last_error(self) -> str:
        """The model's own last error if it had one, since the frontend's only follow from it."""
        errors = [x for x in list(self.lines) if _ERROR.search(x) and not SEARCH_FAILED.search(x)]
        from_worker = [line.split(" ", 2)[2] for line in errors if " MODEL_LOG " in line[:16]]
        return (from_worker or errors or ["it logged no error"])[-1].strip()[:500]

    def advice(self) -> str:
        """The fix for the last error, if it is a usual one, with a space after it."""
        error = self.last_error()
        if "No module named" in error:
            return "Name its package in a file, and give that with `--requirements`. "
        if "operator torchvision::" in error:
            return "This torchvision was built for another torch: install both from one index. "
        if re.search(r"\.py: error: |No such option", error):
            return 'It parses the command line: move that under `if __name__ == "__main__":`. '
        return ""

    def finish(self) -> None:
        self._reader.join(5)

    def take(self, raw: bytes) -> None:
        line = raw.decode("utf-8", "replace").rstrip()
        self.lines.append(line)
        self.listening |= line == "Model server started."
        ours = re.fullmatch(rf"\w+ (?:MODEL_LOG|MetricCollector) {PREFIX}(.*)", line)
        if ours:
            logger.info("%s", ours[1])
        elif _DEATH.fullmatch(line):
            logger.warning("A worker died and is being restarted.")
        else:
            logger.debug("%s", line)

    def _read(self) -> None:
        with self._stream:
            for raw in self._stream:
                self.take(raw)
