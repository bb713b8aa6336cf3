"""The two ways in which a worker loads and calls a model: by manifest, or by SageMaker's hooks."""

from __future__ import annotations

import inspect
import json
import socket
import sys
import threading
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from ...handlers.models import toolkit


class Failure(Exception):
    """One that the server notices without an exception from the archive's code."""

    def __init__(self, kind: str, message: str, status: int = 500, culprit: object = None) -> None:
        super().__init__(message)
        self.kind, self.status, self.culprit = kind, status, culprit


class _CountedHooks(toolkit.Hooks):
    """AWS's toolkit counts a hook's parameters, even those with defaults."""

    def call(self, name: str, *arguments: Any) -> Any:
        if hook := self.own.get(name):
            count = len(inspect.signature(hook).parameters)
            if count - len(arguments) not in {0, 1}:
                message = f"{name} takes {count} arguments but {len(arguments)} were given."
                raise Failure("TypeError", message, culprit=hook)
        return super().call(name, *arguments)


class HookServer:
    def __init__(self, plan: dict[str, Any]) -> None:
        from ts.context import Context

        self._root, self._script = plan["root"], plan["script"]
        self._context = Context("model", str(self._root), None, 1, None, "0.12.0", True, None, {})
        self.loader: object = None
        self.replier: object = None
        if self._script:
            sys.path.insert(0, str((self._root / self._script).parent))

    def load(self) -> None:
        module = import_module(Path(self._script).stem) if self._script else None
        self._hooks = hooks = _CountedHooks(vars(module) if module else {}, self._context, True)
        self.loader = hooks.own.get("model_fn")
        self.replier = hooks.own.get("transform_fn") or hooks.own.get("output_fn")
        if hooks.clash:
            raise Failure("ValueError", toolkit.CONFLICT, culprit=self.replier)
        self._model = hooks.load(str(self._root))

    def answer(self, field: str, body: bytes, content_type: str, accept: str) -> int:
        from ts.context import RequestProcessor

        headers = {"Content-Type": content_type, "Accept": accept}
        self._context.request_ids = {0: "check"}
        self._context.request_processor = [RequestProcessor(headers)]
        data = self._hooks.read(bytearray(body), content_type)
        reply = self._hooks.answer(self._model, data, content_type, accept)
        return _size(reply[0] if isinstance(reply, tuple) else reply, self.replier)


class ManifestServer:
    def __init__(self, plan: dict[str, Any]) -> None:
        import ts
        from ts.metrics.metric_cache_yaml_impl import MetricsCacheYamlImpl
        from ts.model_loader import TsModelLoader

        self._plan, self._loader = plan, TsModelLoader()
        self._alone: dict[bytes, Any] = {}
        """The reply that each body got when it was sent by itself."""
        self._metrics = MetricsCacheYamlImpl(str(Path(ts.__file__).parent / "configs/metrics.yaml"))
        self._metrics.initialize_cache()
        self._metrics.model_name = plan["name"]
        self.loader: object = None
        self.replier: object = None
        if plan["on_sagemaker"]:
            sys.path.insert(0, str(plan["root"] / "code"))

    def load(self) -> None:
        name, root, handler = (self._plan[key] for key in ("name", "root", "handler"))
        self._service = self._loader.load(
            name, str(root), handler, None, self._plan["batch_size"], metrics_cache=self._metrics
        )
        # A handler may stream parts of its reply to the frontend.
        ours, theirs = socket.socketpair()
        threading.Thread(target=_drain, args=[theirs], daemon=True).start()
        self._service.set_cl_socket(ours)
        self._entry = self.replier = self._service._entry_point
        self.loader = getattr(getattr(self._entry, "__self__", None), "initialize", self._entry)
        self._service._entry_point = self._observed

    def answer(self, field: str, body: bytes, content_type: str, accept: str) -> int:
        (self._alone[body],) = self.answer_all(field, [body], content_type, accept)
        return _size(self._alone[body], self._entry)

    def answer_all(
        self, field: str, bodies: list[bytes], content_type: str, accept: str
    ) -> list[Any]:
        headers = {b"Content-Type": content_type.encode(), b"Accept": accept.encode()}
        requests = [
            {
                "requestId": b"check-%d" % index,
                "parameters": [
                    {
                        "name": field,
                        "contentType": content_type,
                        "value": self._value(body, content_type),
                    }
                ],
                "headers": [{"name": name, "value": text} for name, text in headers.items()],
            }
            for index, body in enumerate(bodies)
        ]
        self._outcome: Any = None
        self._service.predict(requests)
        replies = self._outcome
        if isinstance(replies, Exception):
            raise replies
        if isinstance(replies, list) and len(bodies) > 1:
            self._check_batch(bodies, replies)
        elif not isinstance(replies, list) or len(replies) != 1:
            message = "the handler must return a list with one reply for each request"
            raise Failure("Invalid reply", message, culprit=self._entry)
        for index, reply in enumerate(replies):
            if (status := self._service.context.get_response_status(index)[0] or 200) >= 400:
                raise _error_reply(reply, status)
        return replies

    def _check_batch(self, bodies: list[bytes], replies: list[Any]) -> None:
        subject = f"Given a batch of {len(bodies)} requests, the handler"
        if len(replies) != len(bodies):
            count = "1 reply" if len(replies) == 1 else f"{len(replies)} replies"
            message = f"{subject} returned {count}, so TorchServe fails them all"
            raise Failure("Invalid batch", message, culprit=self._entry)
        alone = [repr(self._alone[body]) for body in bodies[:2]]
        if alone[0] != alone[1] and (repr(replies[1]) == alone[0] or repr(replies[0]) == alone[1]):
            message = f"{subject} gave one caller the reply to another's request"
            raise Failure("Invalid batch", message, culprit=self._entry)

    def _value(self, body: bytes, content_type: str) -> Any:
        if not self._plan["on_sagemaker"]:  # which sets decode_input_request=false
            with suppress(ValueError):
                if content_type == toolkit.JSON:
                    return json.loads(body)
                if content_type.startswith("text"):
                    return body.decode()
        return bytearray(body)

    def _observed(self, batch: Any, context: Any) -> Any:
        """TorchServe logs a handler's exception and keeps it from its caller."""
        try:
            self._outcome = self._entry(batch, context)
        except Exception as error:
            self._outcome = error
            raise
        return self._outcome


def _error_reply(body: Any, status: int) -> Failure:
    text = body.decode(errors="replace") if isinstance(body, bytes | bytearray) else str(body)
    with suppress(ValueError, KeyError, TypeError):
        reply = json.loads(text)
        return Failure(str(reply["type"]), str(reply["message"]), status)
    return Failure(f"HTTP {status}", text, status)


def _size(reply: Any, culprit: object) -> int:
    if type(reply).__name__ == "Tensor":
        return reply.numel() * reply.element_size()
    if isinstance(reply, bytes | bytearray):
        return len(reply)
    try:
        return len((reply if isinstance(reply, str) else json.dumps(reply, indent=2)).encode())
    except TypeError as error:
        raise Failure("Invalid reply", str(error), culprit=culprit) from None


def _drain(connection: socket.socket) -> None:
    while connection.recv(2**20):
        pass
