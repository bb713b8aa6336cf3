"""What kinds of layer a kernel has, and where one is too wide for a GPU's registers."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

from ...compiler.graph import Node, Op
from ...compiler.kernel import Kernel, Load
from .source import power_of_two

_REDUCERS = {Op.CHANNEL_NORM, Op.MEAN, Op.MEAN_SQUARE}
_MOST_CHANNELS, _MOST_WEIGHTS = 256, 2**14
"""What one block can hold of a pixel, and of a layer that multiplies values in registers."""


class Anatomy:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.layers = kernel, [*filter(None, [kernel.core]), *kernel.epilogue]
        self.convolutions = [each for each in self.layers if each.op in {Op.CONV, Op.CHANNEL_MIX}]
        self.products = [each for each in self.convolutions if not is_depthwise(each)]
        """Those that need tensor cores."""
        self.nested = [each for each in self.products if not self.loads_of(each)]
        """Products whose input is computed in this kernel."""
        self.reducers = [each for each in self.layers if each.op in _REDUCERS]

    @property
    def needs_all_channels(self) -> bool:
        """Otherwise its channels can be divided among blocks."""
        return bool(self.nested or self.reducers)

    @cached_property
    def widest(self) -> int:
        inputs = (each.inputs[0] for each in self.nested + self.reducers)
        return max(each.channels for each in (self.kernel.result, *self.layers, *inputs))

    def loads_of(self, convolution: Node) -> tuple[Load, ...]:
        """Its input, if it can stream that from memory."""
        if convolution is self.kernel.core:
            return self.kernel.prologue
        return self._as_stored(convolution.inputs[0])

    def barriers(self, has_tensor_cores: bool) -> set[Node]:
        """The maps that are better stored. Without tensor cores, cuDNN must get each product."""
        kernel, core = self.kernel, self.kernel.core
        if core and core.op is Op.CONV and (costly := set(self._costly(core.inputs[0], core))):
            return costly
        fits = self.widest <= _MOST_CHANNELS and all(
            power_of_two(each.channels) * power_of_two(each.inputs[0].channels) <= _MOST_WEIGHTS
            for each in self.nested
        )
        if not self.convolutions or (has_tensor_cores and (fits or not self.needs_all_channels)):
            return set()
        if self.nested:
            return {each.inputs[0] for each in self.nested}
        for each in self.reducers:
            return {each if each.inputs[0] in kernel.operands else each.inputs[0]}
        return set(self.products[:-1])

    def _costly(self, node: Node, conv: Node) -> Iterator[Node]:
        """Each tap would repeat these, and tensor cores could not fetch their input themselves."""
        if node in self.kernel.sources:
            return
        if node.op is Op.RESIZE or (node.op in {Op.AFFINE, Op.RECTIFY} and not is_depthwise(conv)):
            yield node
        else:
            for each in node.maps:
                yield from self._costly(each, conv)

    def _as_stored(self, node: Node) -> tuple[Load, ...]:
        if loads := self.kernel.operands.get(node):
            return () if any(load.resize or load.is_prepared for load in loads) else loads
        parts = list(map(self._as_stored, node.inputs)) if node.op is Op.CONCAT else []
        return sum(parts, ()) if all(parts) else ()


def is_depthwise(node: Node) -> bool:
    """Any other grouped convolution has been spelt with dense ones."""
    return bool(node.attributes.get("groups", 1) > 1)
