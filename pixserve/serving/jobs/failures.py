"""The errors about jobs' files. They name no path, since any caller may see them."""

from __future__ import annotations

from ...handlers.errors import ResultLost, StoreFull


def cannot_write(error: BaseException) -> StoreFull:
    cause = getattr(error, "strerror", None) or getattr(error.__cause__, "strerror", None)
    return StoreFull(
        f"The server cannot write its jobs: {cause or error}. Make room on its disk, or give it "
        "another `--jobs-dir`."
    )


def lost(name: str, fault: str) -> ResultLost:
    return ResultLost(
        f"The job's {'result' if name.startswith('result') else 'upload'} {fault}. "
        "DELETE the job, and submit it again."
    )
