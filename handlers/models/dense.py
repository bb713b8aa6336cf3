"""Models whose network sees the whole photo at a size of its own, and answers for each pixel."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image

from ..backends.interface import Backend
from ..core.model import Call, Control, Values
from ..core.settings import Settings
from ..core.steps import Steps
from ..core.tensors import Array, Tensors
from ..errors import ModelError, SettingsError, summarise
from ..host import machine
from ..images import metadata
from ..images.frames import Frames
from ..images.framing import Framing
from ..images.layout import ImageSpec
from ..images.maps import Map
from ..images.resizing import resize
from ..images.tensors import NotFinite
from ..loading.source import Source
from ..samples import PORTRAIT
from ..tuning.benchmark import time_backends
from .photo_input import PhotoInput, check_mean_and_std, needs_one_photo
from .pictures import PictureModel, Work
from .scaling import Scaling

logger = logging.getLogger("pixserve")

_USUAL_SIDE = 512


class DenseNetwork(ABC):
    """A network with its preprocessing, which may be another library's."""

    label: str
    """For the header `X-Pixserve-Runtime`."""
    threads: int
    device: torch.device | None = None
    """Where photos are best kept, if that matters."""

    @abstractmethod
    def __call__(self, photo: Frames, control: Control) -> Array:
        """H×W or C×H×W values, of any size, that stretch over the whole photo."""

    @abstractmethod
    def use_threads(self, threads: int) -> None: ...

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """It has the keys `runtime`, `device` and `warnings`."""

    @abstractmethod
    def benchmark(self) -> dict[str, Any]: ...


class OnBackend(DenseNetwork):
    """An exported file or a torch module, to which the photo is stretched."""

    read: Callable[[Tensors], Array]
    """Picks its answer from the outputs. Whoever knows the task sets it."""

    def __init__(self, backend: Backend, settings: Settings) -> None:
        if len(backend.inputs) != 1 or not (image := ImageSpec.of(backend.inputs[0])):
            raise needs_one_photo(backend, settings)
        check_mean_and_std(backend, image, settings)
        self.backend, self._settings = backend, settings
        self.label, self.threads = backend.label, backend.threads
        self.photo = PhotoInput(backend, image, settings, _USUAL_SIDE)
        # Another backend may have a GPU that torch cannot use.
        if backend.name == "torch" and backend.device.startswith("cuda"):
            self.device = torch.device(backend.device)

    def find_scaling(
        self, trial: Callable[[], Scaling | None] = lambda: None, may_assume: bool = False
    ) -> Scaling:
        self.photo.find_scaling(trial, may_assume)
        if not self.photo.scaling:
            raise SettingsError(self.photo.question)
        return self.photo.scaling

    def sample_outputs(self) -> Tensors:
        feeds = self.photo.feeds(self.photo.sample(PORTRAIT), self.find_scaling())
        try:
            return self.backend(feeds)
        except Exception as error:
            raise ModelError(
                f"The model fails on a sample photo: {summarise(error).rstrip('.')}. If it takes "
                "one size only, give that as `--set input_size=WIDTHxHEIGHT`."
            ) from error

    def __call__(self, photo: Frames, control: Control) -> Array:
        assert self.photo.scaling
        small = resize(photo, *self.photo.size, Image.Resampling.BILINEAR).picture()
        feeds = self.photo.feeds(self.photo.values(small), self.photo.scaling)
        with control.computing():
            return self.read(self.backend(feeds))

    def use_threads(self, threads: int) -> None:
        self.backend.use_threads(threads)
        self.threads = self.backend.threads

    def describe(self) -> dict[str, Any]:
        idle = ["align_corners", "top_k", "inputs", "memory_mb", "tune_seconds"]
        unused = self._settings.without_effect(idle, f"task is {self._settings.task}")
        return {
            "range": self.photo.range,
            "runtime": self.backend.name,
            "device": self.backend.device,
            "warnings": self.photo.warnings + self.backend.warnings + unused,
        }

    def benchmark(self) -> dict[str, Any]:
        return time_backends(self.backend, self._settings)


class DenseModel(PictureModel):
    architecture: ClassVar[str]

    def __init__(self, network: DenseNetwork, source: Source, settings: Settings) -> None:
        super().__init__(source, settings)
        self.network, self.threads = network, network.threads
        torch.set_num_threads(self.threads)
        for warning in self.describe()["warnings"]:
            logger.warning("%s", warning)

    def share_machine(self, workers: int) -> None:
        self.network.use_threads(self.settings.threads or machine.threads_per_worker(workers))
        self.threads = self.network.threads
        torch.set_num_threads(self.threads)

    def benchmark(self, side: int) -> dict[str, Any]:
        return self.network.benchmark()

    def describe(self) -> dict[str, Any]:
        facts = {"task": "pictures", "architecture": self.architecture, "threads": self.threads}
        return facts | self.network.describe()

    def device_for(self, photo: Frames) -> torch.device | None:
        return self.network.device

    def _predicted(self, photo: Frames, control: Control) -> Array:
        values = self.network(photo, control)
        if not np.isfinite([values.min(), values.max()]).all():
            raise NotFinite
        return values


class MapModel(DenseModel):
    """A PNG or an npy gets the map's own numbers. A clip or a chain gets a picture of them."""

    @abstractmethod
    def _map(self, values: Array, height: int, width: int, chosen: Values) -> Map:
        """From what the network gave, and the request's parameters."""

    def _keeps_numbers(self, call: Call) -> bool:
        options = call.options
        is_plain = options.strength == 1 and options.fit in {None, "stretch"}
        return is_plain and options.format in {"png", "json", "npy"}

    def _as_pil(self, call: Call) -> Image.Image:
        call.is_for_a_file = self._keeps_numbers(call)
        return super()._as_pil(call)

    def _compute(self, batch: list[Work], control: Control) -> Steps[list[Any]]:
        call, photo = batch[0].call, batch[0].photo
        if not (call.is_for_a_file and self._keeps_numbers(call)):
            return (yield from super()._compute(batch, control))
        height, width = Framing.of(call.options, photo, photo).canvas
        kept = photo.metadata and metadata.resized(photo.metadata, width, height)
        return [replace(self._map_of(call, photo, (height, width), control), metadata=kept)]

    def _make(self, call: Call, photo: Frames, control: Control) -> Steps[Frames]:
        yield
        made = self._map_of(call, photo, (photo.height, photo.width), control)
        return made.frames(photo.rgb.dtype).to(photo.device)

    def _after(self, call: Call, work: Work | Map, control: Control) -> Values:
        if isinstance(work, Map):
            return {"image": work.file(call.options.format)}
        return super()._after(call, work, control)

    def _map_of(self, call: Call, photo: Frames, size: tuple[int, int], control: Control) -> Map:
        made = self._map(self._predicted(photo, control), *size, self.parameters_of(call))
        return replace(made, notes={**photo.notes, "Runtime": self.network.label, **made.notes})


def planes_of(array: Array, size: Sequence[int] | None = None) -> Array | None:
    """C×H×W, or None if the output is no map. `size` is that of the network's input."""
    array = array[0] if array.ndim == 4 else array
    array = array[None] if array.ndim == 2 else array
    if array.ndim != 3 or array.dtype.kind not in "fiub":
        return None
    layouts = [array, array.transpose(2, 0, 1)]
    layouts.sort(key=len)
    if size:  # there may be more classes than rows, but a map has the photo's proportions
        layouts.sort(key=lambda each: bool(np.ptp(np.log(np.divide(each.shape[1:], size))) > 0.1))
    return layouts[0] if min(layouts[0].shape[1:]) >= 8 else None
