"""A model that gives tensors or, with labels, the best classes."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..backends.formats import EXPORTED
from ..backends.interface import Backend
from ..core.model import Call, Control, Field, Kind, Options, Signature, Values
from ..core.settings import Settings
from ..core.steps import Steps
from ..core.tensors import UNNAMED, Array, Tensors, bytes_array
from ..devices.openmp import on_this_thread
from ..errors import BadRequest, ModelError, SettingsError, summarise
from ..host import machine
from ..images.layout import ImageSpec
from ..images.picture import Picture
from ..images.reading import ImageLike
from ..loading.outputs import choose_output
from ..loading.preprocessor import read_fitting
from ..loading.source import Source
from ..samples import PORTRAIT
from ..tuning.benchmark import time_backends
from ..wire.dialects.tf_serving import answer
from .base import BatchedModel, attempt
from .classifier import Ranking
from .files import call_for
from .fitting import FITTING, Fitting
from .labels import labels_of
from .photo_input import PhotoInput, check_mean_and_std, needs_one_photo
from .scaling import UNIT, Scaling

logger = logging.getLogger("pixserve")

_USUAL_SIDE = 224
_BATCH_BYTES = 64 * 2**20
"""The most input that several callers' requests are joined into."""


class _Outputs(dict[str, Array]):
    """Those of a call that was computed while it was prepared."""


class TensorModel(BatchedModel):
    def __init__(self, backend: Backend, source: Source, settings: Settings) -> None:
        super().__init__(source, settings)
        self.backend, self.threads, specs = backend, backend.threads, backend.inputs
        self.image = ImageSpec.of(specs[0]) if len(specs) == 1 else None
        """The input that a photo can fill, if there is one."""
        check_mean_and_std(backend, self.image, settings)
        self._photo = self.image and PhotoInput(backend, self.image, settings, _USUAL_SIDE)
        self._outputs = backend.outputs
        if settings.output is not None:
            names = [spec.name for spec in backend.outputs]
            chosen = choose_output(names, names, settings)
            self._outputs = [spec for spec in backend.outputs if spec.name == chosen]
        self.ranking: Ranking | None = None
        self.signature = self._signature()
        self.ranking = self._ranking()  # which runs a sample through the signature above
        self.signature = self._signature()
        # Any other outputs may be a map, which must lie over the whole photo.
        is_of_the_whole = self.ranking or settings.task == "embedding"
        self._fit = Fitting.of(
            settings, read_fitting(backend.path) if is_of_the_whole else Settings()
        )
        if self._photo and not backend.prepare:
            self._find_scaling(self._photo)
        for warning in self.warnings():
            logger.warning("%s", warning)

    def __call__(self, image: ImageLike, frames: str | None = None) -> list[Any] | Tensors:
        """Returns a photo's best classes, its objects or its embedding, or else the outputs."""
        outputs = self.complete(call_for(self, image, options=Options(frames=frames)))
        if not (self.ranking or self.signature.task):
            return outputs
        (found,) = answer(outputs, self.signature).values()
        return found

    def infer(self, tensors: Mapping[str, ArrayLike] | ArrayLike) -> Tensors:
        """Takes arrays by name, or one array, and returns the outputs by name."""
        named = tensors if isinstance(tensors, Mapping) else {UNNAMED: tensors}
        arrays = {name: np.asarray(given) for name, given in named.items()}
        texts = {
            k: bytes_array(a.flat, a.shape) for k, a in arrays.items() if a.dtype.kind in "OSU"
        }
        return self.complete(Call(arrays | texts))

    def follow(self, reader: BatchedModel) -> None:
        """Takes the range of the network that its outputs are made for, if it shows none itself."""
        if self._photo and not (self._photo.scaling or self.backend.prepare):
            if not (known := reader.describe().get("range")):
                raise SettingsError(self._photo.question)
            self._photo.scaling = Scaling(known)

    @property
    def passes_at_once(self) -> int:  # type: ignore[override]
        return self.threads if self.backend.run_aside else 1

    def prepare(self, call: Call, under_way: int) -> None:
        """To resize a photo can take longer than the network does."""
        with on_this_thread():
            call.prepared = feeds = attempt(call, "decode", self._feeds, call)
            is_ready = _photo_in(call) is not None and not isinstance(feeds, BaseException)
            if is_ready and self.backend.run_aside and 1 < self.threads <= under_way:
                with suppress(Exception), call.usage.timing("inference"):  # `run` meets it again
                    call.prepared = _Outputs(self.backend.run_aside(feeds))

    def share_machine(self, workers: int) -> None:
        self.backend.use_threads(self.settings.threads or machine.threads_per_worker(workers))
        self.threads = self.backend.threads

    def benchmark(self, side: int) -> dict[str, Any]:
        return time_backends(self.backend, self.settings)

    def warnings(self) -> list[str]:
        found, idle = list(self.backend.warnings), self.settings.without_effect
        unused = ["output_range", "memory_mb", "tune_seconds", "inputs"]
        found += idle(unused, "the model makes no pictures")
        if self.backend.kind in EXPORTED:
            found += idle(["align_corners", "model_args"], "the model is served as it was exported")
        if not self.ranking:
            found += idle(["top_k"], "the model has no labels")
        if not self.image:
            found += idle(["range", "channels", "max_side", *FITTING], "the model takes no photo")
        elif self.image.size not in {None, self.settings.input_height_and_width}:
            found += idle(["input_size"], "the model has a size of its own")
        return found + (self._photo.warnings if self._photo else [])

    def describe(self) -> dict[str, Any]:
        backend = self.backend
        return {
            "task": self.signature.task or ("classes" if self.ranking else "tensors"),
            "takes_photos": bool(self.image),
            "inputs": list(map(str, backend.inputs)),
            "outputs": list(map(str, backend.outputs)),
            "range": self._photo.range if self._photo else self.settings.range,
            "runtime": backend.name,
            "device": backend.device,
            "threads": backend.threads,
            "warnings": self.warnings(),
        }

    def _before(self, call: Call, control: Control) -> Tensors:
        made, call.prepared = call.prepared, None
        if isinstance(made, BaseException):
            raise made
        return self._feeds(call) if made is None else made

    def _feeds(self, call: Call) -> Tensors:
        call.notes["Runtime"] = self.backend.label
        if (photo := _photo_in(call)) is None:
            return self.backend.conform(call.inputs, call.loose)
        if isinstance(photo, bytes):
            return self.backend.conform({UNNAMED: bytes_array([photo], ())}, loose=True)
        assert self._photo
        if self.backend.prepare:
            return {self.backend.inputs[0].name: self.backend.prepare(photo)}
        if not (scaling := self._photo.scaling):
            raise BadRequest(f"{self._photo.question} Until then, send tensors.")
        return self.backend.conform(self._photo.feeds(self._values(photo), scaling))

    def _values(self, photo: Picture) -> Array:
        assert self._photo
        return self._photo.values(self._fit(photo, *self._photo.size))

    def _shape(self, tensors: Tensors) -> Hashable:
        if isinstance(tensors, _Outputs):
            return id(tensors)
        return tuple(array.shape for array in tensors.values())

    def _most_together(self, tensors: Tensors) -> int:
        if len({array.shape[:1] for array in tensors.values()}) > 1 or not self._keeps_rows_apart:
            return 1
        return max(1, _BATCH_BYTES // sum(array.nbytes for array in tensors.values()))

    def _compute(self, batch: list[Tensors], control: Control) -> Steps[list[Tensors]]:
        yield from ()  # a backend's run cannot be put aside
        if isinstance(batch[0], _Outputs):
            return batch
        with control.abortable(self.backend.abort):
            if len(batch) == 1:
                return [self.backend.answer(batch[0])]
            joined = {name: np.concatenate([each[name] for each in batch]) for name in batch[0]}
            outputs = self.backend.answer(joined)
        parts = {name: np.split(array, len(batch)) for name, array in outputs.items()}
        return [{name: parts[name][index] for name in parts} for index in range(len(batch))]

    def _after(self, call: Call, outputs: Tensors, control: Control) -> Values:
        outputs = self._chosen(outputs)
        return outputs if _photo_in(call) is None else self._of_photo(outputs)

    def _chosen(self, outputs: Tensors) -> Tensors:
        if self.settings.output is None:
            return outputs
        return {spec.name: outputs[spec.name] for spec in self._outputs}

    def _of_photo(self, outputs: Tensors) -> Tensors:
        if not self.image:
            return outputs
        rows = (self.image.copies,)  # a model with a fixed batch was given copies of the photo
        return {k: a[:1] if a.shape[:1] == rows else a[None] for k, a in outputs.items()}

    @cached_property
    def _keeps_rows_apart(self) -> bool:
        """Whether callers may share a batch. A mean over the batch would mix their answers.

        Only floats are tried, since no two made-up rows of tokens are sure to be valid and differ.
        """
        if not all(
            s.shape and s.shape[0] is None and s.dtype.kind == "f" for s in self.backend.inputs
        ):
            return False
        try:
            first, alone = self.backend.sample_run
            second = {name: (1 - array) / 3 for name, array in first.items()}
            other = self.backend(second)
            both = self.backend({k: np.concatenate([first[k], second[k]]) for k in first})
            apart = {name: np.concatenate([alone[name], other[name]]) for name in alone}
            return all(
                len(array) == 2
                and array.shape == both[name].shape
                and np.allclose(array, both[name], rtol=1e-4, atol=1e-5)
                for name, array in apart.items()
            )
        except Exception:
            return False

    def _find_scaling(self, photo: PhotoInput) -> None:
        """A model with no labels may only ever get tensors, so it asks when it gets a photo."""
        ranking = self.ranking
        photo.find_scaling(
            lambda: ranking.scaling_by_trial(photo) if ranking else None,
            self.source.is_first_version,
        )
        if self.settings.labels and not photo.scaling:
            raise SettingsError(photo.question)

    def _signature(self) -> Signature:
        kind = Kind.PICTURE if self.image else Kind.TENSOR
        inputs = tuple(Field(spec.name, kind, spec) for spec in self.backend.inputs)
        specs = {spec.name: spec.dequantised() for spec in self._outputs}
        outputs = {name: Field(name, Kind.TENSOR, spec) for name, spec in specs.items()}
        if self.ranking:
            name = self.ranking.output
            outputs[name] = Field(name, Kind.CLASSES, specs.get(name), self.ranking)
        return Signature(inputs, tuple(outputs.values()))

    def _ranking(self) -> Ranking | None:
        labels = labels_of(self.backend, self.settings)
        try:
            return (
                Ranking.of(self._sample_outputs(), labels, self.settings.top_k) if labels else None
            )
        except ModelError:
            if self.settings.labels:
                raise
            return None  # the labels in its file are for something else

    def _sample_outputs(self) -> Tensors:
        if self.backend.prepare:
            return self._chosen(self.backend.sample_run[1])
        try:
            if photo := self._photo:  # any scaling shows the outputs' shapes
                outputs = self.backend(photo.feeds(photo.sample(PORTRAIT), UNIT))
                return self._of_photo(self._chosen(outputs))
            if self.signature.takes_files:
                return self.complete(call_for(self, PORTRAIT))
            return self.backend.sample_run[1]
        except Exception as error:
            raise ModelError(
                f"The model fails on a sample: {summarise(error).rstrip('.')}. "
                "If it takes photos of one size, set `input_size`."
            ) from error


class PhotoReader(TensorModel):
    """Gives an answer of its own kind for a photo, and still takes the network's own tensors."""

    def __init__(self, backend: Backend, source: Source, settings: Settings) -> None:
        super().__init__(backend, source, settings)
        if not self._photo:
            raise needs_one_photo(backend, settings)
        if not (self._photo.scaling or backend.prepare):
            raise SettingsError(self._photo.question)

    def _ranking(self) -> Ranking | None:
        return None


def _photo_in(call: Call) -> Picture | bytes | None:
    """The call's picture, or its file if the model decodes that itself. None for tensors."""
    first = next(iter(call.inputs.values()), None)
    return first if isinstance(first, Picture | bytes) else None
