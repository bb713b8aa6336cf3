"""Creates the handler: ours, or the user's subclass of it."""

from __future__ import annotations

import sys
from types import ModuleType

from ..errors import ModelError
from ..loading.source import Code
from ..loading.user_code import classes_in
from .handler import ImageHandler
from .script_handler import ScriptHandler


def create_handler(code: Code | None) -> ImageHandler:
    if code is None:
        return ImageHandler()
    _answer_to_public_name()
    classes = classes_in(code, ImageHandler)
    leaves = [c for c in classes if not any(o is not c and c in o.__mro__ for o in classes)]
    if len(leaves) > 1:
        raise ModelError(
            f"{code.path.name} defines {' and '.join(c.__name__ for c in leaves)}. "
            f"Name one, as in `--handler {code.path.name}:{leaves[-1].__name__}`."
        )
    handler = leaves[0]()
    if not isinstance(handler, ImageHandler):
        raise ModelError(f"{code} is no handler. Subclass pixserve.handlers.ImageHandler.")
    return handler


def create_script_handler() -> ScriptHandler:
    _answer_to_public_name()
    return ScriptHandler()


def _answer_to_public_name() -> None:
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
