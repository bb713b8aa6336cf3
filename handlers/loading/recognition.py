"""Tells a state dict's architecture: a built-in one, another package's, or one of spandrel's."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from torch import nn

from ..architectures import ARCHITECTURES, RESNET_GENERATOR, UNET_GENERATOR, from_spandrel
from ..architectures.interface import Architecture, StateDict
from ..core.settings import Settings
from ..core.traits import RANGES, Traits
from ..errors import ModelError, SettingsError, install_hint, summarise
from ..host import extensions
from .matching import load_if_fitting, shortly
from .source import make_importable
from .user_code import answer_to_public_name

logger = logging.getLogger("pixserve")

SPANDREL = "spandrel"
_OWN_CLASS = "Give its own class with `--model-file FILE.py`."


@dataclass(frozen=True)
class Recognised:
    module: nn.Module
    name: str
    traits: Traits
    provider: str | None
    """The distribution that holds its code, unless it is built in."""
    weights: StateDict
    """The one of the candidates that it holds."""
    reads: tuple[str, ...]
    """Which of the settings `align_corners` and `model_args` it may use."""


@dataclass(frozen=True)
class _Suspect:
    name: str
    provider: str | None
    load: Callable[[], tuple[nn.Module, Traits]]
    reads: tuple[str, ...] = ()


class _Misfit(Exception):
    pass


def recognise(candidates: Sequence[StateDict], path: Path, settings: Settings) -> Recognised:
    """The first architecture that the weights fit. The likeliest reading of them is tried first."""
    make_importable(path)
    lookup, refusals = _Lookup(settings), []
    for weights, suspect in ((each, s) for each in candidates for s in lookup.suspects(each)):
        try:
            module, traits = suspect.load()
        except (SettingsError, MemoryError):
            raise
        except ModelError as error:
            refusals.append(f"is {suspect.name}, but {str(error).rstrip('.')}.")
        except Exception as error:
            refusals.append(
                f"looks like {suspect.name} but does not fit it: {_why(error)}. {_OWN_CLASS}"
            )
        else:
            return Recognised(
                module, suspect.name, traits, suspect.provider, weights, suspect.reads
            )
    if refusals:
        raise ModelError(f"{path.name} {refusals[0]}")
    keys = max(map(list, candidates), key=len)
    known = ", ".join(architecture.name for architecture in ARCHITECTURES)
    raise ModelError(
        f"{path.name} holds weights ({', '.join(keys[:3])}, ...) of none of the "
        f"known architectures ({', '.join([known, *lookup.asked])}). "
        + " ".join([_OWN_CLASS, *lookup.unavailable.values()])
    )


def with_stored_statistics(candidates: Sequence[StateDict], settings: Settings) -> Settings:
    """The settings with which the batch norm of pix2pix and CycleGAN runs as under `.eval()`."""
    generators = UNET_GENERATOR, RESNET_GENERATOR
    if not any(each.matches(weights) for each in generators for weights in candidates):
        return settings
    return replace(settings, model_args={"statistics": "stored", **(settings.model_args or {})})


class _Lookup:
    """Asks the cheapest first, and imports nothing before it must."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.asked: dict[str, None] = {}
        self.unavailable: dict[str, str] = {}

    def suspects(self, weights: StateDict) -> Iterator[_Suspect]:
        for architecture in ARCHITECTURES:
            if architecture.matches(weights):
                yield self._suspect(architecture, None, weights)
        yield from self._registered(weights)
        yield from self._spandrels(weights)

    def _suspect(self, found: Architecture, provider: str | None, weights: StateDict) -> _Suspect:
        load = partial(_load, found, weights, self._settings)
        return _Suspect(found.name, provider, load, found.reads)

    def _registered(self, weights: StateDict) -> Iterator[_Suspect]:
        for name, entry in extensions.registered(extensions.ARCHITECTURES).items():
            if entry.value in self.unavailable:
                continue
            provider = entry.dist.name if entry.dist else name
            answer_to_public_name()
            try:
                architecture = entry.load()
                self.asked[architecture.name] = None
                matches = architecture.matches(weights)
            except (Exception, SystemExit) as error:
                self.unavailable[entry.value] = (
                    f"The architecture {name} of the package {provider} is broken and was passed "
                    f"over ({summarise(error)}): upgrade or uninstall it."
                )
                logger.warning("%s", self.unavailable[entry.value])
                continue
            if matches:
                yield self._suspect(architecture, provider, weights)

    def _spandrels(self, weights: StateDict) -> Iterator[_Suspect]:
        try:
            if not find_spec(SPANDREL):
                hint = install_hint(SPANDREL, SPANDREL)
                self.unavailable[SPANDREL] = f"spandrel knows ESRGAN, SwinIR and more. {hint}"
                return
            weights = from_spandrel.unfused(weights)
            found = from_spandrel.detect(weights)
        except Exception as error:
            self.unavailable[SPANDREL] = (
                f"spandrel, which knows more, fails here ({summarise(error)}). "
                + install_hint(SPANDREL, "--upgrade spandrel")
            )
            return
        self.asked["those of spandrel"] = None
        if found:
            yield _Suspect(found.name, SPANDREL, partial(from_spandrel.load, found, weights))


def _load(
    architecture: Architecture, weights: StateDict, settings: Settings
) -> tuple[nn.Module, Traits]:
    module, traits = architecture.build(weights, settings)
    if traits.range not in RANGES:
        raise ModelError(f"its range is {traits.range!r}. Make it one of {', '.join(RANGES)}")
    if faults := load_if_fitting(module, weights):
        raise _Misfit(shortly(faults))
    return architecture.finish(module, traits), traits


def _why(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"{error.args[0]} is missing from the file"
    if isinstance(error, _Misfit):
        return str(error)
    # torch lists what does not fit below a heading.
    heading, _, details = str(error).partition("\n")
    listed = "loading state_dict" in heading
    return details.strip().splitlines()[0][:200].rstrip(". ") if listed else summarise(error)
