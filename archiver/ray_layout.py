"""What AWS's Ray Serve image looks for at the top of a model.tar.gz."""

from __future__ import annotations

from pathlib import Path

import yaml

from ..handlers.atomic import write_atomically
from .layout import BUNDLE

SERVE_CONFIG = "config.yaml"
DEPLOYMENT = "deployment.py"


def add_ray_files(folder: Path, name: str) -> None:
    application = {"name": name, "route_prefix": "/", "import_path": "deployment:build"}
    files = {
        SERVE_CONFIG: yaml.safe_dump({"applications": [application]}, sort_keys=False),
        DEPLOYMENT: f"from {BUNDLE}.ray.image import build  # noqa: F401\n",
    }
    for file_name, text in files.items():
        with write_atomically(folder / file_name) as file:
            file.write(text.encode())
