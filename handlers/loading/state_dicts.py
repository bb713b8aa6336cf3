"""Finds a network's weights in a checkpoint, however its trainer wrapped and prefixed them.

Many trainers also keep a moving average of the weights, called EMA. Authors publish their results
with those, so they come first.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from torch import Tensor

from ..architectures.interface import StateDict
from ..core.values import quoted
from ..errors import ModelError, SettingsError
from .checkpoint import RESAVE
from .undecided import Undecided

logger = logging.getLogger("pixserve")

_WRAPPERS = (
    *("params_ema", "params-ema", "ema", "g_ema"),
    *("params", "state_dict", "model_state_dict", "model", "net"),
)
_GENERATOR = re.compile(r"(ema_?)?(generator|net_?g|gen|g)(_?ema)?", re.IGNORECASE)
_AVERAGE = re.compile(r"(net|model|gen|g)?ema(model|net|g)?|avg|averaged?|swa|shadow|gs")
_COUNTERS = {"n_averaged", "num_updates", "decay", "initted", "step", "steps"}
_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")


class Weights(dict[str, Tensor]):
    """A state dict that knows where in its checkpoint it lay."""

    def __init__(self, tensors: StateDict, place: tuple[str, ...] = ()) -> None:
        super().__init__(tensors)
        self.place = place

    @property
    def is_averaged(self) -> bool:
        is_optimisers = any(re.search("optim|exp_avg", name.lower()) for name in self.place)
        return any(map(_names_an_average, self.place)) and not is_optimisers

    @property
    def size(self) -> int:
        return sum(tensor.numel() for tensor in self.values())

    @property
    def key(self) -> str:
        return ".".join(self.place) or "."

    @property
    def name(self) -> str:
        return quoted(self.key) if self.place else "the top"

    def under(self, head: str) -> Weights:
        prefix = f"{head}."
        part = {k.removeprefix(prefix): v for k, v in self.items() if k.startswith(prefix)}
        return Weights(part, (*self.place, head))


def state_dicts(checkpoint: object, path: Path, key: str | None = None) -> list[Weights]:
    """Every way to read the checkpoint as one network's weights, the likeliest first."""
    if isinstance(checkpoint, Mapping) and not checkpoint:  # a network with no parameters
        return [Weights({})]
    found = [variant for weights in _nested(checkpoint, ()) for variant in _unprefixed(weights)]
    if not found:
        raise ModelError(f"{path.name} holds no state dict. {RESAVE}")
    averages = [weights for weights in found if weights.is_averaged]
    others = [weights for weights in found if not weights.is_averaged]
    pairs = [(average, trained) for average in averages for trained in others]
    pairs += [pair for weights in found for pair in _pairs_within(weights)]
    completed = [whole for pair in pairs if (whole := _completed(*pair))]
    found = [*completed, *averages, *others]
    if key and not (named := [each for each in found if f"{each.key}.".startswith(f"{key}.")]):
        keys = ", ".join(dict.fromkeys(each.key for each in found))
        raise SettingsError(
            f"The setting checkpoint_key is {quoted(key)}, and {path.name} has no weights there. "
            f"Choose from {keys}."
        )
    return named if key else found


def check_choice(chosen: Weights, candidates: Sequence[Weights], path: Path) -> None:
    """Raises if other weights fit as well, or if their average does not fit."""
    rest = [other for other in candidates if not _overlap(other.place, chosen.place)]
    rivals = [
        other
        for other in rest
        if other.is_averaged == chosen.is_averaged
        and {k: v.shape for k, v in other.items()} == {k: v.shape for k, v in chosen.items()}
        and not all(chosen[k].equal(other[k]) for k in chosen)
    ]
    if rivals:
        keys = dict.fromkeys(each.key for each in (chosen, *rivals))
        raise Undecided(
            f"{path.name} has {len(keys)} sets of weights that fit, and does not say which to "
            f"serve. Name one: {', '.join(f'`--set checkpoint_key={key}`' for key in keys)}.",
            checkpoint_key=chosen.key,
        )
    if chosen.is_averaged:
        logger.info("Using the averaged (EMA) weights in %s.", chosen.name)
        return
    for other in rest:
        if other.is_averaged and 2 * other.size > chosen.size > other.size / 2:
            raise Undecided(
                f"{path.name} has averaged (EMA) weights in {other.name}, which do not fit the "
                f"network. The training weights in {chosen.name} do, but may give worse pictures. "
                "Save the average under the network's own names, or accept the training weights "
                f"with `--set checkpoint_key={chosen.key}`.",
                checkpoint_key=chosen.key,
            )


def _overlap(first: tuple[str, ...], second: tuple[str, ...]) -> bool:
    return first[: len(second)] == second[: len(first)]


def _names_an_average(name: str) -> bool:
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=EMA)", " ", name).lower())
    return any(map(_AVERAGE.fullmatch, words))


def _nested(node: object, place: tuple[str, ...]) -> Iterator[Weights]:
    if "_modules" in getattr(node, "__dict__", ()):
        node = dict(_module_tensors(node, ""))
    if (
        isinstance(node, list | tuple) and Weights({}, place).is_averaged
    ):  # torch-ema's has no names
        node = {f"#{index}": tensor for index, tensor in enumerate(node)}
    if not isinstance(node, Mapping) or not all(isinstance(key, str) for key in node):
        return
    tensors = {key: value for key, value in node.items() if isinstance(value, Tensor)}
    if len(tensors) < len(node) and len(place) < 3:
        for key in sorted(node, key=(lambda k: _WRAPPERS.index(k) if k in _WRAPPERS else 99)):
            yield from _nested(node[key], (*place, key))
    if tensors:  # perhaps with a step counter or the like beside them
        yield Weights(tensors, place)


def _module_tensors(module: object, prefix: str) -> Iterator[tuple[str, Tensor]]:
    """The state dict of a module that was pickled whole."""
    state = getattr(module, "__dict__", {})
    for name, tensor in {**state.get("_parameters", {}), **state.get("_buffers", {})}.items():
        if tensor is not None and name not in state.get("_non_persistent_buffers_set", ()):
            yield prefix + name, tensor
    for name, child in state.get("_modules", {}).items():
        yield from _module_tensors(child, f"{prefix}{name}.")


def _unprefixed(weights: Weights) -> Iterator[Weights]:
    """The weights without DataParallel's, torch.compile's and a trainer's prefixes."""
    weights = Weights({k.replace("_orig_mod.", ""): v for k, v in weights.items()}, weights.place)
    yield weights
    counted = {key for key in _COUNTERS & weights.keys() if weights[key].numel() == 1}
    heads = {key.partition(".")[0] for key in weights.keys() - counted}
    if len(heads) == 1 and not heads & weights.keys():
        yield from _unprefixed(weights.under(*heads))
    elif counted and heads and weights.is_averaged:
        yield from _unprefixed(
            Weights({k: weights[k] for k in weights if k not in counted}, weights.place)
        )
    else:  # a GAN that was saved whole has its generator beside the discriminator
        for head in sorted(filter(_GENERATOR.fullmatch, heads - weights.keys())):
            yield from _unprefixed(weights.under(head))


def _pairs_within(weights: Weights) -> Iterator[tuple[Weights, Weights]]:
    """What may be an average and what it is of, where one state dict has both under prefixes."""
    heads = sorted({key.partition(".")[0] for key in weights if "." in key})
    for head in filter(_names_an_average, heads):
        rest = Weights({k: v for k, v in weights.items() if not k.startswith(f"{head}.")})
        beside = (v for other in heads if other != head for v in _unprefixed(weights.under(other)))
        for trained in (*beside, rest):
            yield from ((average, trained) for average in _unprefixed(weights.under(head)))


def _completed(average: Weights, trained: Weights) -> Weights | None:
    """An average may lack the buffers, the dots in its names, or names altogether."""
    if "#0" in average:
        left = iter([key for key in trained if not key.endswith(_BUFFERS)])
        keys = [
            next((k for k in left if trained[k].shape == t.shape), None) for t in average.values()
        ]
    else:
        undotted = {key.replace(".", ""): key for key in trained}
        keys = [undotted.get(key.replace(".", "")) for key in average]
    tensors = {
        k: t
        for k, t in zip(keys, average.values(), strict=True)
        if k and trained[k].shape == t.shape
    }
    is_its_average = len(tensors) == len(average) and 2 * average.size > trained.size
    return Weights(trained | tensors, average.place) if is_its_average else None
