"""Loads a laid-out model with TorchServe's own loader, in a child process, as a worker would.

Run as a script, this file is the child. It imports nothing of pixserve, so the folder must be
complete in itself.
"""

from __future__ import annotations

import json
import sys
from importlib import import_module
from pathlib import Path


def dry_run(folder: Path, name: str, entry: str, report: Path) -> None:
    from ts.model_loader import TsModelLoader

    sys.path[0] = str(folder)
    TsModelLoader().load(name, str(folder), entry, None, 1)
    loaded = sys.modules[import_module(Path(entry).stem).handle.__module__]._loaded
    failed = isinstance(loaded, Exception)
    report.write_text(json.dumps({"error": str(loaded)} if failed else loaded.describe()))


if __name__ == "__main__":
    dry_run(Path(sys.argv[1]), sys.argv[2], sys.argv[3], Path(sys.argv[4]))
