"""Makes a pass of a rule that looks at one node."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps

from ..graph import Graph, Node, Op, Readers
from ..weights import WeightCache

_Rule = Callable[[Node, Readers, WeightCache], Node | None]


def on_each(op: Op) -> Callable[[_Rule], Callable[[Graph, WeightCache], Graph]]:
    """The rule gets each node of `op`, and returns a better one or None."""

    def as_pass(rule: _Rule) -> Callable[[Graph, WeightCache], Graph]:
        @wraps(rule)
        def run(graph: Graph, weights: WeightCache) -> Graph:
            return graph.rewritten(op, lambda node, readers: rule(node, readers, weights))

        return run

    return as_pass
