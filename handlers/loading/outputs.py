"""Chooses among a model's outputs: by the setting `output`, or else by what they show."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ..core.settings import Settings
from ..core.traits import RANGES, Traits
from ..core.values import quoted
from ..errors import SettingsError
from ..images.tensors import psnr
from .ranges import likeness, small_and_sharp
from .undecided import Undecided

_DARK = (0.1, 0.25)
_NOISE = 0.08
_OUTLINE_SIDE, _FAINT_LIKENESS = 6, 0.5
_SAME_DB, _COPY_DB, _UNHARMED_DB = 50.0, 70.0, 30.0
_GAIN_DB, _LEAD_DB = 1.0, 0.5


def choose_output(
    names: Sequence[str], fitting: Sequence[str], settings: Settings, what: str = "picture"
) -> str:
    """Raises if several are `fitting`, and the settings name none."""
    asked = settings.output
    if asked is None:
        if len(fitting) == 1:
            return fitting[0]
        raise Undecided(
            f"The model gives {len(fitting)} outputs that could be its {what}, and running it does "
            f"not show which is. Name one: {', '.join(f'`--set output={n}`' for n in fitting)}.",
            output=fitting[0],
        )
    by_index = dict(zip(map(str, range(len(names))), names, strict=True))
    name = next((n for n in (asked, f"output_{asked}") if n in names), by_index.get(asked))
    if not name or name not in fitting:
        fault = f"which is no {what}" if name else "which the model does not have"
        raise SettingsError(
            f"The setting output is {quoted(asked)}, {fault}. Choose from "
            f"{', '.join(fitting)}, as in `--set output={fitting[-1]}`."
        )
    return name


def likeliest_pictures(
    run: Callable[[Tensor, str], Mapping[str, Tensor]],
    shapes: Mapping[str, Sequence[int]],
    size: tuple[int, int],
    settings: Settings,
    device: torch.device,
) -> list[str]:
    """Those of the outputs in `shapes` that may be the photo: one, if a trial makes that clear.

    `run` takes RGB of `size` in the range that it is told. Names and order prove nothing: exports
    call a gain map `output_image`, and list their stages either way round.
    """
    scale = max(shape[2] for shape in shapes.values()) // size[0]
    small, sharp = small_and_sharp(Traits("0..1", scale, fixed_size=size), device)
    clean = torch.from_numpy(small).to(device).permute(2, 0, 1)[None].contiguous() / 255
    noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(0)).to(device)
    given = [clean, *(clean * share for share in _DARK), (clean + _NOISE * noise).clamp(0, 1)]

    def in_range(label: str, image: Tensor) -> dict[str, Tensor]:
        (low, high), (least, most) = RANGES[label], RANGES[settings.output_range or label]
        outputs = run(image * (high - low) + low, label)
        return {name: (outputs[name].float()[:, :3] - least) / (most - least) for name in shapes}

    labels = [settings.range] if settings.range else RANGES
    trials = [[in_range(label, image) for image in given] for label in labels]
    shown = [
        [n for n in shapes if any(_shows(made[n], i) for made, i in zip(trial, given, strict=True))]
        for trial in trials
    ]
    pool = [name for name in shapes if any(name in names for names in shown)] or list(shapes)
    rank = {name: (shapes[name][1] == 3, shapes[name][2]) for name in pool}
    first, *others = pool = [name for name in pool if rank[name] == max(rank.values())]

    def always(test: Callable[[dict[str, Tensor], Tensor], bool]) -> bool:
        return all(test(*pair) for trial in trials for pair in zip(trial, given, strict=True))

    if always(lambda made, _: all(psnr(made[first], made[n]) >= _SAME_DB for n in others)):
        # Beside the photo itself, a matte or a grey picture is what the model is for.
        is_idle = always(lambda made, image: psnr(made[first], image) >= _COPY_DB)
        return [first, *(n for n in shapes if is_idle and shapes[n][1] == 1 and n not in pool)]
    winners = {
        name
        for trial, names in zip(trials, shown, strict=True)
        for name in _best_restorers(trial, given, sharp, [n for n in pool if n in names])
    }
    return list(winners) if len(winners) == 1 else pool


def _shows(output: Tensor, image: Tensor) -> bool:
    """False for residuals, flows, curves and features. A negative shows the photo."""
    inside = ((output > -0.1) & (output < 1.1)).float().mean()
    outlines = [functional.adaptive_avg_pool2d(each, _OUTLINE_SIDE) for each in (output, image)]
    fine, coarse = (
        float(made.std((2, 3)).mean() / given.std((2, 3)).mean())
        for made, given in ((output, image), outlines)
    )
    # A residual has the photo's edges, and little of its shapes.
    has_shapes = coarse > max(0.1, fine / 2) and abs(likeness(*outlines)) > _FAINT_LIKENESS
    return bool(inside > 0.9 and has_shapes)


def _best_restorers(
    trial: Sequence[Mapping[str, Tensor]], given: Sequence[Tensor], sharp: Tensor, pool: list[str]
) -> set[str]:
    """Each output that clearly mends a small, a dark or a noisy photo best."""

    def score(picture: Tensor) -> float:
        """Brightness alone counts for nothing, or a flat gain map would mend a dark photo."""
        picture = functional.interpolate(picture.clamp(0, 1), sharp.shape[2:], mode="bicubic")
        target = sharp.mean(1, keepdim=True) if picture.shape[1] == 1 else sharp
        return psnr(picture - picture.mean(), target - target.mean(), (-1, 1)) - 6

    winners = set()
    for made, image in zip(trial, given, strict=True) if pool else ():
        scores = {name: score(made[name]) for name in pool}
        best = max(pool, key=scores.__getitem__)
        channels = made[best].shape[1]
        before = score(image if channels == 3 else image.mean(1, keepdim=True))
        # A blurred map removes noise too, but spoils a clean photo.
        if image is given[-1] and score(trial[0][best]) < min(_UNHARMED_DB, score(given[0])):
            continue
        if scores[best] >= before + _GAIN_DB:
            winners |= {name for name in pool if scores[name] > scores[best] - _LEAD_DB}
    return winners
