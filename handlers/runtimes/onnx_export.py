"""Exports a network to ONNX for any size or for one, and quantises an export to int8."""

from __future__ import annotations

import hashlib
import io
import linecache
import logging
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..backends import torchscript
from ..backends.onnx_runtime import OnnxBackend, session_options
from ..devices.dispatch import Watching
from ..devices.openmp import flushing_denormals
from ..errors import FileError
from ..host import telemetry
from ..host.files import cache_folder, report_damage, write_atomically
from ..images.tensors import to_tensor
from ..loading.network import Network
from ..samples import PORTRAIT, sample
from ..targets.interface import Unavailable

_DIGEST_BYTES = 32
_MOST_FOLDED_PIXELS = 2**15
"""Constants such as attention masks grow with the picture, and an export holds 2 GB at most."""
_TO_PYTHON = {
    getattr(Tensor, name)
    for name in ("__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy")
}
_FROZEN = ("Converting a tensor to", "Using len to get tensor shape", "Iterating over a tensor")
"""How torch warns that a trace has turned something into a constant."""
_latest = WeakKeyDictionary[Network, dict[torch.Size, bytes]]()


def for_any_size(network: Network) -> bytes | None:
    """None if the network's Python depends on the image's size, so that each size needs its own."""
    path = cache_folder() / "onnx" / f"{network.fingerprint}.cache"
    with suppress(OSError):
        digest, model = (stored := path.read_bytes())[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if hashlib.sha256(model).digest() == digest:
            return model or None
    report_damage(path)
    traits = network.traits
    _refuse_reading_pixels(network, image := example(network))
    try:
        free = {} if traits.fixed_size else {0: "batch", 2: "height", 3: "width"}
        if free:
            _refuse_rounding(network, image)
        model = _export(network, image, free)
        if free and OnnxBackend.is_installed():
            _require_same_shape(network, model, example(network, 91, 67))
    except Exception:  # if an operator is at fault, the export for one size will say so
        if traits.fixed_size:
            raise
        model = b""
    with suppress(FileError), write_atomically(path) as file:
        file.write(hashlib.sha256(model).digest() + model)
    return model or None


def for_one_size(network: Network, images: Tensor) -> bytes:
    """The latest two are kept with the network, since each backend is timed at two sizes."""
    if images.shape not in (exports := _latest.setdefault(network, {})):
        if len(exports) > 1:
            del exports[next(iter(exports))]
        with torch.inference_mode(False), torch.no_grad():
            plain = images.clone(memory_format=torch.contiguous_format)
            model = _export(network, plain, {})
        is_small = images[:, 0].numel() <= _MOST_FOLDED_PIXELS
        exports[images.shape] = _folded(model) if is_small else model
    return exports[images.shape]


def _folded(model: bytes) -> bytes:
    """With its constants worked out once, which every engine that opens it would do again."""
    with suppress(Exception), tempfile.TemporaryDirectory() as folder:
        options = session_options(1)
        import onnxruntime

        # Higher levels would add operators that only ONNX Runtime has.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(path := Path(folder, "folded.onnx"))
        with flushing_denormals():  # or this thread would flush them for good
            onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        return path.read_bytes()
    return model  # an engine that fails on it says why


def example(network: Network, height: int = 56, width: int = 72) -> Tensor:
    traits = network.traits
    size = traits.fixed_size or traits.padded(height, width)
    return to_tensor(sample(PORTRAIT, *size), traits.range, network.device).contiguous()


def _export(network: Network, image: Tensor, free: dict[int, str]) -> bytes:
    inner = network.module.inner
    module = inner if isinstance(inner, torch.jit.ScriptModule) else network.module
    model = io.BytesIO()

    def on_warning(message: object, kind: type, file: str, line: int, *_: object) -> None:
        # A trace keeps only the path that its example took. Stopping at once saves seconds.
        if free and str(message).startswith(_FROZEN):
            _refuse(file, line)

    with warnings.catch_warnings(), _printing_nothing():
        warnings.simplefilter("always")
        warnings.showwarning = on_warning  # type: ignore[assignment]
        # The tracing exporter takes a second; the newer one takes ten and another package.
        torch.onnx.export(
            module,
            (image,),
            model,  # type: ignore[arg-type]
            input_names=["image"],
            dynamic_axes={"image": free},
            opset_version=17,
            dynamo=False,
        )
    return model.getvalue()


@contextmanager
def _printing_nothing() -> Iterator[None]:
    """When an export fails, torch logs the whole graph to the process's stdout, past Python's."""
    # Every export turns that log on. If torch drops this private switch, it drops the log too.
    bindings, name = vars(torch._C), "_jit_set_onnx_log_enabled"
    switch, bindings[name] = bindings.get(name), lambda _: None
    if switch:
        switch(False)
    try:
        with redirect_stdout(io.StringIO()):
            yield
    finally:
        bindings[name] = switch


def _require_same_shape(network: Network, model: bytes, image: Tensor) -> None:
    """A size can also be baked in without a warning."""
    backend = OnnxBackend(network.source.weights, "onnx", 1, None, model)
    (result, *_), scale = backend.run({"image": image.numpy()}).values(), network.traits.scale
    if result.shape[2:] != (scale * image.shape[2], scale * image.shape[3]):
        raise Unavailable("its export has a size baked in")


def _refuse_rounding(network: Network, image: Tensor) -> None:
    """ONNX scales a length in fp32 and torch in fp64, so 0.7 of 90 is 63 there and 62 here."""

    def watch(name: str, arguments: tuple[Any, ...]) -> None:
        factors = [each for each in arguments if isinstance(each, float)]
        if "upsample" in name and any(float(np.float32(each)) != each for each in factors):
            raise Unavailable("it resizes by a factor that ONNX rounds otherwise")

    with torch.no_grad(), torchscript.unoptimised(), Watching(watch):
        network.module(image.clone())


def _refuse_reading_pixels(network: Network, image: Tensor) -> None:
    """Outside a trace sizes are plain numbers, so any tensor but a weight that becomes one may
    depend on pixels.
    """

    class Watch(TorchFunctionMode):
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if func in _TO_PYTHON and not isinstance(args[0], torch.nn.Parameter):
                caller = sys._getframe(1)
                _refuse(caller.f_code.co_filename, caller.f_lineno)
            return func(*args, **(kwargs or {}))

    with torch.no_grad(), Watch():
        network.module(image.clone())


def _refuse(file: str, line: int) -> None:
    trusted = (Path(torch.__file__).parent, Path(__file__).parents[1])
    is_harmless = linecache.getline(file, line).strip().startswith("assert")
    if not is_harmless and not any(map(Path(file).is_relative_to, trusted)):
        raise Unavailable(
            f"{Path(file).name} line {line} depends on the image in Python, "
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
