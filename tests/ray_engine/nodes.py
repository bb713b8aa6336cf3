"""Real Ray nodes on loopback, in an environment with neither pixserve nor TorchServe."""

import os
import secrets
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

import psutil

from pixserve.serving.process import ON_LOOPBACK
from tests.servers import is_alive
from tests.support import eventually
from tests.toolkit import NOT_BORROWED, venv_with

# `ray start`, less the API server, which asks the clouds' metadata addresses where it runs.
NODE = """
import sys
from ray._private.node import Node
from ray._private.parameter import RayParams

Node.start_api_server = lambda *_, **__: None
folder, cores, head = sys.argv[1:]
options = RayParams(
    **({"gcs_address": head} if head else {}), temp_dir=folder, num_cpus=int(cores), num_gpus=0,
    resources={"TPU": 0}, object_store_memory=200 * 2**20, no_monitor=True,
    include_log_monitor=False, dashboard_agent_listen_port=0, min_worker_port=0, max_worker_port=0,
)
print(Node(options, head=not head).gcs_address, flush=True)
sys.stdin.read()
"""


class Nodes:
    def __init__(self, folder, processes):
        pin = f"ray[serve]=={version('ray')}"
        self.python, self.folder = venv_with((pin,), hidden=NOT_BORROWED), Path(folder)
        self.address, self._processes = "", processes
        self.variables = ON_LOOPBACK | {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
        }
        """What a process needs to join."""

    def start(self, *words, **options):
        environment = os.environ | {"PYTHONPATH": ""} | self.variables
        process = subprocess.Popen(
            [self.python, *map(str, words)], cwd=self.folder, env=environment, text=True, **options
        )
        self._processes.enter_context(process)
        self._processes.callback(kill_family, process.pid)
        return process

    def run(self, *words):
        process = self.start(*words, stdout=subprocess.PIPE)
        output = process.stdout.read()
        assert process.wait() == 0
        return output

    def add(self, cores):
        """The first is the head. Returns the process that the node's others descend from."""
        node = self.start("-c", NODE, self.folder, cores, self.address, stdin=-1, stdout=-1)
        self.address = self.variables["RAY_ADDRESS"] = node.stdout.readline().strip()
        assert self.address.startswith("127.0.0.1:")
        return psutil.Process(node.pid)


@contextmanager
def ray_nodes():
    # Not in tmp_path, which is too long for Ray's sockets.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, ExitStack() as processes:
        nodes = Nodes(folder, processes)
        absent = (
            "from importlib.util import find_spec; print(find_spec('pixserve'), find_spec('ts'))"
        )
        assert nodes.run("-c", absent).split() == ["None", "None"]
        yield nodes


def kill_family(pid):
    family = []
    with suppress(psutil.Error):
        if (process := psutil.Process(pid)).ppid() == os.getpid():  # else it has ended already
            family = [process, *process.children(recursive=True)]
    for process in family:
        with suppress(psutil.Error):
            process.kill()
    eventually(lambda: not any(map(is_alive, family)))


def outside_addresses(pid):
    """Each address off loopback that a process or its descendants are bound or connected to."""
    found, root = set(), psutil.Process(pid)
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            ends = [end for link in process.net_connections() for end in (link.laddr, link.raddr)]
            found |= {(end.ip, end.port, process.name()) for end in ends if end}
    assert found
    return {each for each in found if each[0] not in {"127.0.0.1", "::ffff:127.0.0.1", "::1"}}
