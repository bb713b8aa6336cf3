"""The entry point of a SageMaker container of your own, which is run as `IMAGE serve`."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from . import cli
from .handlers.core.endpoint import VARIABLE


def main(words: list[str]) -> int:
    if words[:1] != ["serve"]:
        return cli.main(words)
    if os.environ.get("SAGEMAKER_BATCH") != "true":
        os.environ.setdefault(VARIABLE, "realtime")
    model = Path(os.environ.get("SAGEMAKER_BASE_DIR", "/opt/ml"), "model")
    port = os.environ.get("SAGEMAKER_BIND_TO_PORT", "8080")
    # SageMaker authenticates callers before they reach the container. Later flags win.
    return cli.main(
        ["serve", str(model), "--host", "0.0.0.0", "--no-auth", "--port", port, *words[1:]]
    )


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
