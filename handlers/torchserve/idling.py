"""Has the thread that waits for TorchServe's next command compute meanwhile.

That thread loaded the model, and the user's code stays on it. This applies only under our launcher,
whose TorchServe is always 0.12.0.
"""

from __future__ import annotations

import select
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ts.protocol.otf_message_handler import retrieve_msg

from ..scheduling.scheduler import Scheduler


def compute_between_commands(scheduler: Scheduler) -> None:
    watcher = ThreadPoolExecutor(1)

    def next_command(connection: socket.socket) -> Any:
        poll = select.poll()
        poll.register(connection, select.POLLIN)
        scheduler.run_until(watcher.submit(poll.poll))
        return retrieve_msg(connection)

    vars(sys.modules["__main__"])["retrieve_msg"] = next_command
