"""A container's entry point. SageMaker runs `IMAGE serve`, and other hosts `IMAGE start`."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from . import cli
from .handlers.core.endpoint import VARIABLE

_EVERYWHERE: dict[str, object] = {"host": "0.0.0.0"}


def main(words: list[str]) -> int:
    if words[:1] == ["start"]:
        return cli.main(["serve", *words[1:]], _EVERYWHERE)
    if words[:1] != ["serve"]:
        return cli.main(words)
    if os.environ.get("SAGEMAKER_BATCH") != "true":
        os.environ.setdefault(VARIABLE, "realtime")
    model = Path(os.environ.get("SAGEMAKER_BASE_DIR", "/opt/ml"), "model")
    port = os.environ.get("SAGEMAKER_BIND_TO_PORT")
    # SageMaker authenticates callers itself. A token from any source outranks this default.
    defaults = _EVERYWHERE | {"no_auth": True}
    return cli.main(
        ["serve", str(model), *(["--port", port] if port else []), *words[1:]], defaults
    )


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
