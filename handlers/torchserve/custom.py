"""Creates the handler: ours, or the user's subclass of it."""

from __future__ import annotations

from ..errors import ModelError
from ..loading.source import Code
from ..loading.user_code import answer_to_public_name, classes_in
from .handler import ImageHandler
from .script_handler import ScriptHandler


def create_handler(code: Code | None) -> ImageHandler:
    if code is None:
        return ImageHandler()
    answer_to_public_name()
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
    answer_to_public_name()
    return ScriptHandler()
