"""An endpoint on this machine, which serves the same archives within the same limits."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import urllib3

from ..archiver.model import resolve
from ..handlers.core.endpoint import VARIABLE
from ..handlers.errors import BadRequest, ServerError
from ..serving.server import Server
from .archives import SUFFIX, Archive
from .endpoint import Invocation, error_from
from .hosting import EndpointOptions

_HOST = "127.0.0.1"


class LocalEndpoint:
    def __init__(
        self, archives: Sequence[Archive], hosting: EndpointOptions, port: int, scratch: Path
    ) -> None:
        self.name = "local"
        self.kind = hosting.kind
        models = [resolve(archive.path, scratch, name=archive.name) for archive in archives]
        engine = "ray" if hosting.on_ray else "torchserve"
        with _variable(VARIABLE, hosting.kind):
            self.server = Server(models, _HOST, port, engine=engine)

    def invoke(self, invocation: Invocation) -> bytes:
        headers = {"Content-Type": invocation.content_type, "Accept": invocation.accept}
        if invocation.attributes:
            headers["X-Amzn-SageMaker-Custom-Attributes"] = invocation.attributes
        path = self._path(invocation.target_model)
        try:
            with urllib3.HTTPConnectionPool(_HOST, self.server.port, retries=False) as pool:
                reply = pool.request("POST", path, body=invocation.body, headers=headers)
        except urllib3.exceptions.HTTPError as error:
            raise ServerError(f"The local endpoint has stopped ({error}). Deploy again.") from None
        if reply.status != 200:
            raise error_from(reply.status, reply.data.decode(errors="replace"))
        return reply.data

    def delete(self) -> None:
        self.server.stop()

    def _path(self, target: str | None) -> str:
        names = self.server.names
        if len(names) == 1:
            if target:
                raise BadRequest("This endpoint has one model. Drop `target_model`.")
            return "/invocations"
        if (name := (target or "").removesuffix(SUFFIX)) not in names:
            raise BadRequest(f"Pass `target_model`, as one of {', '.join(names)}.")
        return f"/models/{name}/invoke"


@contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    earlier = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if earlier is None:
            del os.environ[name]
        else:
            os.environ[name] = earlier
