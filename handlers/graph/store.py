"""Keeps a feature map's rows until they are read: in fp32, in 16 bits, or on disk."""

from __future__ import annotations

import tempfile
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

import torch
from torch import Tensor

from ..core.files import cache_folder
from ..errors import OutOfMemory
from .nodes import Window
from .packer import Packer


@dataclass
class Allowance:
    """The memory left for held feature maps. Rows that do not fit go to disk."""

    free_bytes: int
    spilled_bytes: int = 0


@dataclass
class _Band:
    top: int
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    scales: Tensor | None
    rows: Tensor | None
    file_offset: int = 0


class RowStore:
    def __init__(self, packer: Packer, allowance: Allowance | None, narrow: bool) -> None:
        self._packer, self._allowance, self._narrow = packer, allowance, narrow
        self._bands: deque[_Band] = deque()
        self._file: IO[bytes] | None = None

    def append(self, top: int, band: Tensor) -> None:
        rows, scales = band[0].permute(1, 2, 0), None
        if self._narrow and rows.dtype == torch.float32:
            rows, scales = self._packer.narrow(rows)
        stored = _Band(top, rows.shape, rows.dtype, rows.device, scales, rows)
        if self._allowance and rows.nbytes > self._allowance.free_bytes:
            stored.rows, stored.file_offset = None, self._spill(rows)
            self._allowance.spilled_bytes += rows.nbytes
        elif self._allowance:
            stored.rows = self._packer.hold(rows)
            self._allowance.free_bytes -= rows.nbytes
        self._bands.append(stored)

    def window(self, top: int, bottom: int) -> Window:
        pieces = []
        for band in self._bands:
            if band.top >= bottom:
                break
            first, last = max(top - band.top, 0), min(bottom - band.top, band.shape[0])
            if first < last:
                rows = self._read(band, first, last) if band.rows is None else band.rows[first:last]
                if band.scales is not None:
                    rows = self._packer.widen(rows, band.scales, first)
                pieces.append(rows.unsqueeze(0).permute(0, 3, 1, 2))
        return Window(top, pieces)

    def free_above(self, row: int) -> None:
        while self._bands and self._bands[0].top + self._bands[0].shape[0] <= row:
            rows = self._bands.popleft().rows
            if self._allowance and rows is not None:
                self._allowance.free_bytes += rows.nbytes
        if not self._bands:
            self.close()

    def close(self) -> None:
        self._bands.clear()
        if self._file:
            with suppress(OSError):  # a full disk has been reported already
                self._file.close()
            self._file = None

    def _spill(self, rows: Tensor) -> int:
        try:
            self._file = self._file or _scratch_file()
            offset = self._file.seek(0, 2)
            self._file.write(rows.contiguous().cpu().numpy().data)
            self._file.flush()
        except OSError as error:
            raise OutOfMemory(
                f"This image needs more than `memory_mb`, and the disk cannot take the rest "
                f"({error.strerror}). Raise `memory_mb`, free disk space, or set `max_side`."
            ) from error
        return offset

    def _read(self, band: _Band, first: int, last: int) -> Tensor:
        assert self._file
        rows = torch.empty((last - first, *band.shape[1:]), dtype=band.dtype)
        self._file.seek(band.file_offset + first * rows[0].nbytes)
        self._file.readinto(rows.numpy().data)  # type: ignore[attr-defined]
        return rows.to(band.device)


def _scratch_file() -> IO[bytes]:
    """A file without a name. The cache's disk comes first, since /tmp is often memory."""
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=cache_folder())
    except OSError:
        return tempfile.TemporaryFile()
