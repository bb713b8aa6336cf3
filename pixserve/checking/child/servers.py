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

from . import toolkit


class Failure(Exception):
    """One that the server notices without an exception from the archive's code."""

    def __init__(self, kind: str, message: str, status: int = 500, culprit: object = None) -> None:
        super().__init__(message)
        self.kind, self.status, self.culprit = kind, status, culprit


class HookServer:
    def __init__(self, plan: dict[str, Any]) -> None:
        from ts.context import Context

        self._root, self._script = plan["root"], plan["script"]
        self._context = Context("model", str(self._root), None, 1, None, "0.12.0", True, None, {})
        self._hooks: dict[str, Any] = {}
        self.loader: object = None
        self.replier: object = None
        if self._script:
            sys.path.insert(0, str((self._root / self._script).parent))

    def load(self) -> None:
        module = import_module(Path(self._script).stem) if self._script else None
        hooks = {name: getattr(module, name, None) for name in toolkit.HOOK_ARGUMENTS}
        self._hooks = {name: hook for name, hook in hooks.items() if hook}
        self.loader, self.replier = hooks["model_fn"], hooks["transform_fn"] or hooks["output_fn"]
        if hooks["transform_fn"] and self._hooks.keys() & toolkit.REPLACED_BY_TRANSFORM:
            raise Failure("ValueError", toolkit.CONFLICT, culprit=hooks["transform_fn"])
        folder = str(self._root)
        if hooks["pre_model_fn"]:
            self._call("pre_model_fn", folder)
        self._model = self._call("model_fn", folder)
        if hooks["model_warmup_fn"]:
            self._call("model_warmup_fn", folder, self._model)

    def answer(self, field: str, body: bytes, content_type: str, accept: str) -> int:
        from ts.context import RequestProcessor

        headers = {"Content-Type": content_type, "Accept": accept}
        self._context.request_ids = {0: "check"}
        self._context.request_processor = [RequestProcessor(headers)]
        accept = toolkit.JSON if accept == "*/*" else accept
        data = body.decode() if content_type in {toolkit.JSON, toolkit.CSV} else bytearray(body)
        if "transform_fn" in self._hooks:
            reply = self._call("transform_fn", self._model, data, content_type, accept)
        else:
            data = self._call("input_fn", data, content_type)
            reply = self._call("output_fn", self._call("predict_fn", data, self._model), accept)
        return _size(reply[0] if isinstance(reply, tuple) else reply, self.replier)

    def _call(self, name: str, *arguments: Any) -> Any:
        hook = self._hooks.get(name) or getattr(toolkit.DefaultHooks(), f"default_{name}")
        count = len(inspect.signature(hook).parameters)
        if count - len(arguments) not in {0, 1}:
            message = f"{name} takes {count} arguments but {len(arguments)} were given."
            raise Failure("TypeError", message, culprit=hook)
        return hook(*(*arguments, self._context)[:count])


class ManifestServer:
    def __init__(self, plan: dict[str, Any]) -> None:
        import ts
        from ts.metrics.metric_cache_yaml_impl import MetricsCacheYamlImpl
        from ts.model_loader import TsModelLoader

        self._plan, self._loader = plan, TsModelLoader()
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
            name, str(root), handler, None, 1, metrics_cache=self._metrics
        )
        # A handler may stream parts of its reply to the frontend.
        ours, theirs = socket.socketpair()
        threading.Thread(target=_drain, args=[theirs], daemon=True).start()
        self._service.set_cl_socket(ours)
        self._entry = self.replier = self._service._entry_point
        self.loader = getattr(getattr(self._entry, "__self__", None), "initialize", self._entry)
        self._service._entry_point = self._observed

    def answer(self, field: str, body: bytes, content_type: str, accept: str) -> int:
        value: Any = bytearray(body)
        if not self._plan["on_sagemaker"]:  # which sets decode_input_request=false
            with suppress(ValueError):
                if content_type == toolkit.JSON:
                    value = json.loads(body)
                elif content_type.startswith("text"):
                    value = body.decode()
        headers = {b"Content-Type": content_type.encode(), b"Accept": accept.encode()}
        request = {
            "requestId": b"check",
            "parameters": [{"name": field, "contentType": content_type, "value": value}],
            "headers": [{"name": name, "value": text} for name, text in headers.items()],
        }
        self._outcome: Any = None
        self._service.predict([request])
        if isinstance(self._outcome, Exception):
            raise self._outcome
        if not isinstance(self._outcome, list) or len(self._outcome) != 1:
            message = "the handler must return a list with one reply for each request"
            raise Failure("Invalid reply", message, culprit=self._entry)
        status = self._service.context.get_response_status(0)[0] or 200
        if status >= 400:
            raise _error_reply(self._outcome[0], status)
        return _size(self._outcome[0], self._entry)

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
