"""Chooses among a model's outputs, by the setting `output`."""

from __future__ import annotations

from collections.abc import Sequence

from ..core.settings import Settings
from ..core.values import quoted
from ..errors import SettingsError


def choose_output(
    names: Sequence[str], fitting: Sequence[str], settings: Settings, what: str = "picture"
) -> tuple[str, list[str]]:
    """Returns the name, and a warning if another of those that are `fitting` might be meant."""
    asked = settings.output
    if asked is None:
        if len(fitting) == 1:
            return fitting[0], []
        others = " or ".join(f"`--set output={name}`" for name in fitting[1:])
        return fitting[0], [
            f"The model gives {len(fitting)} outputs that could be its {what}, and {fitting[0]!r} "
            f"is used. For another, add {others}."
        ]
    by_index = dict(zip(map(str, range(len(names))), names, strict=True))
    name = next((n for n in (asked, f"output_{asked}") if n in names), by_index.get(asked))
    if not name or name not in fitting:
        fault = f"which is no {what}" if name else "which the model does not have"
        raise SettingsError(
            f"The setting output is {quoted(asked)}, {fault}. Choose from "
            f"{', '.join(fitting)}, as in `--set output={fitting[-1]}`."
        )
    return name, []
