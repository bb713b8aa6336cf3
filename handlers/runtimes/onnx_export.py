"""Exports a network to ONNX with a free height and width, and caches the result."""

from __future__ import annotations

import hashlib
import io
import linecache
import warnings
from contextlib import redirect_stdout, suppress
from pathlib import Path

import torch

from ..atomic import write_atomically
from ..errors import FileError
from ..fit.tensors import to_tensor
from ..loading.network import Network
from ..machine.cache import cache_folder, report_damage
from ..samples import PORTRAIT, sample
from .interface import Unavailable

_DIGEST_BYTES = 32


def onnx_model(network: Network) -> bytes:
    path = cache_folder() / "onnx" / f"{network.fingerprint}.cache"
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    report_damage(path)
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
    with warnings.catch_warnings(record=True) as caught, redirect_stdout(io.StringIO()):
        warnings.simplefilter("always")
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
    _refuse_frozen_branches(caught)
    return model.getvalue()


def _refuse_frozen_branches(caught: list[warnings.WarningMessage]) -> None:
    """A trace keeps only the path that its example took, which two samples may never leave."""
    trusted = (Path(torch.__file__).parent, Path(__file__).parents[1])
    for warning in caught:
        place = Path(warning.filename)
        frozen = str(warning.message).startswith("Converting a tensor to")
        harmless = linecache.getline(warning.filename, warning.lineno).strip().startswith("assert")
        if frozen and not harmless and not any(map(place.is_relative_to, trusted)):
            raise Unavailable(
                f"{place.name} line {warning.lineno} depends on the image in Python, "
                "which an ONNX export would freeze"
            )
