"""TorchServe's config.properties: the shipped one, with changes."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from ... import plugin
from ..shipment import Shipment

PLUGIN_FOLDER = Path(plugin.__file__).parent


def properties_text(changes: Mapping[str, object]) -> str:
    lines = PLUGIN_FOLDER.with_name("config.properties").read_text().splitlines()
    changed = {key: f"{key}={_escaped(value)}" for key, value in changes.items()}
    lines = [changed.pop(line.partition("=")[0], line) for line in lines]
    return "\n".join([*lines, *changed.values(), ""])


def limits_for(shipments: Sequence[Shipment]) -> dict[str, object]:
    """What TorchServe takes once for all its models."""
    limits = [shipment.settings for shipment in shipments]
    return {
        "max_request_size": max(s.max_request_bytes for s in limits),
        "max_response_size": max(s.max_reply_bytes for s in limits) + 2**20,
        # Matches nothing. Even with the model API off, POST /workflows?url= would fetch any URL.
        "allowed_urls": "(?!)",
    }


def _escaped(value: object) -> str:
    # `torchserve` also reads the file in Python, without unescaping, so plain paths stay plain.
    return re.sub(r"[\\\n\r]", lambda match: f"\\u{ord(match[0]):04x}", str(value))
