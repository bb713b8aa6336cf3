"""The rewrites that suit every device, in the order in which they run."""

from __future__ import annotations

from collections.abc import Callable

from ..graph import Graph
from ..weights import WeightCache
from . import arithmetic, convolutions, shuffles

PASSES: list[Callable[[Graph, WeightCache], Graph]] = [
    arithmetic.recognise_silu,
    arithmetic.recognise_gelu,
    arithmetic.recognise_channel_norms,
    arithmetic.fold_affines,
    arithmetic.assign_in_place,
    convolutions.untranspose,
    shuffles.reorder_weights,
    convolutions.split_by_taps,
    shuffles.add_before_shuffling,
    shuffles.shuffle_while_writing,
    shuffles.shuffle_while_reading,
    convolutions.ungroup,
]


def optimise(graph: Graph, weights: WeightCache) -> Graph:
    for each in PASSES:
        graph = each(graph, weights)
    return graph
