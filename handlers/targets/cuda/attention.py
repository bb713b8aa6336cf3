"""Writes the kernels of attention. Its scores never leave the registers."""

from __future__ import annotations

import math
from abc import abstractmethod
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ...compiler.attention import Groups
from ...compiler.graph import Op
from ...compiler.kernel import Kernel, Load
from ...compiler.weights import WeightCache
from .loads import fetch
from .source import LANES, Job, Source, pieces, pitch, power_of_two
from .tilings import LEAST_DOT

CORES = {Op.ATTENTION, Op.ROW_PRODUCTS}
_MOST_PIXELS_A_STEP, _DEEPEST = 64, 128


def why_not(kernel: Kernel) -> str | None:
    node = kernel.result
    run = node["groups"].run if node.op is Op.ATTENTION else node["run"]
    return f"its heads have over {_DEEPEST} channels" if run > _DEEPEST else None


def source_for(kernel: Kernel, warps: int, batch: int, weights: WeightCache) -> Source:
    if kernel.result.op is Op.ROW_PRODUCTS:
        return _RowProducts(kernel, warps, batch, weights)
    kind = _AmongChannels if kernel.result["groups"].by_channel else _AmongPixels
    return kind(kernel, warps, batch, weights)


class _Heads(Source):
    """A block works on `batch` items, each of which belongs to one head."""

    def __init__(self, run: int, warps: int, batch: int, weights: WeightCache) -> None:
        super().__init__("attend", weights, warps)
        self._run, self._depth, self._batch = run, power_of_two(max(run, LEAST_DOT)), batch
        self.number("top", lambda job: job.top)
        item = "tl.program_id(0)"
        if batch > 1:
            last = f"{self.number('items', self._items)} - 1"
            item = f"tl.minimum({item} * {batch} + tl.arange(0, {batch}), {last})[:, None, None]"
        self.write(f"item, d = {item}, tl.arange(0, {self._depth})[None, :]")

    def blocks(self, job: Job) -> int:
        return pieces(self._items(job), self._batch)

    @abstractmethod
    def _items(self, job: Job) -> int: ...

    def _filled(self, name: str, rows: int, columns: int, value: float = 0) -> None:
        shape = (*[self._batch] * (self._batch > 1), rows, columns)
        self.write(f"{name} = tl.full({shape}, {value}, tl.float32)")

    def _transposed(self, value: str) -> str:
        return f"tl.permute({value}, {'0, 2, 1' if self._batch > 1 else '1, 0'})"

    def _head(self, load: Load, y: str, x: str, inside: str) -> str:
        run = self._run
        value = fetch(self, load, y, x, f"head * {run} + d", f"{inside} & (d < {run})")
        return f"{value}.to(tl.float16)"

    def _squares(self, value: str, axis: int) -> str:
        wide = self.let("v", f"{value}.to(tl.float32)")
        return f"tl.sum({wide} * {wide}, {axis}, keep_dims=True)"


class _RowProducts(_Heads):
    """An item is one row."""

    def __init__(self, kernel: Kernel, warps: int, batch: int, weights: WeightCache) -> None:
        run, (queries, keys) = kernel.result["run"], kernel.prologue
        self._heads, length = queries.channels // run, kernel.result.inputs[0].shape[2]
        super().__init__(run, warps, batch, weights)
        self.tensor("band", torch.float32, lambda job: job.band)
        self.number("width", lambda job: job.sizes(length))
        self.write(f"head, row = item % {self._heads}, item // {self._heads}")
        for name, rows in ("products", self._depth), ("of_queries", 1), ("of_keys", 1):
            self._filled(name, rows, self._depth)
        with self.loop(f"(width + {_MOST_PIXELS_A_STEP - 1}) // {_MOST_PIXELS_A_STEP}") as step:
            across = f"tl.arange(0, {_MOST_PIXELS_A_STEP})[:, None]"
            place = "row + top", self.let("x", f"{step} * {_MOST_PIXELS_A_STEP} + {across}")
            query, key = (
                self._head(each, *place, f"({place[1]} < width)") for each in (queries, keys)
            )
            self.write(f"products = tl.dot({self._transposed(key)}, {query}, products)")
            self.write(f"of_queries += {self._squares(query, -2)}")
            self.write(f"of_keys += {self._squares(key, -2)}")
        count = queries.channels
        self.write(f"""
            sums = BAND + row.to(tl.int64) * {pitch(kernel.result.channels)} + d
            key = tl.arange(0, {self._depth})[:, None]
            is_real = (key < {run}) & (d < {run})
            tl.store(sums + (head * {run} + key) * {run}, products, mask=is_real)
            tl.store(sums + {count * run} + head * {run}, of_queries, mask=d < {run})
            tl.store(sums + {count * (run + 1)} + head * {run}, of_keys, mask=d < {run})
        """)

    def _items(self, job: Job) -> int:
        return len(job.band) * self._heads


class _InGroups(_Heads):
    """An item is a window or another group of pixels, or one of its `_shares`."""

    def __init__(self, kernel: Kernel, warps: int, batch: int, weights: WeightCache) -> None:
        node, groups = kernel.result, kernel.result["groups"]
        self._groups: Groups = groups
        pixels, (_, lefts, heads) = len(groups.pixels), groups.kinds.shape
        self._count = min(power_of_two(max(pixels, LEAST_DOT)), _MOST_PIXELS_A_STEP)
        self._steps, self._channels = pieces(pixels, self._count), node.channels
        self._shares = 1 if groups.by_channel else self._steps
        super().__init__(groups.run, warps, batch, weights)
        self.tensor("band", torch.float16, lambda job: job.band)
        self.number("bottom", lambda job: job.top + job.band.shape[0])
        self.number("height", lambda job: job.sizes(node.shape[1]))
        self.number("width", lambda job: job.band.shape[1])
        self.number("first_group", lambda job: int(self._touching(job).start) * lefts)
        # A group may follow the picture's size, for which nothing is to be compiled.
        numbers = {"pixels": pixels, "steps": self._steps, "shares": self._shares, "lefts": lefts}
        for name, value in numbers.items():
            self.number(name, partial(_fixed, value))
        for name in "tops", "lefts", "pixels", "kinds":
            self.table(name, torch.int32, partial(_fixed, getattr(groups, name)), None)
        self.table("scales", torch.float32, partial(_fixed, groups.scales.numpy()), None)
        self.write(f"""
            share, head = item % shares, item // shares % {heads}
            group = item // (shares * {heads}) + first_group
            corner_y, corner_x = tl.load(TOPS + group // lefts), tl.load(LEFTS + group % lefts)
            kind = tl.load(KINDS + group * {heads} + head)
            scale, token = tl.load(SCALES + kind), tl.arange(0, {self._count})
        """)
        self._attend(*kernel.prologue)

    @abstractmethod
    def _attend(self, queries: Load, keys: Load, values: Load) -> None: ...

    def _items(self, job: Job) -> int:
        tops, (_, lefts, heads) = self._touching(job), self._groups.kinds.shape
        return int(tops.stop - tops.start) * lefts * heads * self._shares

    def _touching(self, job: Job) -> slice:
        return self._groups.touching(job.top, job.top + job.band.shape[0])

    def _places(self, step: str) -> tuple[str, str, str]:
        token = self.let("token", f"{step} * {self._count} + token")
        place = self.let("place", f"PIXELS + 2 * tl.minimum({token}, pixels - 1)")
        # A batch's items each have their own share, and so a row of tokens for each.
        column = self._transposed if self._batch > 1 and step == "share" else "{}[:, None]".format
        down, across, token = map(column, [f"tl.load({place})", f"tl.load({place} + 1)", token])
        y, x = self.let("y", f"corner_y + {down}"), self.let("x", f"(corner_x + {across}) % width")
        return y, x, self.let("inside", f"({token} < pixels) & ({y} >= 0) & ({y} < height)")

    def _bias(self, side: int) -> str:
        bias = self._groups.bias
        assert bias is not None
        return self.constant("bias", bias, torch.float16, partial(_padded_bias, side=side), side)

    def _norm(self, squares: str) -> str:
        return f"tl.maximum(tl.sqrt({squares}), {self._groups.least_norm or 1e-30!r})"

    def _store(self, value: str, y: str, x: str, inside: str) -> None:
        self.write(f"""
            is_own = {inside} & ({y} >= top) & ({y} < bottom)
            pixel = BAND + (({y} - top) * width + {x}).to(tl.int64) * {pitch(self._channels)} + d
            result = ({value}).to(tl.float16)
            tl.store(pixel + head * {self._run}, result, mask=is_own & (d < {self._run}))
        """)
        if spare := -self._channels % LANES:
            is_spare = f"is_own & (head * {LANES} + d < {spare})"
            self.write(f"tl.store(pixel + {self._channels}, 0.0, mask={is_spare})")


class _AmongPixels(_InGroups):
    """Some queries go through the keys, and their softmax is corrected at each step."""

    def _attend(self, queries: Load, keys: Load, values: Load) -> None:
        count = self._count
        self._filled("best", count, 1, -1e30)
        self._filled("total", count, 1)
        self._filled("mixed", count, self._depth)
        query = self._token(queries, own := self._places("share"))
        with self.loop("steps") as step:
            key = self._transposed(self._token(keys, other := self._places(step)))
            self.write(f"keys = {step} * {count} + token[None, :]")
            self.write(f"scores = tl.dot({query}, {key}) * scale")
            if self._groups.bias is None:
                self.write("scores = tl.where(keys < pixels, scores, float('-inf'))")
            else:
                bias = self._bias(self._steps * count)
                row = f"((kind.to(tl.int64) * steps + share) * {count} + token[:, None])"
                self.write(f"scores += tl.load({bias} + {row} * (steps * {count}) + keys)")
            value = self._head(values, *other)
            self.write(f"""
                better = tl.maximum(best, tl.max(scores, -1, keep_dims=True))
                weights, kept = tl.exp(scores - better), tl.exp(best - better)
                total = total * kept + tl.sum(weights, -1, keep_dims=True)
                mixed = tl.dot(weights.to(tl.float16), {value}, mixed * kept)
                best = better
            """)
        self._store("mixed / total", *own)

    def _token(self, load: Load, place: tuple[str, str, str]) -> str:
        value = self._head(load, *place)
        if self._groups.least_norm is None:
            return value
        return self.let("v", f"({value} / {self._norm(self._squares(value, -1))}).to(tl.float16)")


class _AmongChannels(_InGroups):
    """One pass over the pixels adds up the scores, and a second mixes the values."""

    def _attend(self, queries: Load, keys: Load, values: Load) -> None:
        groups, depth, turned = self._groups, self._depth, self._transposed
        self._filled("scores", depth, depth)
        for name, start in ("best", -1e30), ("of_queries", 0), ("of_keys", 0):
            self._filled(name, 1, depth, start)
        with self.loop("steps") as step:
            place = self._places(step)
            query, key = self._head(queries, *place), self._head(keys, *place)
            if groups.is_linear:  # each key has a softmax over the pixels
                self.write(f"""
                    key = tl.where({place[2]}, {key}.to(tl.float32), float('-inf'))
                    better = tl.maximum(best, tl.max(key, -2, keep_dims=True))
                    weights, kept = tl.exp(key - better), tl.exp(best - better)
                    of_keys = of_keys * kept + tl.sum(weights, -2, keep_dims=True)
                    scores = tl.dot({turned(query)}, weights.to(tl.float16), scores * kept)
                    best = better
                """)
            else:
                self.write(f"scores = tl.dot({turned(query)}, {key}, scores)")
                self.write(f"of_queries += {self._squares(query, -2)}")
                self.write(f"of_keys += {self._squares(key, -2)}")
        if groups.is_linear:
            self.write("mixing = scores * scale / of_keys")
        else:
            self._softmax()
        with self.loop("steps") as step:
            value = self._head(values, *(place := self._places(step)))
            self._store(f"tl.dot({value}, {turned('mixing.to(tl.float16)')})", *place)

    def _softmax(self) -> None:
        depth = self._depth
        if self._groups.least_norm is not None:
            of_queries = self._transposed(self._norm("of_queries"))
            self.write(f"scores = scores / {of_queries} / {self._norm('of_keys')}")
        self.write(f"scores = tl.where(d < {self._run}, scores * scale, float('-inf'))")
        if self._groups.bias is not None:
            row = f"(kind * {depth} + tl.arange(0, {depth})[:, None]) * {depth}"
            self.write(f"scores += tl.load({self._bias(depth)} + {row} + d)")
        self.write("""
            mixing = tl.exp(scores - tl.max(scores, -1, keep_dims=True))
            mixing /= tl.sum(mixing, -1, keep_dims=True)
        """)


def _fixed(value: object, _: object) -> object:
    return value


def _padded_bias(bias: Tensor, side: int) -> Tensor:
    """Keys that only fill a block up get no weight. fp16 must not make a whole row infinite."""
    more = side - bias.shape[-1]
    bias = functional.pad(bias.clamp(min=-6e4), (0, 0, 0, more))
    return functional.pad(bias, (0, more), value=-math.inf)
