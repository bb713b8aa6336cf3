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
    from ts.context import RequestProcessor
    from ts.model_loader import TsModelLoader

    sys.path[0] = str(folder)
    context = TsModelLoader().load(name, str(folder), entry, None, 1).context
    context.request_processor = [RequestProcessor({"describe": "True"})]
    facts = json.loads(import_module(Path(entry).stem).handle([{}], context)[0])
    failed = context.get_response_status(0)[0] != 200
    report.write_text(json.dumps({"error": facts["message"]} if failed else facts))


if __name__ == "__main__":
    dry_run(Path(sys.argv[1]), sys.argv[2], sys.argv[3], Path(sys.argv[4]))
