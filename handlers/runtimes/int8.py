"""Quantises an ONNX model's convolutions to int8, calibrated on a real photo."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..fit.tensors import to_tensor
from ..loading.network import Network
from ..samples import PORTRAIT, sample


def quantised(model: bytes, network: Network) -> bytes:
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
