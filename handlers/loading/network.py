"""Loads a model's files into a network whose rules are known."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..architectures import ARCHITECTURES
from ..architectures.channels import OtherChannels, as_rgb
from ..architectures.from_spandrel import Inpainter
from ..architectures.interface import StateDict
from ..backends import torchscript
from ..backends.conventions import Conventions
from ..backends.formats import EXPORTED, weights_format
from ..backends.interface import Backend
from ..core.model import Kind
from ..core.settings import Settings
from ..core.tensors import Array, TensorSpec
from ..core.traits import RANGES, Traits
from ..devices.device import CPU
from ..devices.dispatch import Watching
from ..errors import ModelError, SettingsError
from ..images.layout import ImageSpec
from ..images.tensors import to_tensor
from ..samples import PORTRAIT, sample
from . import checkpoint, matching
from .adapters import Coding, Converted, Padded
from .arguments import (
    RESERVED,
    Argument,
    Arguments,
    Form,
    declared_by,
    from_forward,
    from_specs,
    mask_argument,
    photo_first,
)
from .baked import keeping_baked_size
from .binding import Binding, Bound, Called
from .exported import ExportedNetwork
from .pretrained import ImageToImage
from .probing import Interface, MaybeNotRgba, find_interface, find_size_rules
from .programs import Size, load_program
from .ranges import find_range, other_output_range, restores, shows_the_photo
from .recognition import recognise, with_stored_statistics
from .source import Source, digest
from .state import refuse_kept_state, refuse_leaks, state_inputs
from .state_dicts import check_choice, state_dicts
from .temporal import find_wiring, is_asked_for
from .undecided import Undecided
from .wiring import Wired, Wiring, call_with

_SAME_SHARE = 0.01
"""Of the value range: two networks whose outputs differ by less are the same network."""


class ImageOnly(nn.Module):
    """The outermost module, which maps one tensor to one tensor."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner
        self.training = False  # .eval() would recurse, and exported programs refuse it

    def forward(self, image: Tensor, *binding: Binding) -> Tensor:
        """The binding has no default, because an exporter would take that for an input."""
        output = self.inner(image, *binding) if isinstance(self.inner, Bound) else self.inner(image)
        if not isinstance(output, Tensor):
            raise ModelError(f"it returns a {type(output).__name__} with no picture in it")
        return output


class Unaligned(nn.Module):
    """Passes `align_corners=False` to a `forward` that takes it, as upstream's AnimeGANv2 does."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, image: Tensor, *more: Any, **named: Any) -> Any:
        return self.inner(image, *more, **named, align_corners=False)


@dataclass(frozen=True, eq=False)
class Network:
    module: ImageOnly
    """In fp32 on `device`, ready for inference."""
    name: str
    traits: Traits
    device: torch.device
    source: Source
    settings: Settings
    backend: Backend | None = None
    """What runs it, if it is not a torch model."""
    warnings: Sequence[str] = ()
    further: tuple[Argument, ...] = ()
    """What it takes beside the photo."""
    channels: tuple[int, int] = (3, 3)
    """Those that the network itself takes and gives. With four, it sees or makes alpha."""
    exported: ExportedNetwork | None = None
    """The file on its own engine, if it is an export. With no `backend`, `module` translates it."""
    around: Callable[[nn.Module, torch.device], ImageOnly] = lambda inner, _: ImageOnly(inner)
    """Gives a stand-in for the model itself all that `module` does round it."""
    margin: int = 0
    """How far `module` pads each edge, for a network that has no padding of its own."""
    state: tuple[str, ...] = ()
    """Inputs that seem to take what it gave for the frame before, though no output is known to."""
    wiring: Wiring | None = None
    """For a network that sees time."""

    @property
    def is_recurrent(self) -> bool:
        return bool(self.wiring and self.wiring.state)

    @cached_property
    def warps(self) -> bool:
        """Whether it moves pixels from frame to frame by their coordinates."""
        called, size = set[str](), self.traits.fixed_size or self.traits.padded(32, 32)
        if self.wiring:
            with (
                torch.inference_mode(),
                torchscript.unoptimised(),
                Watching(lambda name, _: called.add(name)),
            ):
                self.module(
                    to_tensor(sample(PORTRAIT, *size), self.traits.range, self.device).contiguous()
                )
        return any("grid_sampler" in name for name in called)

    @property
    def is_lifted(self) -> bool:
        """Whether it takes other sizes than the one that its file was exported for."""
        return bool(self.exported and self.exported.image.size and not self.traits.fixed_size)

    @property
    def output_channels(self) -> int:
        return max(3, self.channels[1])

    def on_cpu(self) -> Network | None:
        """A copy on the CPU, or None if the network runs only on a GPU."""
        size = self.traits.fixed_size or self.traits.padded(32, 32)
        with suppress(Exception), torch.no_grad():
            module = copy.deepcopy(self.module).to(CPU)
            module(to_tensor(sample(PORTRAIT, *size), self.traits.range, CPU))
            return replace(self, module=module, device=CPU)
        return None

    @cached_property
    def fingerprint(self) -> str:
        """The key of what is cached for this network: its timings and its ONNX export."""
        # Another package's architecture changes with that package.
        classes = {type(part) for part in self.module.modules()}
        homes = {getattr(sys.modules.get(kind.__module__), "__file__", None) for kind in classes}
        files = sorted(Path(home) for home in homes if home and Path(home).is_file())
        shaping: tuple[str, ...] = (
            "align_corners",
            "model_args",
            "output_range",
            "output",
            "inputs",
        )
        shaping += ("channels", "checkpoint_key", "range", "window", "state")
        shaping += ("task",) if self.wiring else ()
        settings = Settings(**{name: getattr(self.settings, name) for name in shaping})
        source = self.source
        own = Source(source.weights, source.model_file, is_first_version=source.is_first_version)
        return digest((own.fingerprint(settings), self.name, self.traits, torch.__version__), files)


@dataclass(frozen=True)
class Loaded:
    """A module in fp32 on its device, with what its file or its architecture says of it."""

    path: Path
    module: nn.Module
    name: str
    inputs: list[TensorSpec]
    traits: Traits | None = None
    warnings: Sequence[str] = ()
    weights: StateDict | None = None
    """Kept for a user's own class, because an architecture that we know may fit them too."""


def load_module(source: Source, settings: Settings, device: torch.device) -> Loaded:
    path, traits, inputs = source.weights, None, list[TensorSpec]()
    kind, warnings, reads = weights_format(path), list[str](), tuple[str, ...]()
    weights: Any = None
    if device.type == "cuda":
        torchscript.stop_fusing()
    if kind in {"torchscript", "pt2"}:
        module, inputs = load_program(path, kind, device)
        name = {"torchscript": "TorchScript", "pt2": "ExportedProgram"}[kind]
    elif kind == "repository":
        module = ImageToImage(path, settings, device).eval()
        name = module.name
    else:
        read = checkpoint.read_safetensors if kind == "safetensors" else checkpoint.read_checkpoint
        candidates = state_dicts(read(path), path, settings.checkpoint_key)
        if source.model_file:
            module, name, weights = matching.users_own(
                candidates, path, source.model_file, settings
            )
            reads = ("model_args",)
            if (
                not settings.align_corners
                and "align_corners" in signature(module.forward).parameters
            ):
                module, reads = Unaligned(module), (*reads, "align_corners")
        else:
            if source.is_first_version:
                settings = with_stored_statistics(candidates, settings)
            found = recognise(candidates, path, settings)
            module, name, traits, weights, reads = (
                found.module,
                found.name,
                found.traits,
                found.weights,
                found.reads,
            )
        check_choice(weights, candidates, path)
        module.to(device, torch.float32)
        module.eval()
    for key, tensor in module.state_dict().items():
        if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.isnan().any():
            raise ModelError(
                f"{key} in {path.name} holds NaN: its training diverged. Use an earlier checkpoint."
            )
    for parameter in module.parameters():
        parameter.requires_grad_(False)
        if parameter.dtype == torch.float32:  # denormal weights slow a CPU down many times
            parameter.masked_fill_(parameter.abs() < torch.finfo().tiny, 0)
    unread = sorted({"align_corners", "model_args"}.difference(reads))
    warnings += settings.without_effect(unread, f"{name} takes no such argument")
    return Loaded(path, module, name, inputs, traits, warnings, None if traits else weights)


def in_time(loaded: Loaded, settings: Settings, device: torch.device) -> Loaded:
    """Wires up a module that sees time, and returns any other as it is."""
    module = loaded.module
    if loaded.traits and not is_asked_for(settings):
        return loaded
    own = module.inner if isinstance(module, Unaligned) else module
    positional = [spec.name for spec in loaded.inputs] or [
        each.name for each in declared_by(own) if each.is_needed and each.is_positional
    ]
    run = partial(call_with, module, positional)
    if not (found := find_wiring(run, loaded.inputs or own, settings, device, loaded.name)):
        return loaded
    wired, inputs = Wired(module, positional, found.wiring), [found.photo] if found.photo else []
    return replace(loaded, module=wired, inputs=inputs, weights=None)


@dataclass(frozen=True)
class _Wrapping:
    """All that stands round a network to make it map one RGB tensor to another."""

    interface: Interface
    takes_names: bool
    """Whether the network takes its further inputs as keywords, after the photo."""
    takes: Conventions = field(default_factory=Conventions)
    gives: Conventions = field(default_factory=Conventions)

    def __call__(self, inner: nn.Module, device: torch.device, value_range: str) -> ImageOnly:
        interface, further = self.interface, self.interface.arguments.further
        if interface.output or (further and not self.takes_names):
            inner = Called(inner, interface.arguments, interface.output)
        if interface.margin:
            planes = {each.name for each in further if each.form is Form.PLANE}
            inner = Padded(inner, interface.margin, planes)
        takes, gives = (Coding(each, value_range).to(device) for each in (self.takes, self.gives))
        if takes.changes_values or gives.changes_values:
            pictures = {each.name for each in further if each.field.kind is Kind.PICTURE}
            inner = Converted(inner, takes, gives, pictures)
        grey = as_rgb(inner, Traits(value_range, interface.scale), *interface.channels, True)
        inner = inner if grey is inner else grey.to(device)
        return ImageOnly(Bound(inner, further, value_range) if further else inner)

    def giving(self, output_range: str | None) -> _Wrapping:
        gives = self.gives.spanning(*RANGES[output_range]) if output_range else self.gives
        return replace(self, gives=gives)


def load_network(
    source: Source,
    settings: Settings,
    device: torch.device,
    loaded: Loaded | ExportedNetwork | None = None,
    stand_in: nn.Module | None = None,
) -> Network:
    """Finds the size rules and value range of `loaded`, or else of the module in `source`.

    A `stand_in` is tried at odd sizes in its place, since an engine may crash where torch raises.
    """
    if settings.mean or settings.std:
        raise SettingsError("`mean` and `std` are for classifiers. For pictures, set `range`.")
    exported = loaded if isinstance(loaded, ExportedNetwork) else None
    if exported:
        name = EXPORTED[exported.backend.kind].partition(" ")[2]
        loaded = Loaded(
            source.weights, exported, name, [exported.image.spec], warnings=exported.warnings
        )
    if not isinstance(loaded, Loaded):
        loaded = in_time(load_module(source, settings, device), settings, device)
    name, traits, inner = loaded.name, loaded.traits, loaded.module
    wiring = inner.wiring if isinstance(inner, Wired | ExportedNetwork) else None
    image = exported.image if exported else _photo_spec(loaded)
    size = recorded = settings.input_height_and_width or (image.size if image else None)
    only = bool(settings.input_size or (exported and size))
    interface = _interface(loaded, image, settings, device, size, only)
    further, channels = interface.arguments.further, interface.channels
    if isinstance(inner, OtherChannels):
        channels = inner.inputs, inner.outputs
    takes, gives = _conventions(exported, settings, channels)
    value_range = settings.range or takes.range or ("0..1" if takes.mean else None)
    value_range = value_range or (wiring.usual_range if wiring else None)
    output_range = settings.output_range or (exported.output_range if exported else None)
    if settings.task == "mask":
        output_range = output_range or "0..1"
        if not value_range:
            raise SettingsError(
                f"Nothing shows which pixel values {name} was trained on. Give them as "
                f"{', '.join(f'`--set range={label}`' for label in RANGES)}."
            )
    wrap = _Wrapping(interface, bool(exported or wiring), takes, gives).giving(output_range)

    if traits is None or only:
        module = wrap(inner, device, value_range or (traits.range if traits else "0..1"))
        probed = wrap(stand_in, device, value_range or "0..1") if stand_in and not only else module
        size = interface.size if interface.margin else size
        found = find_size_rules(probed, name, device, size, only, max(3, channels[1]))
        if name == "TorchScript" and recorded and not found.fixed_size:
            own = interface.margin.inside(recorded) if interface.margin else recorded
            found = keeping_baked_size(module, source.weights.name, own, found, device)
        if not loaded.traits and (not exported or exported.backend.may_keep_state):
            _refuse_kept_state(module, name, found, device)
        # Four channels are as often latents or classes as RGBA.
        is_in_doubt = 4 in interface.channels and not (
            settings.task == "pictures" or settings.range
        )
        with suppress(ModelError) if is_in_doubt else nullcontext():
            value_range = value_range or _range_of(wrap, loaded, settings, device, found)
        found = replace(found, range=value_range or found.range)
        if takes.mean and not output_range:
            wrap = wrap.giving(
                other_output_range(
                    lambda label: wrap.giving(label)(inner, device, found.range), device, found
                )
            )
        module = wrap(inner, device, found.range)
        if is_in_doubt and not (value_range and restores(module, device, found)):
            raise MaybeNotRgba(
                f"{name} takes or gives four channels, which do not look like RGBA. If they are, "
                "add `--set task=pictures`."
            )
        is_map = interface.channels == (3, 1) and settings.task == "auto"
        if is_map and not shows_the_photo(module, device, found):
            raise Undecided(
                f"{name} gives one channel, which does not show the photo. If it is a segmenter's "
                "matte, add `--set task=mask`; if it is a depth map, `--set task=depth`; if it is "
                "a grey picture, such as a drawing, `--set task=pictures`; for its numbers, "
                "`--set task=tensors`.",
                task="pictures",
            )
        known = traits or found
        traits = replace(
            found, tiles_well=known.tiles_well, unfit_precisions=known.unfit_precisions
        )
    traits = replace(traits, range=value_range or traits.range)
    around = partial(wrap, value_range=traits.range)

    if clash := [each.name for each in further if each.name in RESERVED]:
        raise ModelError(
            f"{name} takes {clash[0]!r}, which is the name of a request's option. Rename it."
        )
    backend = exported.backend if exported else None
    warnings = list(loaded.warnings)
    if loaded.traits:
        warnings += settings.without_effect(["output"], f"{name} has only one")
    state = state_inputs(exported.backend, exported.output) if exported else interface.state
    return Network(
        *(around(inner, device), name, traits, device, source, settings, backend),
        *(warnings, further, channels, exported, around),
        margin=interface.margin.width if interface.margin else 0,
        state=() if wiring else state,
        wiring=wiring,
    )


def _photo_spec(loaded: Loaded) -> ImageSpec | None:
    return ImageSpec.of(photo_first(loaded.inputs)[0], alpha=True) if loaded.inputs else None


def _conventions(
    exported: ExportedNetwork | None, settings: Settings, channels: tuple[int, int]
) -> tuple[Conventions, Conventions]:
    """Of the photo and of the result. What is said of only one of them holds for both."""
    takes = gives = Conventions()
    if exported:
        takes, gives = map(
            exported.backend.conventions, (exported.image.spec.name, exported.output)
        )
        if not takes.mean and exported.image.range:
            takes = takes.spanning(*RANGES[exported.image.range])
    if settings.range:
        takes, gives = (replace(each, mean=None, std=None) for each in (takes, gives))
    scaled = gives if gives.mean else takes
    order = settings.channels or takes.channels or gives.channels
    is_linear = takes.is_linear or gives.is_linear
    return (
        Conventions(order if channels[0] > 1 else None, takes.mean, takes.std, is_linear),
        Conventions(order if channels[1] > 1 else None, scaled.mean, scaled.std, is_linear),
    )


def _interface(
    loaded: Loaded,
    image: ImageSpec | None,
    settings: Settings,
    device: torch.device,
    size: Size | None,
    only: bool,
) -> Interface:
    module = loaded.module
    if isinstance(module, ExportedNetwork):  # it has picked its own output
        guesses, settings = [module.by_name], replace(settings, output=None)
    elif isinstance(module, Wired):
        guesses = [module.wiring.arguments]
    elif loaded.traits:
        return Interface(mask_argument(settings) if isinstance(module, Inpainter) else Arguments())
    elif image and len(loaded.inputs) > 1:
        guesses = [from_specs(loaded.inputs, image, settings)]
    elif loaded.inputs:
        guesses = [Arguments()]
    else:
        guesses = list(
            from_forward(module.inner if isinstance(module, Unaligned) else module, settings)
        )
    return find_interface(module, guesses, settings, device, size, only)


def _refuse_kept_state(module: nn.Module, name: str, traits: Traits, device: torch.device) -> None:
    def photo(height: int, width: int) -> Array:
        return to_tensor(sample(PORTRAIT, height, width), "0..1", CPU).contiguous().numpy()

    @torch.inference_mode()
    def run(image: Array) -> Array:
        return module(torch.from_numpy(image).to(device)).float().cpu().numpy()

    height, width = traits.fixed_size or traits.padded(48, 48)
    resized = None if traits.fixed_size else photo(*traits.padded(height + 1, width))
    refuse_kept_state(name, run, photo(height, width), resized)
    if traits.fixed_size:
        unseen = [photo(height, width).repeat(copies, 0) for copies in (2, 3)]
    else:  # no other probe is wider than it is high by this much
        wide = traits.padded(height, width + 2 * traits.multiple + 5)
        unseen = [photo(*wide), photo(*wide[::-1])]
    refuse_leaks(name, module, *(torch.from_numpy(each).to(device) for each in unseen))


def _range_of(
    wrap: _Wrapping, loaded: Loaded, settings: Settings, device: torch.device, traits: Traits
) -> str:
    """A known architecture's range, if the module gives that one's picture. Else it is probed."""

    def known() -> str | None:
        with suppress(Exception), torch.inference_mode():
            twin = recognise([weights], loaded.path, with_stored_statistics([weights], settings))
            image = to_tensor(
                sample(PORTRAIT, *traits.padded(*twin.traits.padded(64, 64))),
                twin.traits.range,
                device,
            )
            wanted = twin.module.to(device, torch.float32).eval()(image.contiguous())
            low, high = RANGES[twin.traits.range]
            plain = _Wrapping(wrap.interface, False)(loaded.module, device, twin.traits.range)
            if (plain(image.contiguous()) - wanted).abs().max() < _SAME_SHARE * (high - low):
                return twin.traits.range
        return None

    weights = loaded.weights or {}
    if any(each.matches(weights) for each in ARCHITECTURES) and (found := known()):
        return found
    try:
        return find_range(partial(wrap, loaded.module, device), loaded.name, device, traits)
    except ModelError:
        if weights and (found := known()):  # only now, because asking spandrel takes seconds
            return found
        raise
