"""Reads the format of torch before 1.6, which many published weights have.

From 2.16 on, torch reads it only by running the pickle's code. The file is five pickles: a magic
number, a version, facts about the machine, the checkpoint and its storages' keys. The storages
follow, each after its length.
"""

from __future__ import annotations

import os
import pickle
from collections import OrderedDict
from collections.abc import Callable
from typing import IO, Any

import torch
from torch import Tensor

MAGIC = bytes.fromhex("6cfc9c46f9206aa85019")
"""It stands within the file's first pickle."""
_DTYPES = {
    f"{name}Storage": getattr(torch, name.lower())
    for name in ("Double", "Float", "Half", "BFloat16", "Long", "Int", "Short", "Bool")
} | {"CharStorage": torch.int8, "ByteStorage": torch.uint8, "ComplexFloatStorage": torch.cfloat}


def read_legacy(file: IO[bytes], stand_in: Callable[[], type]) -> object:
    """Any class or function but a dict's and a tensor's becomes a `stand_in`."""
    storages: dict[str, Tensor] = {}
    room = os.fstat(file.fileno()).st_size

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) == ("collections", "OrderedDict"):
                return OrderedDict
            if module in {"torch", "torch.cuda"} and name in _DTYPES:
                return _DTYPES[name]
            if module == "torch._utils" and name in {"_rebuild_tensor", "_rebuild_tensor_v2"}:
                return lambda flat, start, size, stride, *_: Tensor.as_strided(
                    flat, size, stride, flat.storage_offset() + start
                )
            if module == "torch._utils" and name.startswith("_rebuild_parameter"):
                return lambda tensor, *_: tensor
            return stand_in()

        def persistent_load(self, saved: Any) -> Any:
            nonlocal room
            if saved[0] == "module":  # a class, with its source
                return saved[1]
            _, dtype, key, _, count, view = saved
            if key not in storages:
                if (room := room - count * dtype.itemsize) < 0:
                    raise EOFError("its tensors are larger than the file")
                storages[key] = torch.zeros(count, dtype=dtype)
            return storages[key].narrow(0, *view[1:]) if view else storages[key]

    *_, checkpoint, keys = (Unpickler(file, encoding="latin-1").load() for _ in range(5))
    if sorted(keys) != sorted(storages):
        raise ValueError("it lacks the values of some tensors")
    for flat in map(storages.__getitem__, keys):
        count, values = int.from_bytes(file.read(8), "little"), flat.view(torch.uint8).numpy()
        if count != len(flat) or file.readinto(values) != len(values):  # type: ignore[attr-defined]
            raise EOFError("a tensor ends early")
    return checkpoint
