"""Presents an exported image model as a torch network, if its graph can be translated."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..core.traits import Traits
from ..errors import ModelError, summarise
from ..images.layout import ImageSpec, image_axes, rearranged
from ..images.tensors import agreement
from ..translation import from_onnx, from_tflite
from ..translation.lifting import Unproved, lifted
from ..translation.program import Interpreter, Program, Run
from ..translation.spatial import Untranslatable
from .arguments import Form
from .exported import ExportedNetwork
from .network import Network
from .probing import NotPictures, find_size_rules
from .wiring import Feeds, Wiring

logger = logging.getLogger("pixserve")

READERS = {"onnx": from_onnx.read, "tflite": from_tflite.read}

_SAME_DB = 50.0
"""Files in fp16 come this close to their translation, which is in fp32. Others come far closer."""


class TranslatedNetwork(nn.Module):
    """Takes and gives what its `ExportedNetwork` does."""

    def __init__(self, exported: ExportedNetwork, program: Program, output_axes: str) -> None:
        super().__init__()
        self.interpreter, self._output_axes = Interpreter(program), output_axes
        self._image, self._further = exported.image, exported.arguments.further

    def forward(self, images: Tensor, /, **further: Tensor) -> Tensor:
        if images.shape[1] != self._image.channels:
            raise ModelError(f"it takes {self._image.channels} channel, not {images.shape[1]}")
        results = [self._run(images, further, row) for row in range(len(images))]
        return torch.cat(results) if len(results) > 1 else results[0]

    def _run(self, images: Tensor, further: dict[str, Tensor], row: int) -> Tensor:
        def own(pictures: Tensor, image: ImageSpec | None) -> Tensor:
            assert image
            picture = pictures[row : row + 1] if len(pictures) > 1 else pictures
            return rearranged(picture, "NCHW", image.axes)

        feeds = {self._image.spec.name: own(images, self._image)}
        for each in self._further:
            assert each.field.spec
            value, is_tensor = further[each.name], each.form is Form.TENSOR
            feeds[each.name] = value if is_tensor else own(value, ImageSpec.of(each.field.spec))
        return rearranged(self.interpreter(feeds), self._output_axes, "NCHW")


class TranslatedInTime(nn.Module):
    """The same for one that sees time, whose state is among the program's kept results."""

    def __init__(self, wiring: Wiring, program: Program, output: str) -> None:
        super().__init__()
        self.interpreter, self._wiring, self._output = Interpreter(program), wiring, output
        self._kept = program.kept

    def forward(self, images: Tensor, /, **further: Any) -> Tensor:
        return self._wiring.call(self.outputs, images, further, self._output)

    def outputs(self, feeds: Feeds) -> dict[str, Tensor]:
        found = dict[str, Tensor]()

        def watch(name: str, value: Tensor) -> None:
            found.update((own, value) for own, inner in self._kept.items() if inner == name)

        return {self._output: self.interpreter(feeds, watch)} | found


@dataclass(frozen=True)
class Translation:
    own: TranslatedNetwork | TranslatedInTime
    """For the sizes that the file takes."""
    lifted: TranslatedNetwork | str
    """For any size if the file takes only one, or else why there is none."""

    def of(self, network: Network, device: torch.device) -> Network:
        """The file's network in torch, for any size if its graph allows."""

        def with_module(inner: nn.Module) -> Network:
            module = network.around(inner.to(device), device)
            return replace(network, module=module, device=device, backend=None)

        size, reason = network.traits.fixed_size, self.lifted
        if not size or not reason or network.settings.input_size:
            return with_module(self.own)
        facts = network.source.weights.name, size[1], size[0]
        if not isinstance(reason, str):
            try:
                candidate = with_module(reason)
                candidate = replace(candidate, traits=_for_any_size(candidate))
            except ModelError:
                reason = "it fails at others"
            else:
                logger.info(
                    "%s was exported for %dx%d, and could be compared with its own engine only at "
                    "that size. It runs at any size, since no constant was found to depend on it.",
                    *facts,
                )
                return candidate
        logger.info(
            "%s keeps its size of %dx%d, because %s. To run each photo at its own size, export it "
            "with a dynamic height and width.",
            *facts,
            reason,
        )
        return with_module(self.own)


def _for_any_size(network: Network) -> Traits:
    """Raises NotPictures unless it works below the size that it was exported for, and above."""
    own = network.traits
    assert own.fixed_size

    def rules(size: tuple[int, int], only: bool) -> Traits:
        module, channels = network.module, network.output_channels
        return find_size_rules(module, network.name, network.device, size, only, channels)

    height, width = own.fixed_size
    rules((height // 2, width // 2), only=True)  # most that will fail do so here, at once
    found = rules((height // 2, width // 2), only=False)
    if found.fixed_size or found.scale != own.scale:
        raise NotPictures("It takes one size only.")
    for larger in (height + 1, found.min_side), (found.min_side, width + 1):
        rules(found.padded(*larger), only=True)
    return replace(found, range=own.range)


def translate(exported: ExportedNetwork) -> Translation:
    """Raises Untranslatable unless the result gives the picture that the file's engine gives."""
    backend, image = exported.backend, exported.image
    if backend.kind not in READERS:
        raise Untranslatable("only ONNX and TFLite files can be")
    specs = [*backend.inputs, *(spec for spec in backend.outputs if spec.name == exported.output)]
    if any(spec.dtype.kind != "f" for spec in specs) or image.copies > 1:
        raise Untranslatable("it takes or gives integers, or takes several pictures at once")
    try:
        sample, outputs = exported.sample_run
        example = {name: torch.tensor(array.astype(np.float32)) for name, array in sample.items()}
        expected = torch.tensor(outputs[exported.output].astype(np.float32))
        kept = list(exported.wiring.state.values()) if exported.wiring else []
        read = READERS[backend.kind]
        program = read(backend.path, list(example), exported.output, kept).simplified()
        if exported.wiring:
            timed = TranslatedInTime(exported.wiring, program, exported.output)
            with torch.inference_mode():
                made = timed.outputs(example)
            for name in (exported.output, *kept):
                _require_same(made[name], torch.tensor(outputs[name].astype(np.float32)))
            return Translation(timed, "")
        with torch.inference_mode():
            run = Run.of(program, example)
    except Untranslatable:
        raise
    except Exception as error:
        raise Untranslatable(f"its translation fails ({summarise(error, 120)})") from error
    _require_same(run.result, expected)
    axes = image_axes(expected.shape, image.axes, alpha=True) or image.axes
    own = TranslatedNetwork(exported, program, axes)
    if not image.size:
        return Translation(own, "")
    try:
        free = lifted(program, run, _photo_axes(exported))
        if free.nodes != program.nodes:
            with torch.inference_mode():
                if agreement(Interpreter(free)(example), expected) < _SAME_DB:
                    raise Unproved("it gives another picture once its constants are rewritten")
    except Unproved as reason:
        return Translation(own, str(reason))
    except Exception as error:
        return Translation(own, f"its constants cannot be followed ({summarise(error, 120)})")
    return Translation(own, TranslatedNetwork(exported, free, axes))


def _require_same(made: Tensor, expected: Tensor) -> None:
    if (decibels := agreement(made, expected)) < _SAME_DB:
        raise Untranslatable(f"its translation is only {decibels:.0f} dB from its own engine")


def _photo_axes(exported: ExportedNetwork) -> dict[str, list[int]]:
    """The height's and the width's axis in the photo, and in each input that lies over it."""
    fields = (each.field for each in exported.arguments.further)
    over = [ImageSpec.of(field.spec) for field in fields if field.is_aligned and field.spec]
    return {
        image.spec.name: [image.axes.index(axis) for axis in "HW"]
        for image in (exported.image, *filter(None, over))
    }
