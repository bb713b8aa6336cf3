"""Attention as one call of attention.h."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..graph.attention import Attention, Groups
from ..graph.nodes import Window
from .engine import Engine, Launch, Launched, Windows
from .job import BLOCK, AttentionJob
from .reading import Reader

_MOST_TOKENS, _MOST_NARROW_TOKENS, _NARROW = 1024, 2**15, 16
"""With more, torch's own kernel does as well. It is slow only on heads of few channels."""
_BATCH_SCORES = 4096
_TASK_QUERIES = 512
_FEW_GROUPS = 16


def suits_the_kernel(groups: Groups) -> bool:
    return groups.tokens <= (_MOST_NARROW_TOKENS if groups.run <= _NARROW else _MOST_TOKENS)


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
        """Queries, keys and values are read where they lie, usually side by side in one map."""
        groups, pitch = self.groups, self.engine.kernels.pitch
        readings = list(map(reader.in_place, self.inputs))
        self.inputs = [reading.stored for reading in readings]

        pixels, tokens = len(groups.pixels), groups.tokens
        job = self._job = AttentionJob(pixel_count=pixels, run=groups.run, width=self.shape[2])
        job.by_channel, job.normalises = groups.by_channel, groups.least_norm is not None
        job.is_linear = groups.is_linear
        job.left_count, job.head_count = groups.kinds.shape[1:]
        job.out_pitch = pitch(self.shape[0])
        job.batch_queries = job.task_queries = pitch(tokens)
        if not groups.by_channel:
            panel = self.engine.kernels.panel
            job.batch_queries = min(max(_BATCH_SCORES // tokens // panel, 1) * panel, pitch(tokens))
            job.task_queries = _TASK_QUERIES
        rows = 1 + tokens + (pixels if groups.by_channel else groups.run)
        floats = 8 * pixels + pitch(tokens) + 2 * pixels * pitch(groups.run)
        floats += rows * job.batch_queries
        job.scratch_floats = (floats // BLOCK + 2) * BLOCK
        self._tables = {
            "pitches": torch.tensor([pitch(source.shape[0]) for source in self.inputs]),
            "firsts": torch.tensor([reading.first for reading in readings]),
            "pixels": torch.from_numpy(np.ascontiguousarray(groups.pixels)),
            "lefts": torch.from_numpy(groups.lefts),
            "scales": groups.scales.contiguous(),
            "least_norm": torch.tensor(groups.least_norm or 0.0),
        }
        if groups.bias is not None:
            by_key = groups.bias.transpose(1, 2)
            self._tables["bias"] = functional.pad(by_key, (0, pitch(tokens) - tokens)).contiguous()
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
