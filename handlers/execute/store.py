"""Keeps a feature map's rows until they are read: in fp32, in 16 bits, or on disk."""

from __future__ import annotations

import tempfile
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO

import torch
from torch import Tensor

from ..errors import OutOfMemory
from ..host.files import cache_folder
from ..targets.interface import KernelTarget, Window


@dataclass
class Allowance:
    """The memory left for held feature maps. Rows that do not fit go to disk."""

    free_bytes: int
    files: list[IO[bytes]] = field(default_factory=list)

    def close(self) -> None:
        for file in self.files:
            with suppress(OSError):  # a full disk has been reported already
                file.close()


@dataclass(slots=True)
class _Band:
    top: int
    bottom: int
    rows: Tensor
    """1×C×h×W. If it is on disk, this has no rows, and gives only their shape, type and device."""
    scales: Tensor | None = None
    file_offset: int | None = None


class RowStore:
    def __init__(self, target: KernelTarget, allowance: Allowance | None, narrow: bool) -> None:
        self._target, self._allowance, self._narrow = target, allowance, narrow
        self._bands: deque[_Band] = deque()
        self._file: IO[bytes] | None = None

    def append(self, top: int, band: Tensor) -> None:
        stored = _Band(top, top + band.shape[2], band)
        if self._narrow and band.dtype == torch.float32:
            band, stored.scales = self._target.narrow(band)
            stored.rows = band
        if self._allowance and band.nbytes > self._allowance.free_bytes:
            stored.file_offset = self._spill(band, self._allowance)
            stored.rows = band.new_empty(1, band.shape[1], 0, band.shape[3])
        elif self._allowance:
            self._allowance.free_bytes -= band.nbytes
        self._bands.append(stored)

    def window(self, top: int, bottom: int) -> Window:
        pieces = []
        for band in self._bands:
            if band.top >= bottom:
                break
            first, last = max(top - band.top, 0), min(bottom, band.bottom) - band.top
            if first >= last:
                continue
            rows = band.rows
            if band.file_offset is not None:
                rows = self._read(rows, band.file_offset, first, last)
            elif last - first < band.bottom - band.top:
                rows = rows.narrow(2, first, last - first)
            if band.scales is not None:
                rows = self._target.widen(rows, band.scales, first)
            pieces.append(rows)
        return Window(top, pieces)

    def free_above(self, row: int) -> None:
        while self._bands and self._bands[0].bottom <= row:
            rows = self._bands.popleft().rows
            if self._allowance:
                self._allowance.free_bytes += rows.nbytes
        if self._file and not self._bands:
            self._file.close()
            self._file = None

    def _spill(self, band: Tensor, allowance: Allowance) -> int:
        try:
            if not self._file:
                self._file = _scratch_file()
                allowance.files.append(self._file)
            offset = self._file.seek(0, 2)
            self._file.write(band.permute(0, 2, 3, 1).contiguous().cpu().numpy().data)
            self._file.flush()
        except OSError as error:
            raise OutOfMemory(
                f"This image needs more than `memory_mb`, and the disk cannot take the rest "
                f"({error.strerror}). Raise `memory_mb`, free disk space, or set `max_side`."
            ) from error
        return offset

    def _read(self, like: Tensor, offset: int, first: int, last: int) -> Tensor:
        assert self._file
        rows = torch.empty((last - first, like.shape[3], like.shape[1]), dtype=like.dtype)
        self._file.seek(offset + first * rows[0].nbytes)
        self._file.readinto(rows.numpy().data)  # type: ignore[attr-defined]
        band = self._target.empty_band((like.shape[1], last - first, like.shape[3]), like.dtype)
        return self._target.copy(band, rows[None].permute(0, 3, 1, 2))


def _scratch_file() -> IO[bytes]:
    """A file without a name. The cache's disk comes first, since /tmp is often memory."""
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=cache_folder())
    except OSError:
        return tempfile.TemporaryFile()
