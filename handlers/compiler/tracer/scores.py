"""Rules that follow attention from queries times keys, through the softmax, to the values.

The scores in between are never a feature map. They are a note of what has been asked for so far,
and the product with the values turns that into one ATTENTION node.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..attention import Groups, Positions
from ..graph import Node, Op, Unsupported
from ..layout import CHANNELS, COLUMNS, ROWS, Factors, Layout, merged, offsets, on_axis, size_of
from ..symbols import pinned
from ..values import constant, derived, moments_of, uniform
from .masks import Repeated, distinct
from .traced import Arguments, Traced, is_feature_map

_MASKED_OUT = -60.0
"""A bias below this leaves a key no weight that fp32 could show."""
UNKNOWN = "its attention has a form that cannot be followed by rows"


@dataclass(frozen=True)
class Norms:
    """The Euclidean norms of a feature map's tokens, or with `divides` the tokens over them."""

    of: Node
    along: Factors
    least: float = 0.0
    divides: bool = False


@dataclass(frozen=True)
class Softmaxed:
    """A feature map after a softmax over some of its pixels: the keys of linear attention."""

    of: Node
    along: Factors


@dataclass(frozen=True)
class _Term:
    """A few distinct tables, and for each group in turn which of them it takes."""

    tables: Tensor
    choice: Tensor


@dataclass(frozen=True)
class Scores:
    """Its three axes are the groups, the queries and the keys."""

    queries: Node
    keys: Node
    parts: tuple[Factors, Factors, Factors]
    """The factors that count the groups, the tokens and a token's values."""
    shift: tuple[int, int, int]
    least_norm: float | None
    is_linear: bool
    scales: tuple[_Term, ...] = ()
    biases: tuple[_Term, ...] = ()
    is_softmaxed: bool = False


def norms_of(tokens: Traced, dims: list[int]) -> Traced:
    layout = tokens.placing
    kept = tuple(() if dim in dims else factors for dim, factors in enumerate(layout.dims))
    norms = Norms(tokens.feature_map, layout.factors(dims))
    return Traced(norms, tokens.example, replace(layout, dims=kept))


def softmax_over_pixels(op: Any, a: Arguments) -> Traced | None:
    tensor = a["self"]
    along = tensor.placing.dims[a["dim"]]
    if not along or on_axis(along, CHANNELS) or a.get("dtype") or a.get("half_to_float"):
        return None
    return Traced(Softmaxed(tensor.feature_map, along), tensor.example, tensor.placing)


def product(first: Traced, second: Traced) -> Traced:
    """Queries times keys, or weights times values."""
    if min(first.ndim, second.ndim) < 2 or first.shape[:-2] != second.shape[:-2]:
        raise Unsupported(UNKNOWN)
    if isinstance(first.node, Scores):
        return _attend(first, second)
    if isinstance(second.node, Scores) or isinstance(first.node, Softmaxed):
        if isinstance(second.node, Softmaxed):
            raise Unsupported(UNKNOWN)
        return _transposed(product(_transposed(second), _transposed(first)))
    if is_linear := isinstance(softmaxed := second.node, Softmaxed):
        if softmaxed.along != second.placing.dims[-2]:
            raise Unsupported(UNKNOWN)
        second = Traced(softmaxed.of, second.example, second.placing)
    queries, keys = _tokens(first, -2, -1), _tokens(second, -1, -2)
    if queries[1:] != keys[1:] or queries[0].shape != keys[0].shape:
        raise Unsupported(UNKNOWN)
    parts, shift, least = queries[1:]
    sources, scale = [], 1.0
    for node in queries[0], keys[0]:
        inner, gain, offset = uniform(node)
        is_a_scale = not offset and least is None and not is_linear
        sources.append(inner if is_a_scale else node)
        scale *= gain if is_a_scale else 1
    count, tokens = pinned(size_of(parts[0])), pinned(size_of(parts[1]))
    layout = Layout.plain((count, tokens, tokens)).reshaped((*first.shape[:-1], tokens))
    scores = Scores(sources[0], sources[1], parts, shift, least, is_linear)
    return _with_constant("mul", Traced(scores, first.example, layout), scale)


def _transposed(tensor: Traced) -> Traced:
    return tensor.arranged(tensor.placing.permuted([*range(tensor.ndim - 2), -1, -2]))


def fused(op: Any, a: Arguments) -> Tensor:
    """torch's own scaled_dot_product_attention."""
    mask, scale = a["attn_mask"], a["scale"] or a["query"].shape[-1] ** -0.5
    if a["is_causal"] or a["dropout_p"]:
        raise Unsupported(UNKNOWN)
    scores = a["query"] @ a["key"].transpose(-2, -1) * scale
    if mask is not None:
        scores = scores + (torch.where(mask, 0, -math.inf) if mask.dtype == torch.bool else mask)
    return scores.softmax(-1) @ a["value"]


def record(name: str, a: Arguments) -> Traced | None:
    """An operator on scores or norms, other than a product or a change of shape."""
    tensor, other = a.get("self"), a.get("other")
    if name in {"add", "mul"} and not isinstance(tensor, Traced):
        tensor, other = other, tensor
    if not isinstance(tensor, Traced):
        return None
    node, layout = tensor.node, tensor.arrangement
    if isinstance(node, Scores) and not (node.is_softmaxed or node.is_linear):
        if name in {"softmax", "_softmax"} and a["dim"] % tensor.ndim == tensor.ndim - 1:
            _require_groups_first(tensor)
            return Traced(replace(node, is_softmaxed=True), tensor.example, layout)
        is_plain = a.get("alpha", 1) == 1 and not a.get("rounding_mode")
        if name in {"add", "mul", "div"} and is_plain and not isinstance(other, Traced):
            return _with_constant(name, tensor, other)
    if isinstance(node, Norms) and not node.divides:
        least = a.get("min")
        if name in {"clamp_min", "clamp"} and isinstance(least, float) and a.get("max") is None:
            return Traced(replace(node, least=max(node.least, least)), tensor.example, layout)
        if name in {"expand", "expand_as"}:
            return tensor.arranged(tensor.placing)
    return _normalised(tensor, other) if name == "div" and isinstance(other, Traced) else None


def _normalised(tokens: Traced, divisor: Traced) -> Traced | None:
    norms = divisor.node
    if not isinstance(norms, Norms) or norms.of is not tokens.node or norms.divides:
        return None
    pairs = zip(tokens.placing.dims, divisor.placing.dims, strict=True)
    if tokens.placing.factors(i for i, (x, y) in enumerate(pairs) if x != y) != norms.along:
        return None
    return Traced(replace(norms, divides=True), tokens.example, tokens.placing)


def _tokens(tensor: Traced, token_dim: int, depth_dim: int) -> tuple[Node, Any, Any, Any]:
    """The feature map, its parts, its shift and its least norm."""
    layout, node, least = tensor.placing, tensor.node, None
    parts = layout.factors(range(tensor.ndim - 2)), layout.dims[token_dim], layout.dims[depth_dim]
    if isinstance(node, Norms) and node.divides and node.along == parts[2]:
        least, node = node.least, node.of
    if not (isinstance(node, Node) and node.is_map and node.fp32):
        raise Unsupported(UNKNOWN)
    return node, parts, layout.shift, least


def _require_groups_first(scores: Traced) -> None:
    tokens = size_of(scores.node.parts[1])
    if scores.placing.dims[-2:] != Layout.plain((1, tokens, tokens)).dims[2:]:
        raise Unsupported(UNKNOWN)


def _with_constant(name: str, tensor: Traced, value: Any) -> Traced:
    _require_groups_first(tensor)
    scores, given = tensor.node, value
    if isinstance(value, Repeated) and math.prod(value.shape[:-2]) == len(value.choice):
        given, choice = value, value.choice
        tables = value.tables.flatten(0, -3).to("cpu", torch.float32)
    else:
        given = torch.atleast_2d(torch.as_tensor(pinned(value), dtype=torch.float32, device="cpu"))
        tables, choice = distinct(given.reshape(-1, *given.shape[-2:]))
    if name != "add" and (scores.biases or given.shape[-2:] != (1, 1)):
        raise Unsupported(UNKNOWN)
    choice = tensor.placing.to_plain(choice.view(*given.shape[:-2], 1, 1)).flatten()
    term = _Term(1 / tables if name == "div" else tables, choice)
    field = "biases" if name == "add" else "scales"
    scores = replace(scores, **{field: (*getattr(scores, field), term)})
    return Traced(scores, tensor.example, tensor.arrangement)


def _attend(weights: Traced, values: Traced) -> Traced:
    scores, shape = weights.node, weights.node.queries.shape
    count, tokens = map(size_of, scores.parts[:2])
    _require_groups_first(weights)
    if not (
        (scores.is_softmaxed or scores.is_linear)
        and is_feature_map(values)
        and weights.placing.factors() == Layout.plain((count, tokens, tokens)).factors()
        and _tokens(values, -2, -1)[1:3] == (scores.parts, scores.shift)
    ):
        raise Unsupported(UNKNOWN)
    mixed, gain, offset = uniform(values.feature_map)
    if scores.is_linear and not offset:
        scores = _with_constant("mul", weights, gain).node
    else:
        mixed = values.feature_map
    if _is_among_the_pictures_channels(scores):
        node = _in_two_passes(scores, mixed)
    else:
        groups = _groups(scores, *map(pinned, shape[1:]))
        node = scores.queries.then(Op.ATTENTION, scores.keys, mixed, groups=groups)
    return Traced(node, values.example, values.arrangement)


def _in_two_passes(scores: Scores, values: Node) -> Node:
    """As in Restormer, the scores are sums over all pixels, which the first pass adds up.

    The second multiplies each pixel's values by the small matrix that the softmax gives.
    """
    (channels, height, _), (kinds, scales, bias) = values.shape, _kinds(scores)
    run = channels // len(kinds)
    shape = channels * (run + 2), height, 1
    sums = moments_of(scores.queries.then(Op.ROW_PRODUCTS, scores.keys, shape=shape, run=run))
    by_head = {"scales": scales[kinds], "bias": None if bias is None else bias[kinds]}
    how = by_head | {"run": run, "least_norm": scores.least_norm}
    square = channels, channels
    matrix = derived(Op.CHANNEL_SOFTMAX, square, values.dtype, sums, constant(height), **how)
    return values.then(Op.CHANNEL_MIX, matrix)


def _is_among_the_pictures_channels(scores: Scores) -> bool:
    """Whether its heads and their tokens are just the channels, in their order."""
    heads, tokens, _ = scores.parts
    channels = Layout.plain(scores.queries.shape).dims[1]
    return not scores.is_linear and bool(tokens) and merged([*heads, *tokens]) == channels


def _groups(scores: Scores, height: int, width: int) -> Groups:
    counted, tokens, depth = scores.parts
    by_channel = any(factor.axis != CHANNELS for factor in depth)
    pixels, run = (depth, tokens) if by_channel else (tokens, depth)
    if on_axis(pixels, CHANNELS) or [factor[::2] for factor in run] not in ([], [(CHANNELS, 1)]):
        raise Unsupported(UNKNOWN)
    kinds, scales, bias = _kinds(scores)
    axes = ROWS, COLUMNS, CHANNELS
    order = [i for axis in axes for i, factor in _slowest_first(counted) if factor.axis == axis]
    tops, lefts, heads = (offsets(on_axis(counted, axis), axis) for axis in axes)
    kinds = kinds.reshape([factor.size for factor in counted]).transpose(order)
    kinds = kinds.reshape(len(tops), len(lefts), len(heads))
    places = np.stack([offsets(pixels, ROWS), offsets(pixels, COLUMNS)], 1)

    tops, lefts = (tops + scores.shift[ROWS]) % height, (lefts + scores.shift[COLUMNS]) % width
    wrapping = np.flatnonzero(tops + places[:, 0].max() >= height)
    for index in wrapping:
        # Such a window holds the image's last rows and its first. Its mask must keep them apart.
        below = torch.from_numpy(tops[index] + places[:, 0] >= height)
        if by_channel or bias is None:
            raise Unsupported("its windows wrap round the image")
        if bias[np.unique(kinds[index])][:, below[:, None] != below].max() > _MASKED_OUT:
            raise Unsupported("its windows wrap round the image")
    tops, kinds = (
        np.concatenate([tops, tops[wrapping] - height]),
        np.vstack([kinds, kinds[wrapping]]),
    )
    order = tops.argsort().tolist()
    return Groups(
        *(tops[order], lefts, places, size_of(run), by_channel),
        *(np.ascontiguousarray(kinds[order]), scales, bias, scores.least_norm, scores.is_linear),
    )


def _slowest_first(factors: Factors) -> list[tuple[int, Any]]:
    return sorted(enumerate(factors), key=lambda entry: -entry[1].stride)


def _kinds(scores: Scores) -> tuple[Positions, Tensor, Tensor | None]:
    """Each group's kind, and each kind's scale and bias."""
    count, tokens = map(size_of, scores.parts[:2])
    code = np.zeros(count, np.int64)
    for term in (*scores.scales, *scores.biases):
        code = code * len(term.tables) + term.choice.numpy()
    _, firsts, kinds = np.unique(code, return_index=True, return_inverse=True)

    def tables_of(term: _Term) -> Tensor:
        return term.tables[term.choice.expand(count)[firsts]]

    scales = torch.stack([tables_of(term).flatten() for term in scores.scales]).prod(0)
    bias = (
        sum(map(tables_of, scores.biases), torch.zeros(1, tokens, tokens))
        if scores.biases
        else None
    )
    return kinds.astype(np.int32), scales, bias
