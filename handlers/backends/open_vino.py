"""OpenVINO on the CPU. It reads its own IR, ONNX, TFLite, and a SavedModel without TensorFlow."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ..core.tensors import BYTES, Tensors, TensorSpec, shape_of
from ..host import telemetry
from .interface import Backend
from .lite_rt import read_specs

_FRONT_ENDS = {"onnx": "onnx", "tflite": "tflite", "saved_model": "tf"}
_PRECISION_HINTS = {"fp32": "f32", "bf16": "bf16", "fp16": "f16"}


class OpenVinoBackend(Backend):
    name = module = package = extra = "openvino"
    names_missing_operator = (
        r"No conversion rule found for operations: (.+)|No translator found for (\w+)|"
        r"Unsupported operation of type: (\w+)|Cannot create (\w+) layer"
    )

    def open(self) -> None:
        telemetry.switch_off()
        import openvino

        core = openvino.Core()
        options = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": self.threads,
            "INFERENCE_PRECISION_HINT": _PRECISION_HINTS[self.precision],
            "ENABLE_CPU_PINNING": False,  # or every worker would take the same cores
        }
        model = self._read(core)
        if model.has_rt_info("framework"):  # an IR keeps the metadata of the ONNX file behind it
            entries = model.get_rt_info("framework").astype(dict)
            self.metadata = {key: str(entry.value) for key, entry in entries.items()}
        self._model = core.compile_model(model, "CPU", options)
        self._request = self._model.create_infer_request()
        self.inputs = [_spec(spec, f"input_{i}") for i, spec in enumerate(self._model.inputs)]
        self.outputs = [_spec(spec, f"output_{i}") for i, spec in enumerate(self._model.outputs)]
        if self.kind == "tflite":  # OpenVINO does not say how a spec is quantised
            self.inputs, self.outputs = (
                [replace(known, shape=ours.shape) for known, ours in zip(*pair, strict=True)]
                for pair in zip(read_specs(self.path), (self.inputs, self.outputs), strict=True)
            )

    def run(self, tensors: Tensors) -> Tensors:
        arrays = (tensors[spec.name] for spec in self.inputs)
        inputs = [a.astype(bytes) if a.dtype == BYTES else a for a in arrays]
        results = self._request.infer(inputs, share_inputs=True)
        return {spec.name: results[index] for index, spec in enumerate(self.outputs)}

    @property
    def may_keep_state(self) -> bool:
        return bool(self._request.query_state())

    def abort(self) -> None:
        self._request.cancel()

    def release_memory(self) -> None:
        self._model.release_memory()

    def _read(self, core: Any) -> Any:
        if self.export:
            return core.read_model(self.export)
        if self.kind == "openvino":
            weights = self.path.with_suffix(".bin")
            return core.read_model(self.path, weights if weights.is_file() else "")
        from openvino.frontend import FrontEndManager

        # Not `read_model`, which goes by the file's suffix.
        self._front_end = FrontEndManager().load_by_framework(_FRONT_ENDS[self.kind])
        return self._front_end.convert(self._front_end.load(str(self.path)))


def _spec(spec: Any, unnamed: str) -> TensorSpec:
    # Beside a signature's name for a tensor there are the graph's own, such as "Identity:0".
    name = min(sorted(spec.get_names()), key=lambda name: ":" in name, default=unnamed)
    shape, kind = spec.get_partial_shape(), spec.get_element_type()
    dtype = BYTES if kind.get_type_name() == "string" else np.dtype(kind.to_dtype())
    if shape.rank.is_dynamic:
        return TensorSpec(name, dtype)
    return TensorSpec(
        name, dtype, shape_of(side.get_length() if side.is_static else -1 for side in shape)
    )
