"""ONNX files on ONNX Runtime: on a GPU if onnxruntime-gpu is installed."""

from __future__ import annotations

import json
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ..core.tensors import BYTES, Tensors, TensorSpec, shape_of
from ..devices.openmp import flushing_denormals
from ..errors import ModelError
from ..host import telemetry
from .interface import Backend

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_TYPES = {"float": "float32", "double": "float64", "string": "object"}


def session_options(threads: int) -> Any:
    telemetry.switch_off()
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    # Its arena and its plans grow with every new size. malloc reuses memory without that.
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    # Its threads would otherwise spin on while the reply is encoded.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    return options


class OnnxBackend(Backend):
    name = module = package = "onnxruntime"
    extra = "onnx"
    names_missing_operator = (
        r"implementation for (\w+)|([\w.:]+)\(-?\d+\) is not a registered|"
        r"No Op registered for (\w+)"
    )
    _session: Any
    _running: Any = None

    def open(self) -> None:
        self._start(session_options(self.threads))
        self.metadata = self._session.get_modelmeta().custom_metadata_map
        self.inputs = [_spec(info) for info in self._session.get_inputs()]
        outputs = self._session.get_outputs()  # scikit-learn's exports add a list of maps
        self.outputs = [_spec(info) for info in outputs if info.type.startswith("tensor")]
        if not self.outputs:
            raise ModelError("none of its outputs is a plain tensor")
        if _CUDA in self._session.get_providers() and self.device == "cpu":
            self.device = f"cuda:{self.gpu}"
            with suppress(Exception):  # made-up inputs may not suit the model
                if left := self.operators_on_cpu():
                    self.warnings.append(f"These operators run on the CPU: {', '.join(left)}.")

    def run(self, tensors: Tensors) -> Tensors:
        import onnxruntime

        self._running = running = onnxruntime.RunOptions()
        running.log_severity_level = 4
        as_text = np.vectorize(lambda item: item.decode("utf-8"), [BYTES])
        feeds = {k: as_text(v) if v.dtype == BYTES else v for k, v in tensors.items()}
        results = self._session.run([spec.name for spec in self.outputs], feeds, running)
        return {spec.name: array for spec, array in zip(self.outputs, results, strict=True)}

    def abort(self) -> None:
        if self._running:
            self._running.terminate = True

    def operators_on_cpu(self) -> list[str]:
        """Only a profile says where ONNX Runtime has put each one."""
        sample = self.sample_run[0]
        plain, options = self._session, session_options(self.threads)
        with tempfile.TemporaryDirectory() as folder:
            options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
            try:
                self._start(options)
                self.run(sample)
                events = json.loads(Path(self._session.end_profiling()).read_bytes())
            finally:
                self._session = plain
        nodes = (event.get("args", {}) for event in events)
        return sorted({node["op_name"] for node in nodes if node.get("provider") == _CPU})

    def _start(self, options: Any) -> None:
        import onnxruntime

        on_gpu = self.gpu is not None and _CUDA in onnxruntime.get_available_providers()
        providers = [(_CUDA, {"device_id": self.gpu}), _CPU] if on_gpu else [_CPU]
        with flushing_denormals():  # or this thread would flush them for good
            self._session = onnxruntime.InferenceSession(
                self.export or str(self.path), options, providers
            )


def _spec(info: Any) -> TensorSpec:
    kind = info.type.removeprefix("tensor(").removesuffix(")")
    try:
        dtype = np.dtype(_TYPES.get(kind, kind))
    except (TypeError, ValueError, SyntaxError):
        raise ModelError(f"{info.name!r} is a {info.type}, not a plain tensor") from None
    # A scalar and an unknown rank both show as no sides.
    return TensorSpec(info.name, dtype, shape_of(info.shape) or None)
