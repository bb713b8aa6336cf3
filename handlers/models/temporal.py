"""Runs a network that sees time. Its frames and its memory come from the call's stream."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..core.model import Call, Control, Values
from ..core.settings import Settings
from ..core.steps import Steps
from ..core.stream import Stream
from ..errors import BadRequest, ModelError
from ..images.frames import Frames, bits, joined
from ..images.resizing import resize, scale_plane
from ..loading.binding import RECALL, Recall
from ..loading.network import Network
from ..loading.source import Source
from .generator import Generator
from .matting import Matting, cut_out
from .pictures import PictureModel, Work


class TemporalGenerator(Generator):
    def __init__(
        self, source: Source, settings: Settings, workers: int, loaded: tuple[Network, str | None]
    ) -> None:
        assert loaded[0].wiring
        self._wiring = wiring = loaded[0].wiring
        if source.handler and (settings.window or settings.task in {"mask", "interpolate"}):
            raise ModelError(
                "A handler's hooks get one picture, and this network takes several frames or makes "
                "a matte. Leave out `--handler`."
            )
        super().__init__(source, settings, None, workers, loaded=loaded)
        own = {*wiring.frames, wiring.time}
        inputs = (
            replace(field, required=False, is_for_stills=True) if field.name in own else field
            for field in self.signature.inputs
        )
        self.signature = replace(self.signature, inputs=tuple(inputs), stages=(wiring.reach,))
        if source.handler and wiring.reach.interpolates:
            why = "A handler's hooks would get only one of two frames. Leave out `--handler`."
            self.signature = replace(self.signature, why_no_clips=why)

    def describe(self) -> dict[str, Any]:
        reach, facts = self._wiring.reach, super().describe()
        if reach.interpolates:
            facts["interpolates"] = True
        elif reach.before or reach.after:
            facts["window"] = [-reach.before, reach.after]
        return facts | ({"state": dict(self._wiring.state)} if reach.is_recurrent else {})

    def seconds_a_pixel(self) -> float | None:
        return None if self._wiring.reach.interpolates else super().seconds_a_pixel()

    def _shape(self, work: Work) -> Hashable:
        return work.call

    def _infer(self, frames: Frames, parameters: Values, control: Control) -> Steps[Frames]:
        wiring, stream = self._wiring, control.stream
        if stream and stream.course.reach != wiring.reach:  # pages, or the faces of a frame
            stream = None
        if stream:
            parameters = parameters | self._from(stream, frames)
        if recall := Recall(stream.memory.get(RECALL, {})) if stream and wiring.state else None:
            parameters[RECALL] = recall
        if wiring.reach.interpolates:
            result = yield from self._between(frames, parameters, control, bool(stream))
        else:
            result = yield from super()._infer(frames, parameters, control)
        if stream and recall and recall.later:
            stream.memory[RECALL] = recall.later
        return result

    def _from(self, stream: Stream, current: Frames) -> Values:
        """Each frame goes to the device once, and stays there while it is in the window."""
        (numbers, time), centre = stream.sources(stream.number), stream.centre(stream.number)
        if not self._own_hooks:
            stream.held[centre] = current
        for number in set(numbers) - {centre}:
            frame = Frames.of(stream.held[number]).to(current.device).with_depth(current.rgb.dtype)
            stream.held[number] = resize(frame, current.height, current.width)
        frames = {
            name: stream.held[n] for name, n in zip(self._wiring.frames, numbers, strict=True)
        }
        return frames | {self._wiring.time: float(time)}

    def _between(
        self, first: Frames, parameters: Values, control: Control, is_of_a_clip: bool
    ) -> Steps[Frames]:
        name, time = self._wiring.frames[1], parameters.get(self._wiring.time)
        if (second := parameters.get(name)) is None:
            raise BadRequest(
                "The model makes frames between others, and this is one picture. Send a clip, or a "
                f"second picture as {name}, as in `-F {name}=@next.png`."
            )
        second = Frames.of(second).to(first.device)
        # A clip's own frames stay as they are, and so does what stands still.
        if is_of_a_clip and self.network.traits.scale == 1 and (not time or _same(first, second)):
            return first
        result = yield from super()._infer(first, parameters, control)
        if first.alpha is None and second.alpha is None:
            return result
        outlines = parameters | {name: _outline(second), RECALL: None}
        alpha = yield from super()._infer(_outline(first), outlines, control)
        return replace(result, alpha=alpha.rgb[..., 1:2].contiguous())


class TemporalMatting(PictureModel):
    """`task=mask`. The network sees each frame at its own size, as its memory of them does."""

    def __init__(self, inner: TemporalGenerator) -> None:
        super().__init__(inner.source, inner.settings)
        self.inner, self.threads = inner, inner.threads
        photo, *chosen = Matting.signature.inputs
        further = (replace(each, spec=None) for each in inner.signature.further.values())
        self.signature = replace(
            Matting.signature, inputs=(photo, *further, *chosen), stages=inner.signature.stages
        )

    def share_machine(self, workers: int) -> None:
        self.inner.share_machine(workers)
        self.threads = self.inner.threads

    def benchmark(self, side: int) -> dict[str, Any]:
        return self.inner.benchmark(side)

    def describe(self) -> dict[str, Any]:
        return self.inner.describe()

    def device_for(self, photo: Frames) -> torch.device | None:
        return self.inner.device_for(photo)

    def _make(self, call: Call, photo: Frames, control: Control) -> Steps[Frames]:
        matte = self._matte(call, photo, control)
        return (yield from cut_out(photo, matte, call, control))

    def _matte(
        self, call: Call, photo: Frames, control: Control
    ) -> Steps[tuple[Tensor, Mapping[str, str]]]:
        first, *further = self.inner.signature.inputs
        inputs = {each.name: call.inputs[each.name] for each in further if each.name in call.inputs}
        size = self.inner.network.traits.fixed_size  # tiles would each show a part of the subject
        inputs[first.name] = resize(photo, *size) if size else photo
        (made,) = (yield from self.inner.outputs_of(Call(inputs), control)).values()
        return scale_plane(made.rgb[..., :1].contiguous(), photo.height, photo.width), made.notes


def _same(first: Frames, second: Frames) -> bool:
    pairs = (first.rgb, second.rgb), (first.alpha, second.alpha)
    return all(
        a is b or (a is not None and b is not None and torch.equal(bits(a), bits(b)))
        for a, b in pairs
    )


def _outline(frames: Frames) -> Frames:
    """Its alpha as a grey picture, which the network can move as it moves the colours."""
    alpha = frames.alpha
    if alpha is None:
        alpha = (~torch.zeros_like(bits(frames.rgb[..., :1]))).view(frames.rgb.dtype)
    return Frames(joined(alpha, alpha, alpha))
