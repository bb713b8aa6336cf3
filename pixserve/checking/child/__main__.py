"""Loads the model and sends it the plan's requests, carrying on past each fault that it can."""

from __future__ import annotations

import faulthandler
import os
import pickle
import re
import resource
import signal
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from . import faults, stand_ins
from .guard import Guard
from .journal import Journal
from .repairs import Repairs
from .servers import HookServer, ManifestServer


class Worker:
    def __init__(self, plan: dict[str, Any]) -> None:
        self._plan = plan
        self._journal = Journal(plan["journal"], plan["root"], plan["files"])
        self._guard = Guard(self._journal, plan["scratch"])
        self._guard.install()
        self._repairs = Repairs(plan["root"], plan["files"])
        self._server = (ManifestServer if plan["handler"] else HookServer)(plan)
        self._refused = self._has_batched = False
        if plan["on_sagemaker"]:
            stand_ins.offer_helpers()
            stand_ins.offer_torchscript()

    def run(self) -> None:
        if loaded := self._attempt(self._server.load, "load"):
            place = self._journal.place_of(self._server.loader)
            self._journal.write("loaded", seconds=loaded[1], place=place)
            answered = False
            for probe in self._plan["probes"]:
                deliverable = probe["field"] == "body" or not self._plan["on_sagemaker"]
                if deliverable and not (answered and probe["guess"]):
                    answered |= self._send(probe)
        self._journal.write("done", peak_mb=_peak_mb())

    def _send(self, probe: dict[str, Any]) -> bool:
        for accept in probe["accepts"]:
            if self._request(probe, accept, other_size=False):
                takes_both = probe["other_size"] and self._request(probe, accept, other_size=True)
                self._send_batches(probe, accept, bool(takes_both))
                return True
            if not self._refused:
                break
        return False

    def _send_batches(self, probe: dict[str, Any], accept: str, takes_both: bool) -> None:
        """Sends a full batch of one photo, and then one of two. The toolkit batches by itself."""
        size, server = self._plan["batch_size"], self._server
        if size < 2 or self._has_batched or not isinstance(server, ManifestServer):
            return
        self._has_batched = True
        for is_mixed in (False, True)[: 1 + takes_both]:
            bodies = [probe["other_size" if is_mixed and n % 2 else "body"] for n in range(size)]
            send = partial(server.answer_all, probe["field"], bodies, probe["content_type"], accept)
            if not self._attempt(send, "request", probe["name"], probe["guess"], is_mixed, size):
                return

    def _request(self, probe: dict[str, Any], accept: str, other_size: bool) -> bool:
        body = probe["other_size" if other_size else "body"]
        send = partial(self._server.answer, probe["field"], body, probe["content_type"], accept)
        if answer := self._attempt(send, "request", probe["name"], probe["guess"], other_size):
            place = self._journal.place_of(self._server.replier)
            self._journal.write("answer", bytes=answer[0], seconds=answer[1], place=place)
        return answer is not None

    def _attempt(self, action: Callable[[], Any], *step: Any) -> tuple[Any, float] | None:
        """The action's result and the seconds that it took, or None if it fails for good."""
        while True:
            self._journal.begin(*step)
            started, refusals = time.monotonic(), self._guard.refusals
            try:
                return action(), time.monotonic() - started
            except (Exception, SystemExit) as raised:
                error = faults.original(raised)
            fault = faults.describe(error, self._journal)
            self._journal.write("fault", **fault, blocked=self._guard.refusals > refusals)
            self._refused = fault["refused"] and not fault["reading"]
            if not self._repairs.attempt(error):
                return None


def _peak_mb() -> int:
    if sys.platform == "linux":  # where getrusage would include the parent's peak
        if peak := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()):
            return int(peak[1]) // 2**10
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 2**20


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1, all_threads=False, chain=True)
    plan = pickle.loads(Path(sys.argv[1]).read_bytes())
    # What code that parses the command line finds in a real worker.
    sys.argv = ["model_service_worker.py", "--sock-type", "unix", "--sock-name", ".ts.sock.9000"]
    Worker(plan).run()
    os._exit(0)  # the archive's threads must not keep the process alive
