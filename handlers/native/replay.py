"""A tiny picture's kernel calls, prepared once and then repeated, as a CUDA graph is.

At that size, finding memory and filling in a job take as long as the kernels do. They run on the
calling thread: others would save little, and would then spin on the cores that the reply needs.
"""

from __future__ import annotations

import threading
from typing import Any

from torch import Tensor

from ..graph.nodes import Constant, FeatureMap, Graph, Input, Window
from ..images.picture import Pixels
from .engine import Engine
from .fused import Fused, Launch

_MOST_PRODUCTS, _MOST_BYTES = 2**27, 2**23


def can_replay(graph: Graph) -> bool:
    """It must be small, and kernels alone, since Python does not run between them."""
    if not all(isinstance(node, Input | Fused | Constant) for node in graph.nodes):
        return False
    fused = [node for node in graph.nodes if isinstance(node, Fused)]
    convolutions = [conv for node in fused for conv in node.convolutions]
    products = sum(conv.weight.numel() * conv.height * conv.shape[2] for conv in convolutions)
    held_bytes = sum(node.row_bytes * node.height for node in fused)
    return 0 < products <= _MOST_PRODUCTS and held_bytes <= _MOST_BYTES


class Replay:
    def __init__(self, graph: Graph, one_thread: Engine) -> None:
        self._engine, self._lock = one_thread, threading.Lock()
        self._launches: list[Launch] = []
        bands: dict[FeatureMap, Tensor] = {}
        for node in graph.feature_maps:
            if isinstance(node, Fused):
                windows = [Window(0, [bands[source]]) for source in node.inputs]
                self._launches.append(node.launch(windows, 0, node.height, _constant))
                bands[node] = self._launches[-1].band
            else:
                bands[node] = self._input = one_thread.empty_band(*node.shape)

    def __call__(self, image: Tensor, shuffle: int, value_range: str, target: Pixels) -> None:
        """Writes the result as `Packer.write_pixels` does."""
        with self._lock:
            self._input.copy_(image)
            for launch in self._launches:
                launch.run(self._engine)
            self._engine.write_pixels(self._launches[-1].band, shuffle, value_range, target)


def _constant(summary: Any) -> Any:
    return summary.value
