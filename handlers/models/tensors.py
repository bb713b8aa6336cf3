"""A model that gives tensors or, with labels, the best classes. It knows no server."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..backends.formats import files_of
from ..backends.interface import Backend, run_tensors
from ..core import machine
from ..core.limits import Limits
from ..core.settings import Settings
from ..core.tensors import BYTES, UNNAMED, Array, Tensors, bytes_array
from ..core.traits import Traits
from ..errors import BadRequest, ModelError, SettingsError, summarise
from ..images.layout import ImageSpec
from ..images.reading import ImageLike, read_file, read_picture
from ..loading.imports import local_modules
from ..loading.source import Source
from ..samples import PORTRAIT
from ..wire.dialects.tf_serving import to_rows
from .classifier import Ranking, photo_tensor
from .labels import labels_inside, read_labels

logger = logging.getLogger("pixserve")


class TensorModel:
    def __init__(self, backend: Backend, source: Source, settings: Settings) -> None:
        self.backend, self._source, self.settings = backend, source, settings
        self.limits = Limits(settings, Traits("0..1"))
        self._computing: Callable[[], AbstractContextManager[object]] = nullcontext
        specs = backend.inputs
        self.image = ImageSpec.of(specs[0]) if len(specs) == 1 else None
        """The input that a photo can fill, if there is one."""
        for name, numbers in (("mean", settings.mean), ("std", settings.std)):
            if numbers and not (self.image and len(numbers) in (1, self.image.channels)):
                raise SettingsError(
                    f"The setting {name} has {len(numbers)} numbers, for a model that takes "
                    f"{' and '.join(map(str, specs))}. Give one for each channel of a photo."
                )
        self.ranking = self._ranking()
        for warning in self.warnings():
            logger.warning("%s", warning)

    def __call__(self, image: ImageLike) -> list[dict[str, Any]] | Tensors:
        """A photo's best classes or, without labels, the model's outputs for it."""
        outputs = self.run_photo(image)
        return self._best_classes(outputs) if self.ranking else outputs

    def _best_classes(self, outputs: Tensors) -> list[dict[str, Any]]:
        """Of a batch of one."""
        assert self.ranking
        best = {name: array[0].tolist() for name, array in self.ranking(outputs).items()}
        return [
            {"label": label.decode(), "index": index, "score": score}
            for label, index, score in zip(*best.values(), strict=True)
        ]

    def infer(self, tensors: Mapping[str, ArrayLike] | ArrayLike) -> Tensors:
        """Takes arrays by name, or one array, and returns the outputs by name."""
        named = tensors if isinstance(tensors, Mapping) else {UNNAMED: tensors}
        arrays = {name: np.asarray(given) for name, given in named.items()}
        return self.run(
            {
                k: bytes_array(a.flat, a.shape) if a.dtype.kind in "OSU" else a
                for k, a in arrays.items()
            }
        )

    def run(self, tensors: Tensors, loose: bool = False) -> Tensors:
        return run_tensors(self.backend, tensors, loose, self._computing)

    @property
    def takes_files(self) -> bool:
        """Whether a photo will do as a request. A model of bytes decodes it itself."""
        return bool(self.image) or [spec.dtype for spec in self.backend.inputs] == [BYTES]

    def run_photo(self, image: ImageLike) -> Tensors:
        """The outputs for a batch of this one photo."""
        if not self.takes_files:
            raise BadRequest(
                f"The model expected {' and '.join(map(str, self.backend.inputs))}, but got a "
                "file. Send tensors."
            )
        if not self.image:
            return self.run({UNNAMED: self._as_bytes(image)}, loose=True)
        tensor = photo_tensor(read_picture(image, self.limits), self.image, self.settings)
        outputs = self.run({UNNAMED: tensor})
        copies = len(tensor) if self.image.axes[0] == "N" else 1
        return {k: a[:1] if a.shape[:1] == (copies,) else a[None] for k, a in outputs.items()}

    @property
    def fingerprint(self) -> str:
        """Changes with anything besides the input that a result depends on."""
        code = self._source.model_file
        digest = hashlib.sha256(repr(self.settings).encode())
        for file in [*files_of(self._source.weights), *(local_modules(code.path) if code else ())]:
            digest.update(file.read_bytes())
        return digest.hexdigest()

    def decode(self, image: ImageLike) -> ImageLike:
        return read_picture(image, self.limits) if self.image else image

    def process(self, image: ImageLike) -> dict[str, Any]:
        """What a server answers to this photo."""
        return self.predictions(self.run_photo(image))

    def predictions(self, outputs: Tensors) -> dict[str, Any]:
        return {"predictions": self._best_classes(outputs) if self.ranking else to_rows(outputs)}

    def share_machine(self, workers: int) -> None:
        self.backend.use_threads(self.settings.threads or machine.threads_per_worker(workers))

    def watch(
        self, progress: Callable[[], None], computing: Callable[[], AbstractContextManager[object]]
    ) -> None:
        self._computing = computing

    def warnings(self) -> list[str]:
        found = list(self.backend.warnings)
        takes_floats = self.image and self.image.spec.dtype.kind == "f"
        if takes_floats and self.ranking and not self.settings.says_how_to_scale:
            found.append(
                "Photos go in as 0..1, since the model does not show what it was trained on. Say "
                "with `--set range=`, or with `mean` and `std`."
            )
        return found

    def describe(self) -> dict[str, Any]:
        backend = self.backend
        return {
            "task": "classes" if self.ranking else "tensors",
            "takes_photos": bool(self.image),
            "inputs": list(map(str, backend.inputs)),
            "outputs": list(map(str, backend.outputs)),
            "range": self.settings.range,
            "runtime": backend.name,
            "device": backend.device,
            "threads": backend.threads,
            "warnings": self.warnings(),
        }

    def _as_bytes(self, image: ImageLike) -> Array:
        if isinstance(image, str | Path):
            image = read_file(image, self.limits)
        if not isinstance(image, bytes | bytearray):
            raise BadRequest("The model decodes files itself. Give a path or a file's bytes.")
        return bytes_array([bytes(image)], ())

    def _ranking(self) -> Ranking | None:
        labels, backend = self.settings.labels, self.backend
        if isinstance(labels, str):  # an archive that was packed by hand
            labels = read_labels(backend.path.parent / labels)
        if labels:
            return Ranking.of(self._sample_outputs(), labels, self.settings.top_k)
        if backend.kind == "tflite" and (labels := labels_inside(backend.path)):
            with suppress(ModelError):  # a detector has labels too
                return Ranking.of(self._sample_outputs(), labels, self.settings.top_k)
        return None

    def _sample_outputs(self) -> Tensors:
        try:
            return self.run_photo(PORTRAIT) if self.takes_files else self.backend.sample_run[1]
        except Exception as error:
            raise ModelError(
                f"The labels cannot be matched to the model, which failed on a sample: "
                f"{summarise(error).rstrip('.')}. If it takes photos of one size, set `input_size`."
            ) from error
