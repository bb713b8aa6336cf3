"""CUDA graphs on a CPU. A replay repeats the recorded operators and launches, and no Python."""

from contextlib import contextmanager, nullcontext

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from pixserve.handlers.compiler import values
from pixserve.handlers.devices.gpu import Interpreter

_WAITS = {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "equal"}
_recording = []


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps, self.replays = [], 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op.overloadpacket.__name__ not in _WAITS, "a graph cannot wait for the GPU"
        result = op(*args, **(kwargs or {}))

        def again():
            made = op(*args, **(kwargs or {}))
            for old, new in zip(*map(pytree.tree_leaves, (result, made)), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self.steps.append(again)
        return result

    @torch.inference_mode()
    def replay(self):
        self.replays += 1
        for step in self.steps:
            step()


class Stream:
    device = torch.device("cpu")

    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass


class Recorded(Interpreter):
    """A GPU whose launches a graph sees. It counts them, and its timings are given."""

    is_timed = True

    def __init__(self, times=()):
        super().__init__()
        self.launches, self.loaded, self._times = 0, set(), iter(times)

    def load(self, function):
        launch = super().load(function)
        self.loaded.add(function)

        def run(blocks, arguments):
            self.launches += 1
            if _recording:
                _recording[0].steps.append(lambda: launch(blocks, arguments))
            with _disable_current_modes():
                launch(blocks, arguments)

        return run

    def milliseconds(self, launch):
        return float(next(self._times, 1))


def install(monkeypatch):
    """Returns the list of the graphs that get made."""
    graphs = []

    @contextmanager
    def capturing(graph, **_):
        graphs.append(graph)
        _recording.append(graph)
        try:
            with graph:
                yield
        finally:
            _recording.clear()

    fakes = {"CUDAGraph": Graph, "Stream": Stream, "current_stream": Stream, "graph": capturing}
    for name, fake in (fakes | dict.fromkeys(["stream", "device"], nullcontext)).items():
        monkeypatch.setattr(torch.cuda, name, fake)
    # On a GPU, arithmetic on statistics is torch's.
    monkeypatch.setattr(values, "_array", lambda tensor: tensor if _recording else tensor.numpy())
    return graphs
