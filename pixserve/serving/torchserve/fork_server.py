"""Imports torch once and forks each worker, so that workers share its memory and start at once.

It runs as a script, beside Java. It never loads a model, sees a request or computes, so it has
nothing of one model's to pass to another, and neither OpenMP nor CUDA has started when it forks.
worker_stub.py asks it for each worker.
"""

from __future__ import annotations

import fcntl
import gc
import json
import marshal
import os
import runpy
import signal
import socket
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

JAVA = "PIXSERVE_JAVA_COMMAND"
_LOOK_SECONDS = 0.25
_UNSAFE = (  # in the form of a worker's line, so that it is passed on
    "WARN MODEL_LOG pixserve: A library starts a thread when it is imported, so forking is unsafe. "
    "Each worker will import torch for itself, which takes more time and memory."
)


def main(home: Path, bundle: str) -> None:
    server, command = os.getpid(), json.loads(os.environ.pop(JAVA))
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(home / "forks"))
    listener.listen(socket.SOMAXCONN)
    if os.fork():  # the parent becomes Java, so that the workers still descend from it
        os.execv(command[0], command)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # which was Java's link to the gateway
    sys.path.insert(0, str(home / "shared"))
    preload(bundle)
    if not is_safe_to_fork():
        sys.exit(_UNSAFE)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # which reaps the workers
    listener.settimeout(_LOOK_SECONDS)
    while os.getppid() == server:
        with suppress(OSError), listener.accept()[0] as stub:
            if os.fork():
                continue
            listener.close()
            _become_worker(socket.socket(fileno=stub.detach()), bundle, server)
            break
    else:
        return
    runpy.run_path(str((home / "ts/stock_worker.py").resolve()), run_name="__main__")


def preload(bundle: str) -> None:
    """TorchServe's BaseHandler is left out, because its import starts CUDA."""
    gc.disable()
    import_module(f"{bundle}.host.telemetry").switch_off()
    for name in "ts.model_loader", f"{bundle}.torchserve.entry", f"{bundle}.worker.handler":
        import_module(name)
    with suppress(ImportError):
        import_module("onnxruntime")  # BaseHandler imports it too
    import_module("PIL.Image").init()
    gc.freeze()  # or a worker's collector would write to every object, and so copy its page
    gc.enable()


def is_safe_to_fork() -> bool:
    """A child would lack other threads, such as OpenMP's or CUDA's, and keep the locks they held.

    OpenBLAS ends its own at a fork, so they are counted after one.
    """
    sys.stdout.flush()
    os.waitpid(os.fork() or os._exit(0), 0)
    return len(os.listdir("/proc/self/task")) == 1  # noqa: PTH208


def _become_worker(stub: socket.socket, bundle: str, server: int) -> None:
    """Takes over all that Java gave the stub. If it exits instead, the stub does the work."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, streams, _, _ = socket.recv_fds(stub, 1, 3)
    with stub.makefile("rb") as order:
        sys.argv, folder, environment = marshal.load(order)
    own = {path.name.partition(".")[0] for path in Path(folder).iterdir()} - {bundle}
    if own & sys.modules.keys():  # its requirements name another release of something here
        os._exit(0)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    os.environ[import_module(f"{bundle}.host.machine").SERVER_PID] = str(server)
    os.environ[import_module(f"{bundle}.loading.source").OWN_ARCHIVE] = folder
    sys.path[1:1] = environment["PYTHONPATH"].split(os.pathsep)
    import_module("numpy.random").seed()
    import_module("torch").default_generator.seed()
    # Java ends a worker by killing its stub. The kernel then kills this group, even if it hangs.
    os.setpgid(0, 0)
    fcntl.fcntl(stub, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(stub, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(stub, fcntl.F_SETFL, os.O_ASYNC)
    stub.sendall(b"!")
    stub.detach()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
