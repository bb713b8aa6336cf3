"""A CUDA device that computes on the CPU, refuses what a real one would, and counts transfers."""

from contextlib import ExitStack, nullcontext
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

CUDA, CPU = torch.device("cuda:0"), torch.device("cpu")
_FEW_NUMBERS = 256
"""Transfers up to this size, such as of a colour or a parameter, are not counted."""
_WITH_UINT16 = {"__get__", "__len__", "to", "cpu", "float", "int", "copy_", "view", "cat", "clone"}
_WITH_UINT16 |= {"__getitem__", "__setitem__", "narrow", "split", "unbind", "permute", "dim"}
_WITH_UINT16 |= {"contiguous", "new_empty", "pin_memory", "numpy", "size", "numel"}
"""torch has few kernels for that type."""


def is_on_gpu(value):
    return getattr(value, "_is_on_fake_gpu", False)


def mark(value):
    for leaf in pytree.tree_leaves(value):
        if isinstance(leaf, Tensor):
            leaf._is_on_fake_gpu = True
    return value


class FakeCuda(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.uploads, self.downloads = [], []
        """The shape of each."""

    def __enter__(self):
        self._driver = ExitStack()
        calls = dict.fromkeys(["Event", "current_stream", "synchronize"], mock.DEFAULT)
        self._driver.enter_context(mock.patch.multiple(torch.cuda, device=nullcontext, **calls))
        return super().__enter__()

    def __exit__(self, *error):
        self._driver.close()
        return super().__exit__(*error)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        tensors = [t for t in pytree.tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
        is_here = any(map(is_on_gpu, tensors))
        if name == "__get__" and is_here:
            facts = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            if function.__self__.__name__ in facts:
                return facts[function.__self__.__name__]
        if any(t.dtype == torch.uint16 for t in tensors):
            assert name in _WITH_UINT16, f"{name} takes no uint16"
            indices = pytree.tree_leaves(args[1]) if name.endswith("item__") else []
            assert not any(isinstance(i, Tensor) for i in indices), "uint16 cannot be indexed"
        if name == "pin_memory":
            assert not is_here
            return args[0]
        if name in {"to", "cpu"}:
            return self._to(args[0], CPU) if name == "cpu" else self._to(*args, **kwargs)
        if name in {"copy_", "__setitem__"}:
            if isinstance(source := args[1 if name == "copy_" else 2], Tensor):
                self._count(source, is_on_gpu(args[0]))
            return function(*args, **kwargs)
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type == "cuda":
            made = function(*args, **kwargs | {"device": CPU})
            self._count(made, name in {"tensor", "as_tensor"})
            return mark(made)
        if not is_here:
            return function(*args, **kwargs)
        assert name not in {"numpy", "__array__"}, "a GPU's tensor is no array"
        strangers = [t for t in tensors[: 1 if name == "__getitem__" else None] if t.ndim]
        assert all(map(is_on_gpu, strangers)), f"{name} got tensors on two devices"
        return mark(function(*args, **kwargs))

    def _to(self, tensor, *args, **kwargs):
        places = [each for each in args if isinstance(each, torch.device | str)]
        place = kwargs.pop("device", None) or next(iter(places), None)
        to_gpu = torch.device(place).type == "cuda" if place else is_on_gpu(tensor)
        kwargs["copy"] = kwargs.get("copy") or to_gpu != is_on_gpu(tensor)
        self._count(tensor, to_gpu)
        result = tensor.to(*(each for each in args if each not in places), **kwargs)
        return mark(result) if to_gpu else result

    def _count(self, tensor, to_gpu):
        if to_gpu != is_on_gpu(tensor) and tensor.numel() > _FEW_NUMBERS:
            (self.uploads if to_gpu else self.downloads).append(tuple(tensor.shape))


def move_to_gpu(model):
    """Each generator in a model that was loaded on the CPU, with `runtime=torch`."""
    for link in getattr(model, "_links", ()):
        move_to_gpu(link.model)
    if inner := getattr(model, "inner", None):
        move_to_gpu(inner)
    if hasattr(network := getattr(model, "network", None), "module"):
        object.__setattr__(network, "device", CUDA)
        mark([*network.module.parameters(), *network.module.buffers()])
