"""Exports a network to ONNX with a free height and width, caches it, and quantises it to int8."""

from __future__ import annotations

import hashlib
import io
import linecache
import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..core import telemetry
from ..core.files import cache_folder, report_damage, write_atomically
from ..errors import FileError
from ..images.tensors import to_tensor
from ..loading.network import Network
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


def quantised(model: bytes, network: Network) -> bytes:
    telemetry.switch_off()
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        feeds = _feeds(network)

        def get_next(self) -> dict[str, Any] | None:
            return next(self.feeds, None)

    with tempfile.TemporaryDirectory() as folder:
        plain, small = Path(folder, "plain.onnx"), Path(folder, "int8.onnx")
        plain.write_bytes(model)
        earlier = logging.root.manager.disable
        logging.disable(logging.WARNING)  # it gives advice through the root logger
        try:
            quantization.quantize_static(
                plain,
                small,
                Reader(),
                op_types_to_quantize=["Conv"],
                per_channel=True,
                reduce_range=True,  # without VNNI, full-range products saturate
                activation_type=quantization.QuantType.QUInt8,
            )
        finally:
            logging.disable(earlier)
        return small.read_bytes()


def _feeds(network: Network) -> Iterator[dict[str, Any]]:
    """Variations of one sample. The loss is also measured on the other, which this never sees."""
    traits = network.traits
    photo = sample(PORTRAIT, *(traits.fixed_size or traits.padded(160, 160)))
    for shift in range(3):
        turned = np.roll(photo, shift, axis=2)
        for pixels in (turned, 255 - turned[::-1]):
            yield {"image": to_tensor(pixels, traits.range, network.device).contiguous().numpy()}
