"""A transformers or timm model as a backend: on our kernels where they agree with torch and win."""

from __future__ import annotations

import logging
import math
import threading
import timeit
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backends.interface import Backend
from ..compiler.graph import Unsupported
from ..core.settings import Settings
from ..core.tensors import Array, Tensors, TensorSpec
from ..core.traits import Traits
from ..devices.device import CPU
from ..errors import Cancelled, ModelError, SettingsError, summarise
from ..execute.tensors import Packed, TensorExecutable
from ..images.picture import Picture
from ..loading.network import ImageOnly, Network
from ..loading.pretrained import PIXELS, Pretrained
from ..loading.source import Source
from ..samples import COFFEE, PORTRAIT, sample
from ..targets.cpu.target import CpuTarget
from ..targets.interface import Unavailable, has_hardware_for

logger = logging.getLogger("pixserve")

_MOST_ERROR = 2e-3
"""As a share of an output's largest value. On logits up to 10, it moves a score by under 0.01."""
_CLEARLY_SLOWER = 1.5
_SMALL_PIXELS = 512 * 512
"""The layers of such a pass are so brief that a team's threads spend much of it waiting."""
_BY_THE_LIBRARY = (
    *("range", "mean", "std", "channels", "input_size"),
    *("input_fit", "crop_pct", "pad_level", "interpolation"),
)


class PretrainedBackend(Backend):
    name = module = package = extra = "torch"

    def __init__(
        self, source: Source, settings: Settings, threads: int, device: torch.device
    ) -> None:
        if settings.runtime not in {"auto", "native", "torch"} or (
            settings.precision not in {"auto", *CpuTarget.precisions}
        ):
            raise SettingsError(
                "A transformers model that makes no pictures runs on `native` in fp32 or int16, "
                "or on `torch` in fp32. Leave `runtime` and `precision` at auto."
            )
        self._source, self._settings, self._aborted = source, settings, threading.Event()
        self._kernels: TensorExecutable | None = None
        super().__init__(source.weights, "torch", threads)
        self.network, self.device = Pretrained(source.weights, settings, device), str(device)
        self.warnings += settings.without_effect(_BY_THE_LIBRARY, "its library prepares photos")
        self.warnings += settings.without_effect(["model_args"], "its config.json describes it")
        try:
            photos = Picture(sample(PORTRAIT, 320, 320)), Picture(sample(COFFEE, 256, 384))
            samples = list(map(self.network.features, photos))
            expected = list(map(self.compute, samples))
        except Exception as error:
            raise ModelError(
                f"{self.network.name} fails on a sample photo: {summarise(error).rstrip('.')}. "
                "If it needs more than a photo, serve it with a `--script`."
            ) from error
        if all(each.keys() == {PIXELS} for each in samples):
            self.prepare = lambda photo: self.network.features(photo)[PIXELS].numpy()
        self._choose(samples, expected)
        self.inputs = _specs([{PIXELS: each[PIXELS]} for each in samples])
        self.outputs = _specs(expected := list(map(self._finished, expected)))
        self.sample_run = {PIXELS: samples[0][PIXELS].numpy()}, _arrays(expected[0])
        sides = self.inputs[0].shape[-2:] if self.inputs[0].shape else [None]
        if self._kernels and math.prod(side or math.inf for side in sides) <= _SMALL_PIXELS:
            self.run_aside = self._on_kernels

    def open(self) -> None:
        torch.set_num_threads(self.threads)
        if self._kernels:
            self._kernels = self._compiled(self._kernels.target.precision)

    @property
    def label(self) -> str:
        return self._kernels.target.label if self._kernels else super().label

    def run(self, tensors: Tensors) -> Tensors:
        return _arrays(self._finished(self.compute({PIXELS: torch.tensor(tensors[PIXELS])})))

    def abort(self) -> None:
        self._aborted.set()

    @torch.inference_mode()
    def compute(self, features: Mapping[str, Any]) -> dict[str, Tensor]:
        """The network's outputs, on the CPU."""
        self._aborted.clear()
        if self._kernels and features.keys() == {PIXELS}:
            with suppress(Unsupported):  # at this size
                rows = [self._kernels(row, self._checkpoint) for row in features[PIXELS].split(1)]
                return {name: torch.cat([row[name] for row in rows]) for name in rows[0]}
        moved = {k: v.to(self.device) if isinstance(v, Tensor) else v for k, v in features.items()}
        return {name: each.cpu() for name, each in self.network(**moved).items()}

    @torch.inference_mode()
    def _on_kernels(self, tensors: Tensors) -> Tensors:
        assert self._kernels
        return _arrays(self._finished(self._kernels(torch.tensor(tensors[PIXELS]), lambda: None)))

    def _finished(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        is_classifier = self.network.task == "labels"
        return {"scores": self.network.scores(outputs["logits"])} if is_classifier else outputs

    def _checkpoint(self) -> None:
        if self._aborted.is_set():
            raise Cancelled("The work was cancelled before it finished. Send it again.")

    def _choose(self, samples: list[dict[str, Tensor]], expected: list[dict[str, Tensor]]) -> None:
        runtime, precision = self._settings.runtime, self._settings.precision
        is_named, reasons = runtime == "native" or precision == "int16", []
        # A detector's queries compete for objects, so a small error may change which one wins.
        usual = ["fp32"] if self.network.task == "objects" else ["int16", "fp32"]
        for each in [] if runtime == "torch" else usual if precision == "auto" else [precision]:
            try:
                kernels = self._admitted(each, samples, expected)
                own = partial(kernels, samples[-1][PIXELS], self._checkpoint)
                in_torch = partial(self.compute, samples[-1])
                if not is_named and _seconds(own) > _CLEARLY_SLOWER * _seconds(in_torch):
                    raise Unavailable("is slower than torch")
            except Exception as error:
                reasons.append(f"native {each}: {summarise(error)}")
            else:
                self._kernels, self.name = kernels, CpuTarget.name  # type: ignore[misc]
                break
        why = "; ".join(reasons)
        if is_named and not self._kernels:
            raise ModelError(
                f"runtime={runtime} with precision={precision} cannot run {self.network.name} "
                f"({why or 'torch has no int16'}). Leave both at `auto`."
            )
        logger.info("%s runs with %s. %s", self.network.name, self.label, why)

    def _admitted(
        self, precision: str, samples: list[dict[str, Tensor]], expected: list[dict[str, Tensor]]
    ) -> TensorExecutable:
        if self.network.device != CPU or not has_hardware_for(precision, CPU):
            raise Unavailable(f"does not run on {self.device} here")
        if reason := CpuTarget.missing():
            raise Unavailable(reason)
        if not self.prepare:
            raise Unavailable("takes only pixels, and the processor gives more")
        kernels = self._compiled(precision)
        for features, outputs in zip(samples, expected, strict=True):
            for name, made in kernels(features[PIXELS], self._checkpoint).items():
                error = (made - outputs[name]).abs().max()
                if not error <= _MOST_ERROR * outputs[name].abs().max():
                    raise Unavailable(f"its {name} are up to {error:.2g} from torch's")
        return kernels

    def _compiled(self, precision: str) -> TensorExecutable:
        packed, name = Packed(self.network), self.network.name
        network = Network(
            ImageOnly(packed), name, Traits("0..1"), CPU, self._source, self._settings
        )
        return TensorExecutable(CpuTarget(network, precision, self.threads), packed)


def _seconds(run: Any) -> float:
    return timeit.timeit(run, number=1)


def _arrays(tensors: Mapping[str, Tensor]) -> Tensors:
    return {name: each.numpy() for name, each in tensors.items()}


def _specs(samples: list[dict[str, Tensor]]) -> list[TensorSpec]:
    """If the samples differ in a tensor's last two sides, both are free."""

    def spec(name: str, first: Array, second: Array) -> TensorSpec:
        sides = [a if a == b else None for a, b in zip(first.shape, second.shape, strict=True)]
        sides[-2:] = [None, None] if None in sides[-2:] and first.ndim > 3 else sides[-2:]
        return TensorSpec(name, np.dtype(first.dtype), (None, *sides[1:]))

    first, second = map(_arrays, samples)
    return [spec(name, first[name], second[name]) for name in first]
