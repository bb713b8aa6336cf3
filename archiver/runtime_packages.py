"""Adds the package that runs an exported model to its requirements: AWS's images have none."""

from __future__ import annotations

import re
from importlib import metadata
from pathlib import Path

from ..handlers.loading.formats import weights_format
from .finding import Model


def with_runtime(model: Model, runtime: str, scratch: Path) -> Path:
    """The requirements, with the releases that the rehearsal ran on unless they name their own."""
    from ..handlers.executors.choice import needed_by

    content = model.requirements.read_bytes() if model.requirements else b""
    is_utf16 = content.startswith((b"\xff\xfe", b"\xfe\xff"))
    lines = content.decode("utf-16" if is_utf16 else "utf-8-sig", "replace").splitlines()
    for executor in needed_by(runtime, weights_format(model.source.weights)):
        named = rf"\s*{executor.package.replace('-', '[-_.]')}([-_](cpu|gpu))?(?![\w-])"
        if not any(re.match(named, line, re.IGNORECASE) for line in lines):
            package = metadata.packages_distributions().get(executor.module, [executor.package])[0]
            lines.append(f"{package}=={metadata.version(package)}")
    path = scratch / "requirements.txt"
    path.write_text("\n".join([*lines, ""]), encoding="utf-8")
    return path
