"""Every error whose text may reach a user. Each says what was found, where, and what to do.

PixserveError                  500
├── BadRequest                 400
│   ├── CorruptImage           400
│   ├── Unauthorized           401
│   ├── Forbidden              403
│   ├── NotFound               404
│   ├── MethodNotAllowed       405
│   ├── NotAcceptable          406
│   ├── RequestTimeout         408
│   ├── Conflict               409
│   │   └── KeyReused          422
│   ├── ResultLost             410
│   ├── PreconditionFailed     412
│   ├── TooLarge               413
│   ├── UnsupportedMedia       415
│   ├── RangeNotSatisfiable    416
│   └── RateLimited            429
├── InferenceError             500
├── OutOfMemory                507
├── StoreFull                  507
├── ModelUnavailable           503
├── Overloaded                 503
├── StoreUnavailable           503
├── WorkerDied                 503
├── Cancelled                  503
├── ModelError                 the model cannot be found, loaded or run
├── SettingsError              a setting or flag is wrong
├── FileError                  an input or output file cannot be used
└── ServerError                the server cannot start, or stopped
    └── InternalError          a fault in pixserve's own code
"""

from __future__ import annotations

import re
from typing import ClassVar


class PixserveError(Exception):
    status: ClassVar[int] = 500
    request_id: str | None = None
    """Set by `Client`, if the server gave one. The server's log has it too."""

    def as_json(self) -> dict[str, object]:
        return {"code": self.status, "type": type(self).__name__, "message": str(self)}


class BadRequest(PixserveError):
    status = 400


class CorruptImage(BadRequest):
    pass


class Unauthorized(BadRequest):
    status = 401


class Forbidden(BadRequest):
    status = 403


class NotFound(BadRequest):
    status = 404


class MethodNotAllowed(BadRequest):
    status = 405


class NotAcceptable(BadRequest):
    status = 406


class RequestTimeout(BadRequest):
    status = 408


class Conflict(BadRequest):
    status = 409


class KeyReused(Conflict):
    status = 422


class ResultLost(BadRequest):
    status = 410


class PreconditionFailed(BadRequest):
    status = 412


class TooLarge(BadRequest):
    """If a smaller picture would fit, the two `args` are the text round the `max_side` for it."""

    status = 413
    fitting_share: float | None = None
    """How far the picture's sides must shrink."""
    longer_side = 0
    """The picture's. A model that resizes its photo on the way puts the photo's here."""

    def fits_at(self, side: int, longer_side: int) -> TooLarge:
        self.fitting_share, self.longer_side = (side + 0.5) / longer_side, longer_side
        return self

    def __str__(self) -> str:
        if not self.fitting_share:
            return super().__str__()
        return f"max_side={max(1, int(self.fitting_share * self.longer_side))}".join(self.args)


class UnsupportedMedia(BadRequest):
    status = 415


class RangeNotSatisfiable(BadRequest):
    status = 416


class RateLimited(BadRequest):
    status = 429

    def __init__(self, message: str, retry_seconds: int = 1) -> None:
        super().__init__(message)
        self.retry_seconds = retry_seconds


class InferenceError(PixserveError):
    pass


class OutOfMemory(PixserveError):
    status = 507


class StoreFull(PixserveError):
    status = 507


class ModelUnavailable(PixserveError):
    status = 503


class Overloaded(PixserveError):
    status = 503


class StoreUnavailable(PixserveError):
    status = 503


class WorkerDied(PixserveError):
    status = 503


class Cancelled(PixserveError):
    status = 503


class ModelError(PixserveError):
    pass


class SettingsError(PixserveError):
    pass


class FileError(PixserveError):
    pass


class ServerError(PixserveError):
    pass


class InternalError(ServerError):
    pass


def summarise(error: BaseException, limit: int = 300) -> str:
    """One line on any exception, for use inside a message of ours."""
    if isinstance(error, PixserveError):
        return str(error)
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    # TorchScript puts a traceback first and the cause last.
    line = lines[-1] if "TorchScript" in lines[0] else lines[0]
    line = re.sub(rf"^{type(error).__name__}: |\x1b\[[0-9;]*m", "", line)
    return f"{type(error).__name__}: {line[:limit]}".rstrip(": .")


OWN_CODE = (
    "To make a picture of its tensors, follow it in a chain with a step `function: FILE.py:NAME`. "
    "For any other reply, write a `--script`, in which `pixserve.decode(payload)` gives the photo."
)
"""For an error about a network that fits no task."""


def install_hint(extra: str, package: str) -> str:
    """The pip command for an optional feature, with or without pixserve installed."""
    return f"Install it with `pip install {package}` (pixserve's `{extra}` extra)."
