"""Exports a network to ONNX with a free height and width, and caches the result."""

from __future__ import annotations

import hashlib
import io
import os
import warnings
from contextlib import redirect_stdout, suppress

import torch

from ..atomic import write_atomically
from ..errors import FileError
from ..fit.tensors import to_tensor
from ..loading.network import Network
from ..machine.cache import cache_folder
from ..samples import PORTRAIT, sample

_DIGEST_BYTES = 32


def onnx_model(network: Network) -> bytes:
    path = cache_folder() / "onnx" / f"{network.fingerprint}.cache"
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    model = _export(network)
    with suppress(FileError), write_atomically(path) as file:
        file.write(hashlib.sha256(model).digest() + model)
    return model


def _export(network: Network) -> bytes:
    traits = network.traits
    # The fidelity check uses other sizes, so it catches this one if it gets baked in.
    size = traits.fixed_size or traits.padded(56, 72)
    example = to_tensor(sample(PORTRAIT, *size), traits.range, network.device).contiguous()
    free = {} if traits.fixed_size else {0: "batch", 2: "height", 3: "width"}
    inner = network.module.inner
    module = inner if isinstance(inner, torch.jit.ScriptModule) else network.module
    model = io.BytesIO()
    with warnings.catch_warnings(), open(os.devnull, "w") as quiet, redirect_stdout(quiet):  # noqa: PTH123
        warnings.simplefilter("ignore")
        # The tracing exporter takes a second; the newer one takes ten and another package.
        torch.onnx.export(
            module,
            (example,),
            model,  # type: ignore[arg-type]
            input_names=["image"],
            dynamic_axes={"image": free},
            opset_version=17,
            dynamo=False,
        )
    return model.getvalue()
