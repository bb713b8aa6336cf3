"""The Ray engine. See docs/ray.md.

Ray is imported only in a child process, the driver. `server`, `files` and `driver` are the
caller's side of it, and the other modules run inside it.
"""

from ...handlers.core.values import quoted
from ...handlers.errors import SettingsError


def is_ray(engine: str, usual: str) -> bool:
    if engine not in {usual, "ray"}:
        raise SettingsError(f"The engine is {quoted(engine)}, but must be {usual} or ray.")
    return engine == "ray"
