"""Chooses the few headers and query parameters that a job's record may hold."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from urllib.parse import parse_qsl, urlencode

from ...archiver.layout import BUNDLE
from ...handlers.wire.headers import QUERY, REQUEST_ID, ROUTE
from ...handlers.wire.options import HEADER_PREFIX, SAGEMAKER_HEADER, Names, custom_attributes
from ..engine import Deployment
from .record import JobRecord

_ALWAYS_READ = {
    *("accept", "content-type", "content-encoding", "inference-header-content-length"),
    *("host", "explain", "url_path", ROUTE, REQUEST_ID),
}
_CREDENTIAL = re.compile(
    r"authori[sz]|authenticat|cookie|secret|passw|credential|session|signature|assertion|referer"
    r"|oidc|[cx]srf|(token|key|jwt|auth|\bsig|cert)(?![a-z])"
)
_QUOTED_NAME = re.compile(rb"""["']([\w-]{1,100})(?=["'])""")


def redact(job: JobRecord, deployment: Deployment | None) -> None:
    """Sets `headers` and `fields` to what a later start needs to run the job.

    Until the model is known, any name that is not a credential's may be one that it reads.
    """
    if job.finished:
        job.headers = {k: v for k, v in job.headers.items() if k.lower() == REQUEST_ID}
        job.fields, job.withheld, job.sent = [], [], None
    if not job.sent:
        return
    headers, fields = job.sent
    names = Names(deployment.further_inputs if deployment else ())
    knows_inputs = deployment and deployment.has_been_ready

    def is_read(name: str) -> bool:
        return not deployment or name.lower() in _names_in_code(deployment)

    def is_a_choice(name: str) -> bool:
        return bool(names.find(name)) or not (knows_inputs or _is_a_credential(name))

    def stored(name: str, value: str) -> str | None:
        """A name that is not understood stays without its value, since the reply reports it."""
        if name == QUERY:
            pairs = parse_qsl(value, keep_blank_values=True)
            return urlencode([(key, text * is_a_choice(key)) for key, text in pairs])
        if name in _ALWAYS_READ or (is_read(name) and not _is_a_credential(name)):
            return value
        if name == SAGEMAKER_HEADER:
            pairs = custom_attributes(value)
            return ",".join(f"{key}={text}" for key, text in pairs if is_a_choice(key))
        if name.startswith(HEADER_PREFIX):
            return value * is_a_choice(name.removeprefix(HEADER_PREFIX))
        return None

    job.headers = {
        k: kept for k, v in headers.items() if (kept := stored(k.lower(), v)) is not None
    }
    job.fields = [(name, value) for name, value in fields if not _is_a_credential(name)]
    lost = [name for name, value in headers.items() if job.headers.get(name) != value]
    lost += [name for name, _ in fields]
    job.withheld = [name for name in lost if _is_a_credential(name) and is_read(name)]


def missing_credentials(job: JobRecord, deployment: Deployment) -> list[str]:
    """Those that the model's code may read, and that went with an earlier server's memory."""
    named = () if job.sent else job.withheld
    return [name for name in named if name.lower() in _names_in_code(deployment)]


def _is_a_credential(name: str) -> bool:
    return bool(_CREDENTIAL.search(name.lower()))


def _names_in_code(deployment: Deployment) -> frozenset[str]:
    """A script or a handler has to spell out the name of a header that it looks up."""
    shipment = deployment.shipment
    return frozenset() if shipment.decodes_pictures else _quoted_names(shipment.folder)


@lru_cache(64)
def _quoted_names(folder: Path) -> frozenset[str]:
    found = set[bytes]()
    for place, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name != BUNDLE]
        for name in (name for name in files if name.endswith(".py")):
            with suppress(OSError):
                found.update(_QUOTED_NAME.findall(Path(place, name).read_bytes()))
    return frozenset(name.decode().lower() for name in found)
