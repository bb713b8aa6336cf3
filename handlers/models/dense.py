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
from ..errors import ModelError, SettingsError, TooLarge, summarise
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
_MOST_AT_FULL_SIZE = 4096**2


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

    def __init__(self, backend: Backend, settings: Settings, side: int = _USUAL_SIDE) -> None:
        if len(backend.inputs) != 1 or not (image := ImageSpec.of(backend.inputs[0])):
            raise needs_one_photo(backend, settings)
        check_mean_and_std(backend, image, settings)
        self.backend, self._settings = backend, settings
        self.label, self.threads = backend.label, backend.threads
        self.photo = PhotoInput(backend, image, settings, side)
        self._is_at_full_size = settings.input_size == "photo"
        if self._is_at_full_size and image.size:
            raise SettingsError(
                f"The model takes only {image.size[1]}x{image.size[0]}. Leave `input_size` out, or "
                "export it with free sides."
            )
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
        feeds = self._sample_feeds()
        try:
            return self.backend(feeds)
        except Exception as error:
            raise ModelError(
                f"The model fails on a sample photo: {summarise(error).rstrip('.')}. If it takes "
                "one size only, give that as `--set input_size=WIDTHxHEIGHT`."
            ) from error

    def __call__(self, photo: Frames, control: Control) -> Array:
        feeds = self._feeds(photo)
        with control.computing():
            found = self.read(self.backend(feeds))
        if not self._is_at_full_size:
            return found
        sides = zip(found.shape[-2:], (photo.height, photo.width), strict=True)
        height, width = (max(1, round(made * own / _padded(own))) for made, own in sides)
        return np.ascontiguousarray(found[..., :height, :width])

    def _sample_feeds(self) -> Tensors:
        return self.photo.feeds(self.photo.sample(PORTRAIT), self.find_scaling())

    def _feeds(self, photo: Frames) -> Tensors:
        assert self.photo.scaling
        if not self._is_at_full_size:
            small = resize(photo, *self.photo.size, Image.Resampling.BILINEAR).picture()
            return self.photo.feeds(self.photo.values(small), self.photo.scaling)
        if (pixels := photo.height * photo.width) > _MOST_AT_FULL_SIZE:
            raise TooLarge(
                f"The photo has {pixels:,} pixels, and with input_size=photo the network runs on "
                f"{_MOST_AT_FULL_SIZE:,} at most. Ask for a smaller `max_side`."
            )
        values = self.photo.values(photo.picture(), (photo.height, photo.width))
        margins = [(0, _padded(side) - side) for side in values.shape[:2]]
        return self.photo.feeds(np.pad(values, [*margins, (0, 0)], "edge"), self.photo.scaling)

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


def _padded(side: int) -> int:
    """An encoder halves its maps up to five times."""
    return -(-side // 32) * 32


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
