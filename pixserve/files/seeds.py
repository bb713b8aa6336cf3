"""The seeds that `pixserve run` takes in place of files, for a model that draws from noise."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ..handlers.core.values import quoted
from ..handlers.errors import SettingsError

_MOST = 100_000
_RANGE = re.compile(r"\s*(\d{1,16})\s*(?:(?:-|–|\.\.)\s*(\d{1,16})\s*)?", re.ASCII)


@dataclass(frozen=True)
class Seed:
    """Stands where an input's file would. Its content is its number."""

    number: int
    size = 0

    def __str__(self) -> str:
        return f"seed {self.number}"

    @property
    def name(self) -> str:
        return f"seed-{self.number:04}"

    @property
    def etag(self) -> str:
        return self.name

    def read(self) -> bytes:
        return str(self.number).encode()


def look_like_seeds(given: Sequence[object]) -> bool:
    return all(_RANGE.fullmatch(part) for each in given[:_MOST] for part in str(each).split(","))


def seeds_in(given: Sequence[object]) -> list[Seed]:
    """Each is a number, a range such as `0-99` with both its ends, or a list of those."""
    numbers: dict[int, None] = {}
    for part in (part for each in given or [""] for part in str(each).split(",")):
        match = _RANGE.fullmatch(part)
        if not (found := match and range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise SettingsError(
                f"The model draws from seeds, and {quoted(part)} is none. Give a number or a "
                "rising range in place of the files, as in `pixserve run MODEL 0-99 -o out/`."
            )
        if len(numbers) + len(found) > _MOST:
            raise SettingsError(f"These are over {_MOST:,} seeds. Run them in several parts.")
        numbers |= dict.fromkeys(found)
    return list(map(Seed, numbers))
