"""Frees a graph from the one picture size that it was exported for, where that is proved right.

An export turns sizes into constants. This follows the axes whose length depends on the picture's,
the *free* axes, from node to node. A node that touches one needs a rule in `_RULES`, which says why
its constants hold at every size, or rewrites them. Whatever has no rule keeps the exported size.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from .constants import is_usual_scale, is_usual_window, is_wide_filter, unusual
from .operators import POINTWISE
from .program import Node, Program, Run
from .spatial import numbers

_NEIGHBOUR = 1
"""A margin of one pixel reaches the neighbour. A wider one may be a share of the size."""
_WIDE_KERNEL = 12
_LEAST_COUNT = 16
"""Smaller whole numbers are everywhere, as in a halving or a hard sigmoid."""
_TO_THE_END = 2**30
_PICKING = {"Gather", "Slice", "Squeeze", "Unsqueeze", "Cast", "CastLike", "ReduceProd"}
_MIXING = {*POINTWISE, "Concat", "Gemm", "MatMul"} - {"PRelu"}
_PARAMETER = re.compile(r"(\w+\.)+[A-Za-z_]\w*")
"""A name from a state dict, such as `body.0.gamma`, which shows that a number was learnt."""


class Unproved(Exception):
    """The graph may be wrong at another size. The text says what stands in the way."""


@dataclass(frozen=True)
class Side:
    """An axis of a tensor, divided by `per`. It has this `length` at the exported size."""

    tensor: str
    axis: int
    length: int
    per: int = 1


Factors = tuple[Side | int, ...]
Free = dict[int, Factors]
"""A tensor's free axes. A reshape may have merged several factors into one, outermost first."""


def lifted(program: Program, run: Run, pictures: Mapping[str, Sequence[int]]) -> Program:
    """`pictures` are the inputs of the photo's size, with their two axes. Raises Unproved."""
    lifter = _Lifter(program, run)
    for name, axes in pictures.items():
        lifter.note(name, lifter.sides(name, axes))
        lifter.picture_sides += [run.shapes[name][axis] for axis in axes]
    for node in program.nodes:
        lifter.add(node)
    for node in program.nodes:
        if node.outputs[0] not in lifter.values:
            lifter.require_usual(node)
    return replace(program, nodes=lifter.nodes, constants=lifter.constants).pruned()


class _Lifter:
    def __init__(self, program: Program, run: Run) -> None:
        self.nodes, self.constants = list[Node](), dict(program.constants)
        self.picture_sides: list[int] = []
        self._sources = {
            name: node for node in (*program.folded, *program.nodes) for name in node.outputs
        }
        self._counts: dict[str, int] = {}
        """Sums over channels, with the number of those."""
        self._shapes, self.values = run.shapes, dict(run.values)
        self._free: dict[str, Free] = {}
        self._live: set[str] = set()
        """What the graph works out from its tensors' shapes as it runs, and so follows them."""
        self._margins: dict[str, int] = {}
        """Padded tensors, which a window must still use up."""
        self._blocks: set[str] = set()
        """Tensors whose sides are cut into blocks, which must still become channels."""
        self._may_pad = False
        """Whether it has padded by nothing, and so would pad other sizes to an unknown multiple."""
        self._last = {program.output}
        """Tensors that become the result with no change of size."""
        for node in reversed(program.nodes):
            if node.outputs[0] in self._last and node.operator in {*POINTWISE, "Slice"}:
                self._last.update(node.inputs)

    def add(self, node: Node) -> None:
        if node.operator == "CastLike" and node.inputs[0] in self.values:
            self.values[node.outputs[0]] = self.values[node.inputs[0]]
        if node.outputs[0] in self.values:
            self._live.update(node.outputs if self._follows_shapes(node) else ())
            return self.nodes.append(node)
        self._node, first = node, node.inputs[0]
        self._own, self._before = self._free.get(first, {}), self._shapes[first]
        self._after = self._shapes[node.outputs[0]]
        self._require_settling()
        free: Free = {}
        is_touched = any(self._free.get(name) for name in node.inputs)
        if is_touched or _RULES.get(node.operator) in _ALSO_ON_STATISTICS:
            if node.operator not in _RULES:
                raise Unproved(f"it uses {node.operator} on a whole picture")
            free = _RULES[node.operator](self)
        self.nodes.append(self._node)
        for name in filter(self._shapes.__contains__, node.outputs):
            self.note(name, free)
        return None

    def note(self, name: str, free: Free) -> None:
        self._free[name] = free
        # At once, so that a tensor is not kept for its shape. Those not needed are pruned.
        self.nodes.append(Node("Shape", [name], [f"#shape of {name}"]))

    def sides(self, name: str, axes: Iterable[int]) -> Free:
        return {axis: (Side(name, axis, self._shapes[name][axis]),) for axis in axes}

    def require_usual(
        self, node: Node, name: str = "", user: str = "", counts: Sequence[int] = ()
    ) -> None:
        """Checks the numbers that the node computes with, and all that those were made from."""
        operator = node.operator
        counts = counts or [self._counts[each] for each in node.inputs if each in self._counts]
        if operator in _MIXING or operator in {"Pad", "ScatterND"}:
            operands, user = node.inputs if operator in _MIXING else node.inputs[2:3], operator
            given = [torch.tensor(v) for v in node.attributes.values() if isinstance(v, float)]
        elif operator.startswith("Constant"):
            operands, given = [], [self.values[name]]
        else:  # it only moves its first input about, unless it is one of pixels
            operands, given = node.inputs[: bool(name)], []
        for each in operands:
            if each in self._live or each not in self.values or _PARAMETER.fullmatch(each):
                continue
            if each in self._sources:
                self.require_usual(self._sources[each], each, user, counts)
            else:
                given.append(self.values[each])
        for constant in given:
            if number := unusual(constant, user, self.picture_sides, counts):
                raise Unproved(f"its constant {number:g} may stand for the size")

    def _follows_shapes(self, node: Node) -> bool:
        others = [name for name in node.inputs if name and name not in self._live]
        if node.operator in _PICKING:
            return node.inputs[0] in self._live
        if node.operator in POINTWISE:
            small = (self.constants.get(name, torch.tensor(_LEAST_COUNT)) for name in others)
            return all(value.abs().max() < _LEAST_COUNT for value in small)
        return node.operator == "Shape" or (node.operator == "Concat" and not others)

    def _require_settling(self) -> None:
        node = self._node
        margin = max(self._margins.get(name, 0) for name in node.inputs)
        is_cut = not self._blocks.isdisjoint(node.inputs)
        if node.operator in {"Transpose", "Identity"}:
            self._margins[node.outputs[0]] = margin
            self._blocks.update(node.outputs if is_cut else ())
        elif margin and (_RULES.get(node.operator) is not _Lifter.window or margin >= self._reach):
            raise Unproved("it pads by more than a convolution needs")
        elif is_cut and node.operator != "Reshape":
            raise Unproved("it cuts the picture into blocks")

    def pointwise(self) -> Free:
        """Each pixel gets the same constants."""
        inputs, rank = list(self._node.inputs), len(self._after)
        free = {
            axis + rank - len(self._shapes[name]): factors
            for name in reversed(inputs)
            for axis, factors in self._free.get(name, {}).items()
        }
        for index, name in enumerate(inputs):
            shape = self._shapes.get(name, ())
            axes = [a for axis in free if (a := axis - rank + len(shape)) >= 0 and shape[a] > 1]
            if self._free.get(name, {}).keys() >= set(axes):
                continue
            is_filled = name in self._sources and self._sources[name].operator == "ConstantOfShape"
            tables = self.values if is_filled else self.constants
            table = corner = tables.get(name, torch.tensor(math.nan).expand(shape))
            for axis in axes:
                corner = corner.narrow(axis, 0, 1)
            if not (table == corner).all():  # as those of `zeros_like` are
                raise Unproved("it has a table of values for each place in the picture")
            inputs[index] = self._constant(corner.contiguous())
        self._node = replace(self._node, inputs=inputs)
        return free

    def window(self) -> Free:
        """A trained kernel has one size. A pooling window is proved only by being the usual one."""
        node, stays = self._node, self._keeping(0, 1)
        if "Conv" in node.operator:
            if self._reach >= max(_WIDE_KERNEL, min(self._before[2:])) and max(self._kernel) > 7:
                raise Unproved("it has a kernel as large as the picture")
            if (kernel := self.values.get(node.inputs[1])) is not None and is_wide_filter(kernel):
                raise Unproved(f"its filter's width of {self._kernel[-1]} may depend on the size")
        elif (
            node.attributes.get("adaptive")
            or self._after[2:] == (1, 1)
            or not is_usual_window(self._kernel, numbers(node.attributes.get("strides")))
        ):
            raise Unproved(f"its pooling window of {self._kernel[-1]} may depend on the size")
        return self._resampled(stays)

    def shuffle(self) -> Free:
        """The number of channels fixes the size of a block."""
        return self._resampled(self._keeping(0, 1))

    def norm(self) -> Free:
        """Its constants are for channels, and it counts the pixels itself."""
        if self._node.operator == "LayerNormalization":
            return self._keeping(*range(self._axis(-1), len(self._before)))
        return self._keeping(1)

    def linear(self) -> Free:
        """A matrix of constants mixes the last axis alone."""
        if len(self._shapes[self._node.inputs[1]]) != 2:
            raise Unproved("it multiplies matrices of pixels")
        return self._keeping(len(self._before) - 1)

    def statistic(self) -> Free:
        """A mean or an extreme counts the pixels itself. A sum needs a divisor, which is baked."""
        node, rank = self._node, len(self._before)
        axes = range(2, rank) if "Global" in node.operator else self._given(1, "axes")
        gone = {axis % rank for axis in axes or range(rank)}
        if node.attributes.get("noop_with_empty_axes") and not axes:
            return self._own
        if node.operator in {"ReduceSum", "ReduceProd", "ReduceL2"}:
            if gone & self._own.keys():
                raise Unproved("it sums over the picture")
            self._counts[node.outputs[0]] = math.prod(self._before[axis] for axis in gone)
        left = [axis for axis in range(rank) if axis not in gone or len(self._after) == rank]
        return {left.index(axis): self._own[axis] for axis in self._own.keys() - gone}

    def transpose(self) -> Free:
        order = self._node.attributes.get("perm") or range(len(self._before))[::-1]
        return {new: self._own[old] for new, old in enumerate(order) if old in self._own}

    def concat(self) -> Free:
        """Of channels. Along a side it would join what a split or a roll has taken apart."""
        if any(self._free.get(name, {}).keys() != self._own.keys() for name in self._node.inputs):
            raise Unproved("it has a table of values for each place in the picture")
        if self._axis(0) in self._own:
            raise Unproved("it joins parts of the picture")
        return self._own

    def pick(self) -> Free:
        """Of channels."""
        axis, more = self._axis(0), len(self._after) - len(self._before)
        return {a + more * (a > axis): factors for a, factors in self._keeping(axis).items()}

    def assign(self) -> Free:
        """To channels."""
        _, indices, updates = self._node.inputs
        is_whole = len(self._free.get(updates, ())) == len(self._own)
        if not is_whole or min(self._own, default=0) < self._shapes[indices][-1]:
            raise Unproved("it writes to a fixed place in the picture")
        return self._own

    def slice(self) -> Free:
        """Of channels, or of a whole side: mirrored, at every nth pixel, or less its neighbour."""
        starts, ends = self._given(1, "starts"), self._given(2, "ends")
        axes = [a % len(self._before) for a in self._given(3, "axes") or range(len(starts))]
        steps = self._given(4, "steps") or [1] * len(starts)
        cuts_channels = any(self._before[a] != self._after[a] for a in {*axes} - self._own.keys())
        # An end at the edge stands for the edge where TensorFlow spells out a slice of channels,
        # and in a last crop, since the result must have the photo's size.
        is_edge = cuts_channels or (self._node.outputs[0] in self._last and not self._may_pad)
        for index, (axis, start, step) in enumerate(zip(axes, starts, steps, strict=True)):
            if axis not in self._own:
                continue
            if is_edge and (start, ends[index], step) == (0, self._before[axis], 1):
                ends[index] = _TO_THE_END
                bounds = map(self._constant, (starts, ends, axes, steps))
                self._node = Node("Slice", [self._node.inputs[0], *bounds], self._node.outputs)
            end = ends[index]
            mirrors = step == start == -1 and end <= -_TO_THE_END
            is_open = end >= _TO_THE_END or end == -_NEIGHBOUR
            if not (mirrors or (is_open and 0 <= start <= _NEIGHBOUR and 0 < step <= 2)):
                raise Unproved("it cuts the picture at a fixed place")
        return self._resampled({a: f for a, f in self._keeping().items() if a in axes})

    def pad(self) -> Free:
        """By what the next window uses up."""
        rank, pads = len(self._before), self._given(1, "pads")
        axes = [axis % rank for axis in self._given(3, "axes") or range(rank)]
        pairs = [pads[i :: len(axes)] for i, axis in enumerate(axes) if axis in self._own]
        self._may_pad |= not any(pads)
        if min(map(min, pairs), default=0) < -_NEIGHBOUR:
            raise Unproved("it cuts the picture at a fixed place")
        if max(map(max, pairs), default=0) > _NEIGHBOUR:
            self._margins[self._node.outputs[0]] = max(map(sum, pairs))
        return self._resampled(self._keeping())

    def resize(self) -> Free:
        """By a factor, or back up to the size that the picture had earlier."""
        node, (image, _, _, sizes) = self._node, [*self._node.inputs, "", "", ""][:4]
        changed = [axis for axis, side in enumerate(self._before) if side != self._after[axis]]
        is_whole = all(self._after[axis] % self._before[axis] == 0 for axis in changed)
        is_free = self._own.keys() >= set(changed)
        if not self._given(3, "sizes"):
            is_stated = all(name in self.constants for name in node.inputs[1:] if name)
            is_old = node.operator == "Upsample"  # exporters made its factors of sizes too
            is_usual = is_whole if is_old else all(map(is_usual_scale, self._given(2, "scales")))
            if not (is_stated and is_usual):
                raise Unproved("it resizes by a factor that may stand for a size")
            return self._resampled(self._own)
        if is_free and sizes in self._live:
            return self._resampled(self._own)
        axes, grows = (
            sorted({*changed, *self._own}),
            all(map(int.__le__, self._before, self._after)),
        )
        options = {name: value for name, value in node.attributes.items() if name != "axes"}
        if is_free and is_whole and options.get("by_factor"):
            scales = [new / old for old, new in zip(self._before, self._after, strict=True)]
            self._node = Node("Resize", [image, "", self._constant(scales)], node.outputs, options)
        elif changed and grows and (twin := self._twin(axes)):
            target = self._emit("Gather", f"#shape of {twin}", self._constant(axes))
            inputs, places = [image, "", "", target], "coordinate_transformation_mode"
            if (options.get("mode"), options.get(places)) == ("nearest", "asymmetric"):
                options[places] = "pytorch_asymmetric"
            self._node = Node("Resize", inputs, node.outputs, options | {"axes": axes})
        else:
            raise Unproved(f"it resizes to {'×'.join(str(self._after[a]) for a in axes[::-1])}")
        return self.sides(node.outputs[0], axes)

    def spread(self) -> Free:
        """One value over all of an earlier feature map, or copies of channels."""
        more = len(self._after) - len(self._before)
        before, own = (1,) * more + self._before, {a + more: f for a, f in self._own.items()}
        changed = [axis for axis, side in enumerate(before) if side != self._after[axis]]
        if own.keys() & changed:
            raise Unproved("it repeats the picture")
        if any(before[axis] > 1 for axis in changed):
            return own
        twin = self._twin(own) or ""
        new = self.sides(twin, self._free.get(twin, {}).keys() & changed)
        target = [new.get(a, (n if a in changed else 1,)) for a, n in enumerate(self._after)]
        inputs = [self._node.inputs[0], self._shape(target)]
        self._node = Node("Expand", inputs, self._node.outputs)
        return own | new

    def reshape(self) -> Free:
        """Each side stays whole, unless it is cut into the blocks of a pixel unshuffle."""
        node, old = self._node, (self._own.get(a, (n,)) for a, n in enumerate(self._before))
        new, cuts = _regrouped([factor for factors in old for factor in factors], self._after)
        free = {a: fs for a, fs in enumerate(new) if any(isinstance(f, Side) for f in fs)}
        if node.inputs[0] in self._blocks:
            is_picture = len(new) == 4 and not new[0] and list(free) in ([1, 2], [2, 3])
            if cuts or not is_picture or any(len(factors) > 1 for factors in free.values()):
                raise Unproved("it cuts the picture into blocks")
        self._blocks.update(node.outputs if cuts else ())
        if node.operator == "Reshape" and any(self._given(1, "shape")[axis] > 0 for axis in free):
            self._node = Node("Reshape", [node.inputs[0], self._shape(new)], node.outputs)
        return free

    @property
    def _kernel(self) -> list[int]:
        node = self._node
        is_conv = "Conv" in node.operator
        return list(
            self._shapes[node.inputs[1]][2:] if is_conv else node.attributes["kernel_shape"]
        )

    @property
    def _reach(self) -> int:
        return (max(self._kernel) - 1) * max(self._node.attributes.get("dilations", [1])) + 1

    def _axis(self, default: int) -> int:
        return int(self._node.attributes.get("axis", default)) % len(self._before)

    def _given(self, index: int, attribute: str) -> list[int]:
        """What the node has as an input or, in an older opset, as an attribute."""
        if not (name := "".join(self._node.inputs[index : index + 1])):
            return numbers(self._node.attributes.get(attribute))
        if name not in self.values:
            raise Unproved(f"the {attribute} of its {self._node.operator} depend on the picture")
        return numbers(self.values[name])

    def _keeping(self, *fixed: int) -> Free:
        """The first input's free axes, if those are none of `fixed` and no other input has any."""
        if self._own.keys() & fixed or any(map(self._free.get, self._node.inputs[1:])):
            raise Unproved(f"it uses {self._node.operator} across the picture")
        return self._own

    def _resampled(self, free: Free) -> Free:
        if any(isinstance(factor, Side) for factors in free.values() for factor in factors[1:]):
            raise Unproved(f"it uses {self._node.operator} on a flattened picture")
        return self._own | self.sides(self._node.outputs[0], free)

    def _twin(self, axes: Iterable[int]) -> str | None:
        """The earliest feature map that has the result's sides, among which are `axes`."""
        twins = [
            name
            for name, free in self._free.items()
            if free and free.keys() >= set(axes) and len(self._shapes[name]) == len(self._after)
            if all(self._shapes[name][axis] == self._after[axis] for axis in free)
        ]
        return twins[0] if twins else None

    def _shape(self, axes: Sequence[Factors]) -> str:
        """Emits the nodes that work a shape out as the graph runs."""
        sides = []
        for factors in axes:
            side = self._constant([math.prod(f for f in factors if isinstance(f, int))])
            for each in (factor for factor in factors if isinstance(factor, Side)):
                whole = self._emit(
                    "Gather", f"#shape of {each.tensor}", self._constant([each.axis])
                )
                part = self._emit("Div", whole, self._constant(each.per)) if each.per > 1 else whole
                side = part if len(factors) == 1 else self._emit("Mul", side, part)
            sides.append(side)
        return self._emit("Concat", *sides, axis=0)

    def _emit(self, operator: str, *inputs: str, **attributes: int) -> str:
        self.nodes.append(Node(operator, inputs, [f"#lifted{len(self.nodes)}"], attributes))
        return self.nodes[-1].outputs[0]

    def _constant(self, value: object) -> str:
        self.constants[name := f"#baked{len(self.constants)}"] = torch.as_tensor(value)
        return name


_RULES: dict[str, Callable[[_Lifter], Free]] = {
    name: rule
    for rule, names in {
        _Lifter.pointwise: " ".join([*POINTWISE, "Softmax"]),
        _Lifter.window: "Conv ConvTranspose MaxPool AveragePool",
        _Lifter.shuffle: "DepthToSpace SpaceToDepth",
        _Lifter.norm: "BatchNormalization InstanceNormalization GroupNormalization"
        " LayerNormalization",
        _Lifter.linear: "MatMul",
        _Lifter.statistic: "GlobalAveragePool GlobalMaxPool ReduceMean ReduceMax ReduceMin"
        " ReduceSum ReduceProd ReduceL2",
        _Lifter.transpose: "Transpose",
        _Lifter.concat: "Concat",
        _Lifter.pick: "Split Gather",
        _Lifter.assign: "ScatterND",
        _Lifter.slice: "Slice",
        _Lifter.pad: "Pad",
        _Lifter.resize: "Resize Upsample",
        _Lifter.spread: "Expand Tile",
        _Lifter.reshape: "Reshape Flatten Squeeze Unsqueeze",
    }.items()
    for name in names.split()
}
_ALSO_ON_STATISTICS = {_Lifter.resize, _Lifter.spread}
"""These can bring the size into a tensor that has no free axis."""


def _regrouped(factors: list[Side | int], shape: Sequence[int]) -> tuple[list[Factors], bool]:
    """The factors of each axis after a reshape, and whether a side had to be cut for that."""
    left, axes, cuts = list[Side | int](), list[Factors](), False
    for factor in factors:
        if isinstance(factor, int) and left and isinstance(left[-1], int):
            left[-1] *= factor
        elif factor != 1:
            left.append(factor)
    for wanted in shape:
        taken: list[Side | int] = []
        while wanted > 1:
            factor = left.pop(0)
            length = factor.length if isinstance(factor, Side) else factor
            if length == 1 or (wanted % length and length % wanted):
                raise Unproved("it reshapes the picture in a way that depends on its size")
            if length > wanted:
                left.insert(0, block := length // wanted)
                if isinstance(factor, Side):
                    factor, cuts = replace(factor, length=wanted, per=factor.per * block), True
            taken.append(factor if isinstance(factor, Side) else min(length, wanted))
            wanted //= min(length, wanted)
        axes.append(tuple(taken))
    if left:
        raise Unproved("it reshapes the picture in a way that depends on its size")
    return axes, cuts
