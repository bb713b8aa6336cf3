"""Within an archive these handlers go by a private name, which other people's code cannot know."""

from __future__ import annotations

import sys
from types import ModuleType


def answer_to_public_name() -> None:
    """Lets the user's `import pixserve.handlers` reach an archive's own copy of this package."""
    ours = __name__.rsplit(".", 2)[0]
    if ours == "pixserve.handlers":
        return
    front = sys.modules["pixserve"] = ModuleType("pixserve")
    front.__path__ = []
    vars(front)["handlers"] = sys.modules[ours]
    for name, module in list(sys.modules.items()):
        if name == ours or name.startswith(f"{ours}."):
            sys.modules["pixserve.handlers" + name.removeprefix(ours)] = module
