"""What a server's processes inherit from ours, on either engine."""

from __future__ import annotations

import os
from pathlib import Path

from .hosting import TOKEN_VARIABLE


def inherited_environment() -> dict[str, str]:
    environment = {k: v for k, v in os.environ.items() if k != TOKEN_VARIABLE}
    # Relative paths would change their meaning in a child's own folder.
    for key in {"PIXSERVE_CACHE", "PYTHONPATH"} & environment.keys():
        paths = filter(None, environment[key].split(os.pathsep))
        environment[key] = os.pathsep.join(str(Path(path).absolute()) for path in paths)
    return environment
