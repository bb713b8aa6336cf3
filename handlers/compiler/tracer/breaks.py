"""Graph breaks: an operator that cannot be followed by rows runs in torch, on whole tensors.

Its result stays with torch until a convolution or a large linear layer reads it, or until it meets
a feature map, as in a residual sum. From there on it is a feature map again. So the kernels still
do most of a network that has some unusual layers, though not within a few rows of memory.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from ...errors import summarise
from ..graph import Branches, Node, Op, Unsupported
from ..layers import pair
from ..layout import Layout
from ..values import TorchCall
from .flash import FlashAttention
from .modulation import Modulation
from .scores import UNKNOWN
from .traced import Record, Traced, is_feature_map, is_value, mapped, traced_in

_CONVOLUTIONS = {"conv2d", "conv_transpose2d", "convolution", "_convolution"}
_LEAST_TOKENS = 256
_LIKE_ANOTHER = {"type_as", "to", "expand_as", "view_as", "reshape_as"}


def _patches(images: Tensor, *numbers: Any) -> Tensor:
    """`unfold`, with each patch's values side by side in memory. torch's own scatters them."""
    kernel, dilation, (down, across), stride = map(pair, numbers)
    windows = functional.pad(images, (across, across, down, down)).contiguous()
    for side, gap, step in zip(kernel, dilation, stride, strict=True):
        windows = windows.unfold(-2, (side - 1) * gap + 1, step)[..., ::gap]
    return windows.movedim(-5, -3).flatten(-3).flatten(-3, -2).mT


def _as_complex(tensor: Tensor) -> Tensor:
    return torch.view_as_complex(tensor.contiguous())


# The network's own tensor would have had other strides than ours.
_FOR_ANY_STRIDES: dict[str, Callable[..., Tensor]] = {
    "im2col": _patches,
    "view": torch.reshape,
    "_unsafe_view": torch.reshape,
    "view_as": Tensor.reshape_as,
    "view_as_complex": _as_complex,
}


@dataclass(frozen=True)
class _Origin:
    """The operator that made a half-finished attention, in case torch has to finish it."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Breaks:
    """The breaks of one trace."""

    def __init__(self, follow: Record, is_pointwise: Callable[[Any], bool]) -> None:
        """`follow` records an operator by rows, or raises."""
        self._follow, self._is_pointwise = follow, is_pointwise
        self._wholes: dict[Node, Node] = {}
        self._arranged: dict[tuple[Node, Layout | None], Traced] = {}
        self._resumed: dict[tuple[Node, Layout], Traced] = {}
        self._attention, self._modulation = FlashAttention(), Modulation()

    def record(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = op.overloadpacket.__name__
        is_ungrouped = op is torch.ops.aten.conv2d.default and args[6:] in {(), (1,)}
        if is_ungrouped and _is_an_image(args[0]) and (weight := self._modulation.of(args[1])):
            image = self.as_image(args[0]) if is_eager(args[0]) else args[0]
            return weight.convolve(self.record, image, *args[2:])
        result = self._record(op, args, kwargs)
        self._modulation.follow(name, args, result)
        return result

    def _record(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.overloadpacket.__name__ in _LIKE_ANOTHER and not isinstance(args[0], Traced):
            return op.decompose(*args, **kwargs)  # a network may keep the result for later calls
        why = None
        try:
            followable = self._followable(op, args, kwargs)
            result = followable and self._follow(op, *followable)
        except Exception as error:  # if the network is at fault, torch raises it again
            result, why = None, reason(error)
        if result is None and (strays := set(map(id, self._out_of_order(op, args)))):
            in_order = pytree.tree_map_only(lambda arg: id(arg) in strays, self.whole, args)
            return self.record(op, in_order, kwargs)
        if result is None:
            return self._in_torch(op, args, kwargs, why)
        is_new = isinstance(result, Traced) and result is not args[0]
        if is_new and not isinstance(result.node, Node):
            result.origin = _Origin(op, *pytree.tree_map_only(Traced, Traced.now, (args, kwargs)))
        return result

    def as_image(self, tensor: Traced) -> Traced:
        if tensor.ndim != 4 or len(tensor) != 1:
            raise Unsupported("its output is no picture")
        _, channels, height, width = tensor.shape
        return self._resume(self.whole(tensor), Layout.plain((channels, height, width)))

    def _out_of_order(self, op: Any, args: tuple[Any, ...]) -> list[Traced]:
        """The inputs that torch must put in order, after which the operator can be followed."""
        name, first = op.overloadpacket.__name__, args[0]
        if name in _CONVOLUTIONS:
            return [first] if isinstance(first, Traced) and first.arrangement else []
        if name == "cat" and all(map(is_feature_map, first)):
            rearranged = [part for part in first if part.arrangement]
            return rearranged if len(rearranged) < len(first) else []
        maps = list(filter(is_feature_map, args))
        if not self._is_pointwise(op) or len({each.shape for each in maps}) != 1:
            return []
        plainest = min((each.placing for each in maps), key=lambda layout: any(layout.shift))
        return [each for each in maps if each.placing != plainest]

    def _followable(
        self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """The arguments with torch's results as feature maps, if this is the place for that."""
        traced, name = traced_in(args, kwargs), op.overloadpacket.__name__
        if not any(map(is_eager, traced)):
            return args, kwargs
        if name in _CONVOLUTIONS and len(traced) == 1 and _is_an_image(args[0]):
            return (self.as_image(args[0]), *args[1:]), kwargs
        as_pixels = {"linear": _as_tokens, "conv2d": _as_patches}.get(name)
        if as_pixels and len(traced) == 1 and (layout := as_pixels(args[0])):
            return (self._resume(args[0], layout), *args[1:]), kwargs
        maps = list(filter(is_feature_map, traced))
        if not maps or not (self._is_pointwise(op) or name == "cat"):
            return None
        beside = partial(self._beside, max(maps, key=Tensor.numel))
        return pytree.tree_map_only(is_eager, beside, (args, kwargs))

    def _beside(self, feature_map: Traced, tensor: Traced) -> Traced:
        layout = feature_map.placing
        for fitting in layout, layout.without_channels():
            if tensor.shape == fitting.shape:
                return self._resume(tensor, fitting)
        is_plain = not feature_map.arrangement and _is_an_image(tensor)
        if is_plain and tensor.shape[2:] == feature_map.shape[2:]:
            return self.as_image(tensor)
        if tensor.numel() > feature_map.feature_map.shape[0]:
            raise Unsupported("it is neither a feature map nor a value for each channel")
        call, inputs = TorchCall.of(Tensor.detach, tensor.node)
        small = Node(Op.TORCH, inputs, tensor.node.shape, tensor.dtype, {"call": call})
        return Traced(small, tensor.example.new_ones(tensor.shape))

    def _resume(self, tensor: Traced, layout: Layout) -> Traced:
        if (tensor.node, layout) not in self._resumed:
            shape = layout.plain_shape
            plain = in_torch((1, *shape), tensor.dtype, Layout.to_plain_whole, layout, tensor.node)
            node = plain.then(Op.RESUME, shape=shape)
            pixel = tensor.example.new_ones(1, shape[0], 1, 1)
            self._resumed[tensor.node, layout] = Traced(node, pixel, layout)
        return self._resumed[tensor.node, layout].now()

    def whole(self, tensor: Traced) -> Traced:
        """The same values, as a node without rows."""
        node, layout = tensor.node, tensor.arrangement
        if is_value(tensor):
            return tensor
        if not isinstance(node, Node):
            origin = tensor.origin
            if isinstance(origin, _Origin):
                tensor.origin = self._in_torch(origin.op, origin.args, origin.kwargs, UNKNOWN)
            return tensor.origin
        if (node, layout) not in self._arranged:
            whole = self._wholes.setdefault(node, node.then(Op.WHOLE, shape=(1, *node.shape)))
            arranged = in_torch(tensor.shape, node.dtype, Layout.from_plain, tensor.placing, whole)
            self._arranged[node, layout] = hollow(arranged, tensor.device)
        return self._arranged[node, layout]

    def _in_torch(
        self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], why: str | None
    ) -> Any:
        name, device = op.overloadpacket.__name__, traced_in(args, kwargs)[0].device
        if name == "as_strided":
            raise Unsupported("it reads a tensor by its strides")
        function = _FOR_ANY_STRIDES.get(name, op) if op._overloadname == "default" else op
        args, kwargs = mapped(self.whole, args, kwargs)
        on_nodes = mapped(operator.attrgetter("node"), args, kwargs)
        call, inputs = TorchCall.of(function, *on_nodes[0], **on_nodes[1])
        try:
            result = call.on(list(map(_without_data, call.filled(inputs))))
        except Exception as error:
            if name in {"item", "_local_scalar_dense", "is_nonzero"}:
                raise Branches from error
            raise Unsupported(f"what {name} gives depends on the pixels' values") from error
        attributes = {"call": call, "why": why}
        if isinstance(result, Tensor):
            node = Node(Op.BREAK, inputs, tuple(result.shape), result.dtype, attributes)
            return hollow(node if kwargs else self._attention.follow(name, args, node), device)
        if not isinstance(result, list | tuple):
            raise Branches
        several = Node(Op.BREAK, inputs, (), attributes=attributes)
        return type(result)(
            hollow(in_torch(part.shape, part.dtype, operator.getitem, several, index), device)
            for index, part in enumerate(result)
        )


class LazyAttentionWeights(TorchFunctionMode):
    """`nn.MultiheadAttention` also returns its weights, which makes it far slower.

    Here they are recorded apart from its result, and so worked out only if something reads them.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is functional.multi_head_attention_forward and result[1] is not None:
            return func(*args, **kwargs | {"need_weights": False})[0], result[1]
        return result


def in_torch(
    shape: Sequence[int], dtype: torch.dtype, function: Any, *args: Any, why: str | None = None
) -> Node:
    call, inputs = TorchCall.of(function, *args)
    return Node(Op.BREAK, inputs, tuple(shape), dtype, {"call": call, "why": why})


def is_eager(value: Any) -> bool:
    return is_value(value) and value.node.op is Op.BREAK


def reason(error: Exception) -> str:
    """TorchScript wraps whatever an operator raises."""
    is_ours = isinstance(error, Unsupported)
    return str(error) if is_ours else summarise(error, 120).split("Unsupported: ")[-1]


def _is_an_image(tensor: Tensor) -> bool:
    is_one = isinstance(tensor, Traced) and tensor.ndim == 4 and len(tensor) == 1
    return is_one and tensor.shape[2] * tensor.shape[3] > 1


def _as_tokens(tensor: Tensor) -> Layout | None:
    """A layout that takes its last dimension for channels, if it has enough pixels for kernels."""
    if not is_eager(tensor) or tensor.ndim < 3 or tensor.shape[:-1].numel() < _LEAST_TOKENS:
        return None
    *rows, columns, channels = tensor.shape
    plain = Layout.plain((channels, math.prod(rows), columns))
    return plain.permuted((0, 2, 3, 1)).reshaped(tensor.shape)


def _as_patches(batch: Tensor) -> Layout | None:
    """A layout that puts its images one below the other, if they have enough pixels for kernels."""
    if not is_eager(batch) or batch.ndim != 4 or batch.numel() < _LEAST_TOKENS * batch.shape[1]:
        return None
    count, channels, height, width = batch.shape
    plain = Layout.plain((channels, count * height, width))
    return plain.reshaped((channels, count, height, width)).permuted((1, 0, 2, 3))


def hollow(node: Node, device: torch.device) -> Traced:
    return Traced(node, torch.ones((), dtype=node.dtype, device=device).expand(node.shape))


def _without_data(value: Any) -> Any:
    if isinstance(value, Tensor | Node):
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value
