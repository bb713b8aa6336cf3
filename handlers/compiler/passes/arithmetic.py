"""Finds the layers that exports and older code spell out by hand."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ..graph import Node, Op, Readers
from ..tracer.assignments import assigned, assigned_in_place
from ..values import TorchCall, affine, by_channel, constant, uniform
from ..weights import WeightCache
from .rewriting import on_each


@on_each(Op.MUL)
def recognise_silu(node: Node, readers: Readers, weights: WeightCache) -> Node | None:
    """x × sigmoid(x)"""
    found = (x for x, factor in _both_ways(node) if _operands(factor, Op.SIGMOID) == (x,))
    return next((x.then(Op.SILU) for x in found), None)


@on_each(Op.MUL)
def recognise_gelu(node: Node, readers: Readers, weights: WeightCache) -> Node | None:
    """x × (1 + erf(x / √2)), with the half on either side or on neither"""
    for one, factor in _both_ways(node):
        inner, scale, shift = uniform(factor)
        if scale == shift and inner.op is Op.ERF:
            (x, gain, offset), (own, own_gain, own_offset) = uniform(inner.inputs[0]), uniform(one)
            if (
                x is own
                and offset == own_offset == 0
                and math.isclose(gain, 0.5**0.5, rel_tol=1e-6)
            ):
                return _times(x.then(Op.GELU), 2 * scale * own_gain)
    return None


@on_each(Op.MUL)
def recognise_channel_norms(node: Node, readers: Readers, weights: WeightCache) -> Node | None:
    """(x − mean) / √(variance + ε)"""
    for centred, factor in _both_ways(node):
        root = _operands(factor, Op.RECIPROCAL)
        if root and (variance := _operands(root[0], Op.SQRT)) and (x := _before_centring(centred)):
            inner, scale, epsilon = uniform(variance[0])
            if scale > 0 and x in map(_before_centring, _operands(inner, Op.MEAN_SQUARE)):
                return _times(x.then(Op.CHANNEL_NORM, epsilon=epsilon / scale), scale**-0.5)
    return None


@on_each(Op.AFFINE)
def fold_affines(node: Node, readers: Readers, weights: WeightCache) -> Node | None:
    return affine(*node.inputs) if node.inputs[0].op is Op.AFFINE else None


@on_each(Op.BREAK)
def assign_in_place(node: Node, readers: Readers, weights: WeightCache) -> Node | None:
    """Or a network that fills a picture patch by patch would copy all of it for each patch."""
    call, earlier = node["call"], node.inputs[0] if node.inputs else node
    if call.function is not assigned or earlier.op is not Op.BREAK or len(readers[earlier]) > 1:
        return None
    if earlier["call"].function not in (assigned, assigned_in_place):
        return None
    return node.having(call=TorchCall(assigned_in_place, call.leaves, call.places, call.structure))


def _both_ways(product: Node) -> Iterator[tuple[Node, ...]]:
    yield product.inputs
    yield product.inputs[::-1]


def _operands(node: Node, op: Op) -> tuple[Node, ...]:
    return node.inputs if node.op is op else ()


def _before_centring(node: Node) -> Node | None:
    terms = _operands(node, Op.SUB)
    return terms[0] if terms and _operands(terms[1], Op.MEAN) == terms[:1] else None


def _times(node: Node, factor: float) -> Node:
    return by_channel("mul", node, constant(factor))
