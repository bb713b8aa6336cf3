"""The headers by which the gateway and a worker talk, and the cleaning of users' headers."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

ROUTE = "pixserve-route"
"""Tells the worker which family of routes a request came by."""
QUERY = "pixserve-query"
"""The URL's query string, as it came."""
TICKET = "pixserve-ticket"
"""The gateway's id for a request that goes through the engine, for progress and cancelling."""
SEGMENT = "pixserve-segment"
"""Names the field that holds one segment of a clip, which the gateway has cut."""
REQUEST_ID = "x-request-id"
"""Names the request in replies and in logs. A client may choose it, so it need not be unique."""
MODEL_VERSION = "X-Pixserve-Model-Version"
"""The gateway adds it to each reply of a worker."""
ONLY_FROM_THE_GATEWAY = (TICKET, SEGMENT)
OF_THE_CONNECTION = {"content-length", "transfer-encoding", "connection"}
NOT_FROM_HOOKS = {"content-type", *OF_THE_CONNECTION}
ACCOUNT = "pixserve-account"
"""Carries `Reply.account` from a TorchServe worker to the gateway."""
FACTS_FILE = ".pixserve-facts.json"
"""Where a TorchServe worker leaves `Handler.facts`, in the model's folder."""


def cleaned(headers: Mapping[str, object]) -> dict[str, str]:
    """Returns them in plain ASCII. Hooks and scripts may put anything in a header."""
    return {
        re.sub(r"[^A-Za-z0-9_.-]", "-", name) or "-": re.sub(r"[^ -~]", "?", str(text)).strip()
        for name, text in headers.items()
    }


def header_in(headers: Mapping[str, str], name: str) -> str:
    """`name` is in lower case, and the keys may be in any."""
    return next((value for key, value in headers.items() if key.lower() == name), "")


def tag_for(requests: Iterable[Mapping[str, str]]) -> str:
    """What a line in the log starts with, if it is about the requests that have these headers."""
    ids = ",".join(filter(None, (header_in(each, REQUEST_ID)[:128] for each in requests)))
    return f"[{ids}] " if ids else ""
