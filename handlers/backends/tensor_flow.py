"""A SavedModel on TensorFlow itself, for the operators that OpenVINO lacks."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

import numpy as np

from ..core.tensors import Tensors, TensorSpec, shape_of
from ..errors import ModelError
from .interface import Backend


class TensorFlowBackend(Backend):
    name = module = package = extra = "tensorflow"
    names_missing_operator = r"Op type not registered '(\w+)'|support Op '(\w+)'"

    def open(self) -> None:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
        os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
        import tensorflow as tf

        gpus = tf.config.list_physical_devices("GPU")
        ours = [] if self.gpu is None else gpus[self.gpu : self.gpu + 1]
        with suppress(RuntimeError):  # these are fixed once TensorFlow has started
            tf.config.set_visible_devices(ours, "GPU")
            tf.config.threading.set_intra_op_parallelism_threads(self.threads)
            tf.config.threading.set_inter_op_parallelism_threads(1)
        self.device = f"cuda:{self.gpu}" if ours else "cpu"
        self._constant = tf.constant
        self._loaded = tf.saved_model.load(str(self.path))  # it owns the variables
        signatures = self._loaded.signatures
        if "serving_default" not in signatures and len(signatures) != 1:
            raise ModelError(
                f"it has no signature serving_default (only {', '.join(signatures) or 'none'})"
            )
        self._function = signatures.get("serving_default") or next(iter(signatures.values()))
        self.inputs = _specs(self._function.structured_input_signature[1])
        self.outputs = _specs(self._function.structured_outputs)

    def use_threads(self, threads: int) -> None:
        """TensorFlow keeps the number that it started with."""

    def run(self, tensors: Tensors) -> Tensors:
        results = self._function(**{name: self._constant(a) for name, a in tensors.items()})
        return {name: tensor.numpy() for name, tensor in results.items()}


def _specs(specs: dict[str, Any]) -> list[TensorSpec]:
    return [
        TensorSpec(
            name,
            np.dtype(spec.dtype.as_numpy_dtype),
            None if spec.shape.rank is None else shape_of(spec.shape.as_list()),
        )
        for name, spec in sorted(specs.items())
    ]
