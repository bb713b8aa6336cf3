"""Attention as calls of attention.h: on feature maps, and on tensors inside a graph break."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...compiler.attention import attend, by_head
from ...compiler.kernel import Kernel
from ...compiler.symbols import Sizes
from ...devices.arena import Arena
from ..interface import Launch, Span, Stage, Values, Window
from .launcher import Launcher, Rows
from .structs import C

_MOST_TOKENS, _MOST_NARROW_TOKENS, _NARROW = 1024, 2**15, 16
"""With more, torch's own kernel does as well. It is slow only on heads of few channels."""
_BATCH_SCORES = 4096
_TASK_QUERIES = 512
_FEW_GROUPS = 16


def why_not(keys: int, depth: int) -> str | None:
    most = _MOST_NARROW_TOKENS if depth <= _NARROW else _MOST_TOKENS
    return f"torch is as fast with over {most:,} keys" if keys > most else None


class _InPlace(Stage):
    """Queries, keys and values are read where they lie, usually side by side in one map."""

    def __init__(self, launcher: Launcher, kernel: Kernel, sizes: Sizes) -> None:
        sources = [load.source for load in kernel.prologue]
        super().__init__(kernel, sizes(kernel.result.shape), sources)
        self._launcher, self._tables = launcher, list[Tensor]()
        self._job = C.Attention(width=sizes(sources[0].shape[2]))
        self._job.out_pitch = launcher.pitch(self.shape[0])
        self._point(
            pitches=torch.tensor([launcher.pitch(source.channels) for source in sources]),
            firsts=torch.tensor([load.first for load in kernel.prologue]),
        )

    def _point(self, **tables: Tensor) -> None:
        self._tables += tables.values()
        for name, table in tables.items():
            setattr(self._job, name, table.data_ptr())

    def _job_for(self, rows: Rows, top: int, band: Tensor) -> Any:
        job = C.Attention.from_buffer_copy(self._job)
        job.windows, job.out, job.top, job.height = (
            rows.address,
            band.data_ptr(),
            top,
            band.shape[2],
        )
        return job


class AttentionStage(_InPlace):
    def __init__(self, launcher: Launcher, kernel: Kernel, sizes: Sizes) -> None:
        super().__init__(launcher, kernel, sizes)
        groups, pitch, job = kernel.result["groups"], launcher.pitch, self._job
        self._groups, (self.step, self.phase) = groups, groups.grid(self.shape[1])
        pixels, tokens = len(groups.pixels), groups.tokens
        job.pixel_count, job.run = pixels, groups.run
        job.by_channel, job.normalises = groups.by_channel, groups.least_norm is not None
        job.is_linear = groups.is_linear
        job.left_count, job.head_count = groups.kinds.shape[1:]
        job.batch_queries = job.task_queries = pitch(tokens)
        if not groups.by_channel:
            job.batch_queries = _batch_queries(launcher, tokens, tokens)
            job.task_queries = _TASK_QUERIES
        rows = 1 + tokens + (pixels if groups.by_channel else groups.run)
        floats = 8 * pixels + pitch(tokens) + 2 * pixels * pitch(groups.run)
        floats += rows * job.batch_queries
        job.scratch_floats = _in_blocks(floats)
        self._point(
            pixels=torch.from_numpy(np.ascontiguousarray(groups.pixels)),
            lefts=torch.from_numpy(groups.lefts),
            scales=groups.scales.contiguous(),
            least_norm=torch.tensor(groups.least_norm or 0.0),
        )
        if groups.bias is not None:
            self._point(bias=_by_key(launcher, groups.bias))

    def needs(self, top: int, bottom: int) -> list[Span]:
        return [self._groups.needs(top, bottom, self.shape[1])] * 3

    def launch(self, windows: list[Window], top: int, band: Tensor) -> Launch:
        job = self._job_for(rows := Rows(windows), top, band)
        chosen = self._groups.touching(top, top + job.height)
        tops, kinds = self._groups.tops[chosen], self._groups.kinds[chosen]
        job.tops, job.top_count, job.kinds = tops.ctypes.data, len(tops), kinds.ctypes.data
        job.task_heads = 1 if job.top_count * job.left_count < _FEW_GROUPS else job.head_count
        return self._launcher.launch("attend", job, self, rows, band)


class ProductsStage(_InPlace):
    def needs(self, top: int, bottom: int) -> list[Span]:
        return [(top, bottom)] * 2

    def launch(self, windows: list[Window], top: int, band: Tensor) -> Launch:
        job, node = self._job_for(rows := Rows(windows), top, band), self.kernel.result
        job.run, job.head_count = node["run"], node.inputs[0].channels // node["run"]
        job.scratch_floats = _in_blocks(
            max(job.run, job.head_count) * self._launcher.pitch(job.run)
        )
        return self._launcher.launch("correlate", job, self, rows, band)


class TensorAttention:
    """Takes the place of one call of `attend`."""

    def __init__(self, launcher: Launcher, arena: Arena) -> None:
        self._launcher, self._arena = launcher, arena
        self._bias_by_key: Tensor | None = None

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, bias: Tensor | None
    ) -> Tensor:
        (queries, keys, values), launcher = by_head(q, k.mT, v), self._launcher
        (items, heads, count, depth), key_count = queries.shape, keys.shape[2]
        if why_not(key_count, depth) or (bias is not None and bias.shape[2:] != (count, key_count)):
            return attend(q, k, v, scale, bias)
        # Every query reads these, so they must not take a cache line for each value.
        keys, values = (t if 1 in t.stride()[2:] else t.contiguous() for t in (keys, values))
        result = self._arena.empty((items, count, heads, values.shape[3]))
        job = C.TensorAttention(*map(_tokens, (queries, keys, values)))
        if bias is not None:
            if self._bias_by_key is None:
                self._bias_by_key = _by_key(launcher, bias)
            job.bias = _tokens(self._bias_by_key.expand(items, heads, -1, -1))
        job.scale, job.out = (factor := torch.tensor(float(scale))).data_ptr(), result.data_ptr()
        job.item_count, job.head_count, job.task_queries = items, heads, _TASK_QUERIES
        job.batch_queries = _batch_queries(launcher, count, key_count)
        rows = 1 + key_count + max(depth, values.shape[3])
        job.scratch_floats = _in_blocks(rows * job.batch_queries)
        launcher.launch("attend_tensors", job, factor)(Values())
        return result.transpose(1, 2).reshape(*q.shape[:-1], -1)


def _batch_queries(launcher: Launcher, queries: int, keys: int) -> int:
    panel = launcher.panel
    return min(max(_BATCH_SCORES // keys // panel, 1) * panel, launcher.pitch(queries))


def _by_key(launcher: Launcher, bias: Tensor) -> Tensor:
    queries = bias.shape[-2]
    return functional.pad(bias.mT, (0, launcher.pitch(queries) - queries)).contiguous()


def _in_blocks(floats: int) -> int:
    return (floats // C.BLOCK + 2) * C.BLOCK


def _tokens(tensor: Tensor) -> Any:
    return C.Tokens(tensor.data_ptr(), *tensor.stride(), *tensor.shape[2:])
