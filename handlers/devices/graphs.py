"""Replays work on a CUDA GPU from a graph, once it has recurred."""

from __future__ import annotations

import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ..core.failures import is_out_of_memory
from ..errors import summarise
from .dispatch import LightDispatchMode

logger = logging.getLogger("pixserve")

Work = Callable[[Tensor], tuple[Tensor, ...]]

_MOST_GRAPHS, _MOST_KEYS_SEEN = 32, 64
_IDLE_CALLS = 100
_STREAMS = 4


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    given: Tensor
    outputs: tuple[Tensor, ...]
    read: list[Tensor]
    share: float


class _Reading(LightDispatchMode):
    """Collects the tensors that a run reads but did not make.

    A graph knows only their addresses, and a network may drop one, such as a mask for this size.
    """

    def __init__(self) -> None:
        super().__init__()
        self.tensors, self._known = list[Tensor](), set[int]()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.tensors += self._new_among((args, kwargs))
        result = op(*args, **(kwargs or {}))
        self._new_among(result)
        return result

    def _new_among(self, values: Any) -> list[Tensor]:
        tensors = (leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, Tensor))
        found = {tensor.untyped_storage().data_ptr(): tensor for tensor in tensors}
        new = [tensor for address, tensor in found.items() if address not in self._known]
        self._known.update(found)
        return new


class Recordings:
    """Call it in inference mode, with the work's device as the current one."""

    def __init__(self) -> None:
        self._calls, self._kept = 0, dict[Hashable, _Recording]()
        self._seen = OrderedDict[Hashable, int]()
        """The number of the latest call with each key."""
        self.has_recorded = self._has_given_up = False

    def __call__(
        self, key: Hashable, work: Work, given: Tensor, share: float
    ) -> tuple[Tensor, ...]:
        """`key` must say all that the work depends on, apart from the values in `given`.

        A graph keeps its memory, and `share` is its part of what all of them may keep.
        """
        self._calls += 1
        recurs = self._seen.pop(key, None) is not None
        self._seen[key] = self._calls
        if len(self._seen) > _MOST_KEYS_SEEN:
            self._seen.popitem(last=False)
        if key not in self._kept:
            if not (recurs and self._make_room(share := max(share, 1 / _MOST_GRAPHS))):
                return work(given)
            self._kept[key], self.has_recorded = _recorded(work, given, share), True
        recording = self._kept[key]
        recording.given.copy_(given)
        recording.graph.replay()
        return tuple(each.clone() for each in recording.outputs)

    def leniently(
        self, key: Hashable, work: Work, given: Tensor, share: float
    ) -> tuple[Tensor, ...]:
        """If the work runs but cannot be recorded, it makes no more graphs."""
        if self._has_given_up:
            return work(given)
        try:
            return self(key, work, given, share)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            outputs, self._has_given_up = work(given), True
            logger.warning("This is slower without CUDA graphs, which fail: %s", summarise(error))
            return outputs

    def clear(self) -> None:
        self._kept.clear()

    def _make_room(self, share: float) -> bool:
        """Only an idle graph gives way, or sizes that take turns would always be recording."""

        def fits() -> bool:
            return share + sum(each.share for each in self._kept.values()) <= 1

        for key in [] if fits() else list(self._kept):
            if self._calls - self._seen.get(key, 0) > _IDLE_CALLS:
                del self._kept[key]
        return fits()


def side_by_side(count: int) -> Iterator[int]:
    """Each turn of the loop runs on one of a few streams, which join again at its end."""
    if count == 1:
        yield 0
        return
    own = torch.cuda.current_stream()
    for stream in (streams := _streams(own.device)[:count]):
        stream.wait_stream(own)
    try:
        for index in range(count):
            with torch.cuda.stream(streams[index % len(streams)]):
                yield index
    finally:
        for stream in streams:
            own.wait_stream(stream)


@cache
def _streams(device: torch.device) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(device) for _ in range(_STREAMS)]


def _recorded(work: Work, given: Tensor, share: float) -> _Recording:
    graph, fixed, stream = torch.cuda.CUDAGraph(), given.clone(), torch.cuda.Stream()
    # Libraries set up their workspaces on a stream's first run, which cannot be recorded.
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work(fixed)
    recording = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
    with recording, _Reading() as reading:
        outputs = work(fixed)
    return _Recording(graph, fixed, outputs, reading.tensors, share)
