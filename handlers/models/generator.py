"""A generator, which is a model that turns a picture into a picture."""

from __future__ import annotations

import logging
import timeit
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.failures import as_our_error, explain, is_ours
from ..core.limits import Limits
from ..core.model import Call, Control, Field, Kind, Run, Signature, Values
from ..core.settings import Settings
from ..core.steps import Steps, finish
from ..core.tensors import TensorSpec, conform
from ..core.values import nearest, quoted
from ..devices.device import CPU, lost_gpu, worker_memory
from ..errors import BadRequest, InferenceError, SettingsError, TooLarge
from ..execute.executor import Executor
from ..execute.footprint import Footprint
from ..host import machine
from ..host.memory import reuse_freed_memory
from ..images.frames import Frames, joined, least
from ..images.picture import Picture
from ..images.resample import size_within
from ..images.resizing import resize, scale_plane
from ..images.transparency import fill_transparent
from ..loading.arguments import RESERVED, Form, parameter_field
from ..loading.binding import RECALL, Binding
from ..loading.exported import ExportedNetwork
from ..loading.network import Network, load_network
from ..loading.source import Source
from ..samples import PORTRAIT, sample
from ..tuning.benchmark import time_runtimes
from ..tuning.choice import Choice, choose_runtime
from ..tuning.explain import explain as explain_kernels
from ..tuning.placement import place
from . import hooks, planes
from .base import attempt
from .pictures import PictureModel, Work

logger = logging.getLogger("pixserve")

_PACE_SIDE = 320
_PICTURES_SHARE = 0.25
"""Of a GPU's memory, the most that a photo and its result may take."""
_CPU_BAND_BUDGET = 2200 * 2**20
"""Exact bands are as fast as a whole run, so by default a CPU worker takes no more than this."""


class Generator(PictureModel):
    """Runs a picture of any size through a network, on the fastest runtime, between two hooks."""

    _stages = hooks.HOOKS

    def __init__(
        self,
        source: Source,
        settings: Settings,
        gpu_id: int | None = None,
        workers: int = 1,
        exported: ExportedNetwork | None = None,
        *,
        loaded: tuple[Network, str | None] | None = None,
    ) -> None:
        """`loaded` is a network that is in memory already, and why it is not on the GPU."""
        super().__init__(source, settings)
        self._handler: Any = None
        self._own_hooks: set[str] = set()
        reuse_freed_memory()
        torch.set_num_threads(settings.threads or machine.threads_per_worker(workers))
        self.network: Network
        self.network, self.device_warning = loaded or place(
            # A backend takes arrays, wherever it runs.
            replace(settings, device="cpu") if exported else settings,
            gpu_id,
            torch.get_num_threads(),
            lambda device: load_network(source, settings, device, exported),
        )
        self.limits = Limits(settings, self.network.traits)
        self.signature = _signature(self.network)
        self.threads = 0
        self.choice: Choice
        self.share_machine(workers)
        for warning in self.warnings():
            logger.warning("%s", warning)

    def run(self, calls: Sequence[Call], control: Control) -> Run:
        raw = [call for call in calls if isinstance(next(iter(call.inputs.values())), np.ndarray)]
        photos = [call for call in calls if call not in raw]
        # Read anew, since a handler's `initialize` may set a hook after the model has loaded.
        own = self._own_hooks = self._handler.own_hooks if self._handler else set()
        if not own:
            yield from super().run(photos, control)
        # A hook may leave a picture's state in the network, or in the handler for the next hook.
        for call in photos if own else ():
            run = super().run([call], replace(control, holds_network=True))
            yield from filter(None, run) if len(own) > 1 else run
        for call in raw:
            yield call, attempt(call, "inference", self._run_own_tensors, call, control)

    def attach(self, handler: Any) -> None:
        self._handler, handler.pipeline = handler, self
        handler.model, handler.device = self.network.module, self.network.device

    def share_machine(self, workers: int) -> None:
        settings, device = self.settings, self.network.device
        threads = settings.threads or machine.threads_per_worker(workers)
        if threads != self.threads:
            earlier = self.choice if self.threads else None
            self.threads = threads
            torch.set_num_threads(threads)
            self.choice = choose_runtime(self.network, settings, threads, earlier)
            if self.network.exported:
                self.network.exported.backend.use_threads(threads)
            self._executor = Executor(self.choice.executable)
            traits = self.network.traits
            logger.info(
                "%s (x%d, range %s) %s", self.network.name, traits.scale, traits.range, self.choice
            )
        self.memory_bytes = worker_memory(device, workers)
        if settings.memory_mb:
            self.memory_bytes = settings.memory_mb * 2**20
        elif device.type == "cpu" and not self.inexact_because:
            self.memory_bytes = min(self.memory_bytes, _CPU_BAND_BUDGET)

    @property
    def inexact_because(self) -> str | None:
        """Why pictures too large for memory get tiles, or None if they get exact bands."""
        return self.choice.executable.footprint.inexact_because

    def device_for(self, photo: Frames) -> torch.device:
        """A hook works on the host. So does a picture that would crowd out the feature maps."""
        network = self.network
        if network.device.type != "cuda" or self._own_hooks:
            return CPU
        levels = photo.rgb.nbytes * (1 + network.traits.scale**2)
        return network.device if levels <= _PICTURES_SHARE * self.memory_bytes else CPU

    def inference(self, picture: Picture) -> Picture:
        """For a hook, which cannot be put aside."""
        parameters = hooks.parameters() if self.network.further else {}
        return finish(self._infer(Frames.of(picture), parameters, hooks.control())).picture()

    def _infer(self, frames: Frames, parameters: Values, control: Control) -> Steps[Frames]:
        network = self.network
        pixels, binding, notes = self._bind(frames, parameters)
        try:
            result, how = yield from self._executor.run(pixels, binding, control, self.memory_bytes)
        except Exception as error:
            numbers = {k: v for k, v in binding.values.items() if isinstance(v, int | float | str)}
            if not numbers or is_ours(error) or as_our_error(error).status != InferenceError.status:
                raise
            if lost_gpu(network.device.type, network.device.index):  # no other value would help
                raise
            chosen = " and ".join(f"{name}={quoted(value)}" for name, value in numbers.items())
            raise BadRequest(
                f"The model failed with {chosen} ({explain(error).rstrip('.')}). Try other values."
            ) from error
        return self._as_frames(frames, result, notes | how)

    def _bind(self, photo: Frames, inputs: Values) -> tuple[Tensor, Binding, dict[str, str]]:
        """Returns the pixels with their planes, the binding for them, and notes for the caller."""
        has_alpha = self.network.channels[0] == 4 and photo.alpha is not None
        over, values, notes = [], {}, dict[str, str]()
        for each in self.network.further:
            if (value := inputs.get(each.name)) is None:
                continue
            if each.form is Form.PLANE:
                over.append(each)
            elif each.form is Form.REFERENCE:
                values[each.name] = planes.reference(each, value, notes)
            elif each.name == RECALL:
                values[RECALL] = value
            elif not each.field.parameter:
                spec = each.spec or TensorSpec(each.name, value.dtype)
                values |= conform({each.name: value}, [spec.dequantised()], False, loose=True)
            elif value != each.field.parameter.default:
                values[each.name] = value
        pixels = planes.stacked(photo, has_alpha, [(p, inputs[p.name]) for p in over], notes)
        return pixels, Binding(has_alpha, tuple(over), values), notes

    def seconds_a_pixel(self) -> float | None:
        size = self.network.traits.fixed_size or (_PACE_SIDE, _PACE_SIDE)
        frames = Frames.of(Picture(sample(PORTRAIT, *size)))

        def run() -> None:
            finish(self._make(Call({}), frames, Control()))

        try:
            run()
        except TooLarge as error:
            side = int((error.fitting_share or 1) * _PACE_SIDE)
            frames = resize(frames, *size_within(*size, side))
        except BadRequest:  # a hook may turn the sample away
            return None
        return timeit.timeit(run, number=1) / (frames.width * frames.height)

    def benchmark(self, side: int) -> dict[str, Any]:
        return time_runtimes(self.network, self.choice, self.threads, side)

    def explain(self, side: int) -> dict[str, Any]:
        return explain_kernels(self.choice.executable, side)

    def warnings(self) -> list[str]:
        found = [self.device_warning] if self.device_warning else []
        found += self.network.warnings
        found += self.settings.without_effect(["top_k"], "the model makes pictures")
        if (reason := self.inexact_because) and self.network.traits.fixed_size:
            found.append(f"Larger images will run in blended tiles, because {reason}.")
        elif reason:
            changed = "may change them" if self.settings.tiles else "get a 413 if tiles change them"
            found.append(
                f"Images beyond memory_mb cannot run in exact bands, because {reason}. They will "
                f"run in blended tiles, {'which' if self.settings.tiles else 'or'} {changed}."
                + " This network is not made for tiles, so set `max_side` to avoid them."
                * (not self.network.traits.tiles_well)
            )
        exported = self.network.exported
        return found + (exported.backend.warnings if exported else []) + self.choice.warnings()

    def describe(self) -> dict[str, Any]:
        return {
            "task": "pictures",
            "architecture": self.network.name,
            **asdict(self.network.traits),
            "runtime": self.choice.target.name,
            "precision": self.choice.target.precision,
            **({"engine": exported.backend.name} if (exported := self.network.exported) else {}),
            "device": str(self.network.device),
            "threads": self.threads,
            "memory_mb": self.memory_bytes // 2**20,
            "large_images": "blended tiles" if self.inexact_because else "exact bands",
            "warnings": self.warnings(),
            "trials": [asdict(each) for each in self.choice.measurements],
        }

    def _before(self, call: Call, control: Control) -> Work:
        return self._through("preprocess", super()._before(call, control), control)

    def _shape(self, work: Work) -> Hashable:
        """A call runs alone if it brings the network further inputs, or depends on others."""
        call, rgb = work.call, work.frames.rgb
        is_alone = call.stream or any(each.name in call.inputs for each in self.network.further)
        return call if is_alone else (rgb.shape, rgb.dtype, work.frames.alpha is None)

    def _most_together(self, work: Work) -> int:
        if self.network.channels[0] == 4 and work.frames.alpha is not None:
            return 1
        return self._executor.most_together(
            work.frames.height, work.frames.width, self.memory_bytes
        )

    def _compute(self, batch: list[Work], control: Control) -> Steps[list[Work]]:
        if len(batch) == 1:
            return (yield from super()._compute(batch, control))
        pixels = torch.cat([fill_transparent(work.frames) for work in batch])
        results, notes = yield from self._executor.run(
            pixels, Binding(), control, self.memory_bytes
        )
        return [
            replace(work, frames=self._as_frames(work.frames, result, notes))
            for work, result in zip(batch, results.split(1), strict=True)
        ]

    def _make(self, call: Call, frames: Frames, control: Control) -> Steps[Frames]:
        run = hooks.HookRun(self.parameters_of(call), control)
        if "inference" in self._own_hooks:
            return hooks.call_hook(self._handler.inference, frames, run)
        return (yield from self._infer(frames, run.parameters, control))

    def _after(self, call: Call, work: Work, control: Control) -> Values:
        return super()._after(call, self._through("postprocess", work, control), control)

    def _through(self, hook: str, work: Work, control: Control) -> Work:
        if hook not in self._own_hooks:
            return work
        run = hooks.HookRun(self.parameters_of(work.call), control.of([work.call]).part(0, 0))
        return replace(work, frames=hooks.call_hook(getattr(self._handler, hook), work.frames, run))

    def _as_frames(self, source: Frames, pixels: Tensor, notes: dict[str, str]) -> Frames:
        """A network that is not shown the alpha leaves it to be scaled."""
        alpha, sees_alpha = source.alpha, self.network.channels[0] == 4
        if alpha is not None:
            alpha = scale_plane(alpha, *pixels.shape[1:3])
        if pixels.shape[3] == 4:
            made, pixels = pixels[..., 3:].contiguous(), joined(*pixels.split(1, 3)[:3])
            if sees_alpha:
                alpha = None if alpha is None else made
            else:
                alpha = made if alpha is None else least(made, alpha)
        return Frames(pixels, alpha, {**source.notes, **notes})

    def _run_own_tensors(self, call: Call, control: Control) -> Values:
        """Runs an exported model whole, for a caller who knows its own inputs and outputs."""
        if not (exported := self.network.exported):
            raise BadRequest("The model takes pictures, not tensors. Give it a `Picture`.")
        backend = exported.backend
        array = max(call.inputs.values(), key=np.size)
        pixels = array.size // (3 if 3 in array.shape else 1)
        most = Footprint(replace(self.network, backend=backend)).pixels_within(self.memory_bytes)
        if pixels > most and not exported.image.size:  # that size has run at load
            raise TooLarge(
                f"The tensor has {pixels:,} pixels, and {most:,} fit in `memory_mb` at once. "
                "Send an image file, which may have any size."
            )
        with control.of([call]).abortable(backend.abort):
            return backend.answer(backend.conform(call.inputs, call.loose))


def _signature(network: Network) -> Signature:
    further = [each.field for each in network.further if not each.name.startswith("#")]
    exported = network.exported
    further += _for_hooks(network, {each.name for each in further})
    if not exported:
        # Only an exported model's callers can send its own tensors.
        fields = (f if f.kind is Kind.TENSOR else replace(f, spec=None) for f in further)
        name = "photo" if any(each.name == "image" for each in further) else "image"
        return Signature((Field(name, Kind.PICTURE), *fields), (Field("image", Kind.PICTURE),))
    (photo,) = (spec for spec in exported.backend.inputs if spec.name == exported.image.spec.name)
    outputs = (
        Field(o.name, Kind.PICTURE if o.name == exported.output else Kind.TENSOR, o.dequantised())
        for o in exported.backend.outputs
    )
    return Signature((Field(photo.name, Kind.PICTURE, photo), *further), tuple(outputs))


def _for_hooks(network: Network, own: set[str]) -> Iterator[Field]:
    """The parameters in the setting `inputs` that the network does not take."""
    for name, declaration in (network.settings.inputs or {}).items():
        if name in own:
            continue
        if not network.source.handler or name in RESERVED:
            others = nearest(name, own) if own else "It takes only the photo."
            raise SettingsError(
                f"The setting inputs names {quoted(name)}, which {network.name} does not take. "
                f"{others}"
            )
        yield parameter_field(name, declaration)
