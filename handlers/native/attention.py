"""Attention as calls of attention.h: on feature maps, and on tensors inside a graph break."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..graph.attention import Attention
from ..graph.covariance import RowProducts
from ..graph.flash import Attend
from ..graph.nodes import FeatureMap, Window
from .engine import Engine, Launch, Launched, Windows
from .job import BLOCK, AttentionJob, TensorAttentionJob, Tokens
from .reading import Reader

_MOST_TOKENS, _MOST_NARROW_TOKENS, _NARROW = 1024, 2**15, 16
"""With more, torch's own kernel does as well. It is slow only on heads of few channels."""
_BATCH_SCORES = 4096
_TASK_QUERIES = 512
_FEW_GROUPS = 16


def suits_the_kernel(keys: int, depth: int) -> bool:
    return keys <= (_MOST_NARROW_TOKENS if depth <= _NARROW else _MOST_TOKENS)


@dataclass(eq=False, repr=False)
class FusedAttention(Launched, Attention):
    engine: Engine

    @property
    def row_bytes(self) -> int:
        return 4 * self.engine.kernels.pitch(self.shape[0]) * self.shape[2]

    @property
    def work_bytes(self) -> int:
        return self.row_bytes

    def prepare(self, reader: Reader) -> None:
        groups, pitch = self.groups, self.engine.kernels.pitch
        pixels, tokens = len(groups.pixels), groups.tokens
        job = self._job = AttentionJob(pixel_count=pixels, run=groups.run, width=self.shape[2])
        job.by_channel, job.normalises = groups.by_channel, groups.least_norm is not None
        job.is_linear = groups.is_linear
        job.left_count, job.head_count = groups.kinds.shape[1:]
        job.out_pitch = pitch(self.shape[0])
        job.batch_queries = job.task_queries = pitch(tokens)
        if not groups.by_channel:
            job.batch_queries = _batch_queries(self.engine, tokens, tokens)
            job.task_queries = _TASK_QUERIES
        rows = 1 + tokens + (pixels if groups.by_channel else groups.run)
        floats = 8 * pixels + pitch(tokens) + 2 * pixels * pitch(groups.run)
        floats += rows * job.batch_queries
        job.scratch_floats = _in_blocks(floats)
        self._tables = _read_in_place(self, reader, self.engine) | {
            "pixels": torch.from_numpy(np.ascontiguousarray(groups.pixels)),
            "lefts": torch.from_numpy(groups.lefts),
            "scales": groups.scales.contiguous(),
            "least_norm": torch.tensor(groups.least_norm or 0.0),
        }
        if groups.bias is not None:
            self._tables["bias"] = _by_key(self.engine, groups.bias)
        for name, table in self._tables.items():
            setattr(job, name, table.data_ptr())

    def launch(self, windows: list[Window], top: int, band: Tensor) -> Launch:
        """Prepares the call that fills `band` with the rows from `top` on."""
        job, bottom = AttentionJob.from_buffer_copy(self._job), top + band.shape[2]
        rows, chosen = Windows(self.engine, windows), self.groups.touching(top, bottom)
        tops, kinds = self.groups.tops[chosen], self.groups.kinds[chosen]
        job.tops, job.top_count, job.kinds = tops.ctypes.data, len(tops), kinds.ctypes.data
        job.windows, job.out, job.top, job.height = rows.address, band.data_ptr(), top, bottom - top
        job.task_heads = 1 if job.top_count * job.left_count < _FEW_GROUPS else job.head_count
        return Launch("attend", job, (self, rows, band, tops, kinds))


@dataclass(eq=False, repr=False)
class FusedProducts(Launched, RowProducts):
    engine: Engine

    def prepare(self, reader: Reader) -> None:
        self._heads = self.inputs[0].shape[0] // self.run
        self._tables = _read_in_place(self, reader, self.engine)

    def launch(self, windows: list[Window], top: int, band: Tensor) -> Launch:
        rows, pitch = Windows(self.engine, windows), self.engine.kernels.pitch
        job = AttentionJob(rows.address, **{k: v.data_ptr() for k, v in self._tables.items()})
        job.run, job.head_count, job.width = self.run, self._heads, self.inputs[0].shape[2]
        job.out, job.out_pitch = band.data_ptr(), pitch(self.shape[0])
        job.top, job.height = top, band.shape[2]
        job.scratch_floats = _in_blocks(max(self.run, self._heads) * pitch(self.run))
        return Launch("correlate", job, (self, rows, band))


@dataclass(frozen=True, eq=False)
class FusedAttend(Attend):
    engine: Engine

    def fused(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        (items, heads, count, depth), key_count = queries.shape, keys.shape[2]
        has_whole_bias = self.bias is None or self.bias.shape[2:] == (count, key_count)
        if not (suits_the_kernel(key_count, depth) and has_whole_bias):
            return super().fused(queries, keys, values)
        # Every query reads these, so they must not take a cache line for each value.
        keys, values = (t if 1 in t.stride()[2:] else t.contiguous() for t in (keys, values))
        result = self.engine.arena.empty((items, count, heads, values.shape[3]))
        scale = torch.tensor(float(self.scale))
        job = TensorAttentionJob(*map(_tokens, (queries, keys, values)))
        if self.bias is not None:
            job.bias = _tokens(self._bias_by_key.expand(items, heads, -1, -1))
        job.scale, job.out = scale.data_ptr(), result.data_ptr()
        job.item_count, job.head_count, job.task_queries = items, heads, _TASK_QUERIES
        job.batch_queries = _batch_queries(self.engine, count, key_count)
        rows = 1 + key_count + max(depth, values.shape[3])
        job.scratch_floats = _in_blocks(rows * job.batch_queries)
        job.scratch = self.engine.scratch(job.scratch_floats * self.engine.kernels.threads)
        self.engine.kernels.run("attend_tensors", job)
        return result.transpose(1, 2)

    @cached_property
    def _bias_by_key(self) -> Tensor:
        assert self.bias is not None
        return _by_key(self.engine, self.bias)


def _read_in_place(node: FeatureMap, reader: Reader, engine: Engine) -> dict[str, Tensor]:
    """Queries, keys and values are read where they lie, usually side by side in one map."""
    readings = list(map(reader.in_place, node.inputs))
    node.inputs = [reading.stored for reading in readings]
    return {
        "pitches": torch.tensor([engine.kernels.pitch(source.shape[0]) for source in node.inputs]),
        "firsts": torch.tensor([reading.first for reading in readings]),
    }


def _batch_queries(engine: Engine, queries: int, keys: int) -> int:
    panel = engine.kernels.panel
    return min(max(_BATCH_SCORES // keys // panel, 1) * panel, engine.kernels.pitch(queries))


def _by_key(engine: Engine, bias: Tensor) -> Tensor:
    queries = bias.shape[-2]
    return functional.pad(bias.mT, (0, engine.kernels.pitch(queries) - queries)).contiguous()


def _in_blocks(floats: int) -> int:
    return (floats // BLOCK + 2) * BLOCK


def _tokens(tensor: Tensor) -> Tokens:
    return Tokens(tensor.data_ptr(), *tensor.stride(), *tensor.shape[2:])
