"""What the tests know of the server in conftest.py."""

from tests.support import eventually

TOKEN = "a-token-for-the-web"
LABELS = ["red", "<b>green</b>", "blue"]
WAIT_WHILE_HELD = """
    import os, pathlib, time

    def wait():
        while os.path.exists({hold!r}):
            pathlib.Path({hold!r} + f"-{{os.getpid()}}").touch()
            time.sleep(0.02)

    wait()
"""


def twice(pixels):
    return pixels.repeat(2, 0).repeat(2, 1)


def held_worker(server):
    """Waits until a request is held inside the worker of `twice`, and gives its process id."""
    (pid,) = eventually(lambda: server.worker_pids("twice"), 300)
    mark = server.hold.with_name(f"hold-{pid}")
    mark.unlink(missing_ok=True)
    eventually(mark.exists, 300)
    return pid
