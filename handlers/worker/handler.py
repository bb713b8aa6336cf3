"""The object that users subclass to add a hook. It loads a model and gives it to a `Worker`."""

from __future__ import annotations

import functools
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from ..core.endpoint import current_endpoint
from ..core.model import Kind
from ..core.settings import Settings
from ..devices.device import lost_gpu
from ..devices.openmp import leave_the_team_flushing
from ..errors import ModelError, ModelUnavailable
from ..host.memory import release_freed_memory
from ..images.picture import Picture
from ..loading.source import Code
from ..loading.user_code import answer_to_public_name, classes_in
from ..models import hooks
from ..models.base import BatchedModel
from ..models.generator import Generator
from ..models.interface import interface_of
from ..models.opening import open_model
from ..scheduling.scheduler import DEPTH
from ..wire.channel import Hello
from ..wire.exchange import ReplyLimit
from ..wire.inputs import describe_inputs
from ..wire.messages import Reply
from . import heartbeat, log, startup
from .channel import Channel, invitation
from .context import Setup
from .supervisor import Supervisor
from .watchdog import Watchdog
from .worker import Worker

_ANSWERS = (Kind.PICTURE, Kind.CLASSES, Kind.OBJECTS, Kind.EMBEDDING, Kind.PAYLOAD, Kind.TENSOR)
_RAISE_BOTH_LIMITS = "raise the setting `max_reply_bytes` and TorchServe's `max_response_size`"


def _guarded(initialize: Any) -> Any:
    """Makes the outermost `initialize` end with a warm-up, and keep any error in `failure`."""

    @functools.wraps(initialize)
    def guarded(self: Handler, context: Any) -> None:
        if not self.guarding:
            initialize(self, context)
            return
        log.start()
        self.guarding = False
        try:
            settings = Settings.for_worker(context.model_yaml_config or {})
            watch = heartbeat.watch if self.will_be_restarted(context) else lambda _: None
            watch(settings.load_seconds)
            with startup.LoadRecord(context).loading(settings.load_seconds):
                initialize(self, context)
                self.check_initialized()
                self.warm_up()
            release_freed_memory()  # which the trials of its start have left
            watch(settings.stall_seconds)
            if self.will_be_restarted(context):
                leave_the_team_flushing()
        except (Exception, SystemExit) as error:
            self.failure = startup.record_failure(context, error)
            self.report_failure(self.failure)
        finally:
            self.guarding = True

    return guarded


class Handler:
    """Serves a model. To customise it, subclass it and override one of the three hooks.

    A hook is called once for each image, with a `Picture`, and returns a `Picture` or a PIL
    image. If it raises, that request alone fails; raise `BadRequest` to blame the caller.
    To load more at start-up, extend `initialize`.
    """

    served: BatchedModel
    pipeline: Generator
    """The same model, set only if it makes pictures."""
    failure: ModelUnavailable | None = None
    guarding = True
    """Off while `initialize` runs, and without a server. Errors are then simply raised."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "initialize" in vars(cls):
            cls.initialize = _guarded(vars(cls)["initialize"])  # type: ignore[method-assign]

    @property
    def request_parameters(self) -> Mapping[str, Any]:
        """Within a hook: the request's further inputs by name, with the defaults filled in.

        Declare any that the network itself does not take in the setting `inputs`.
        """
        return hooks.parameters()

    def preprocess(self, picture: Picture) -> Picture | Image.Image:
        """Gets the upright sRGB picture that was sent."""
        return picture

    def inference(self, picture: Picture) -> Picture | Image.Image:
        """Runs the network, at any size."""
        return self.pipeline.inference(picture)

    def postprocess(self, picture: Picture) -> Picture | Image.Image:
        """Gets the network's result, before it is encoded."""
        return picture

    @_guarded
    def initialize(self, context: Any) -> None:
        self.context, self.manifest = context, context.manifest or {}
        self.setup = setup = self.find_setup(context)
        self.settings, self.workers = setup.settings, setup.workers
        self.endpoint = current_endpoint()
        gpu_id = context.system_properties.get("gpu_id")
        self.served = open_model(setup.source, self.settings, gpu_id, self.workers, context)
        self.served.attach(self)
        watchdog = Watchdog(self.settings.stall_seconds, setup.cpu_seconds)
        self._supervisor = Supervisor(context, watchdog, self.between_runs)
        self.worker = Worker(self.served, self._reply_limit(), self._supervisor, context.model_name)
        self.worker.can_batch &= not self.own_hooks
        self.worker.on_reply = self._end_if_the_gpu_is_lost
        self.initialized = True

    def warm_up(self) -> None:
        """Raises if the model cannot answer."""
        self.worker.warm_up(self.endpoint)

    def describe(self) -> dict[str, Any]:
        return self.served.describe() | {"further_inputs": describe_inputs(self.served.signature)}

    def facts(self) -> dict[str, Any]:
        """What the gateway needs to know of the model."""
        signature = self.served.signature
        return {
            "further_inputs": describe_inputs(signature),
            "gives": next(kind.value for kind in _ANSWERS if signature.gives(kind)),
            "takes_clips": signature.takes_clips,
            "interface": interface_of(self.served),
        }

    def describe_handle(self) -> str:
        return json.dumps(self.describe())

    def join_gateway(self, takes_requests: bool = True) -> Channel | None:
        """Connects to the gateway, if there is one, which then sends its requests straight here."""
        if invited := invitation():
            facts = self.context.system_properties
            self.worker.batch(facts["batch_size"] or 1, self.settings.batch_delay_ms)
            # A script decodes for itself, so nothing is gained by holding further requests.
            is_script = self.served.signature.takes(Kind.PAYLOAD)
            depth = 1 if is_script else max(DEPTH, self.served.passes_at_once + 1)
            folder = invited.folder or Path(facts["model_dir"]).resolve().name
            hello = Hello(folder, os.getpid(), depth if takes_requests else 0)
            self._supervisor.channel = Channel(invited, hello, self.worker)
        return self._supervisor.channel

    def between_runs(self) -> None:
        """Lets an adapter change the model, on its own thread and while it runs nothing."""

    def _end_if_the_gpu_is_lost(self, reply: Reply) -> None:
        """Some CUDA errors spoil a process for good, and only a new one can serve again."""
        # Such an error may be blamed on the request. A mere 400 must not start CUDA, though.
        suspect = {400, 500, 507} if torch.cuda.is_initialized() else {500, 507}
        if reply.status in suspect:
            gpu_id = self.context.system_properties.get("gpu_id")
            cause = lost_gpu(self.settings.device, gpu_id)
            if cause and self.will_be_restarted(self.context):
                logging.getLogger("pixserve").error(
                    "The worker ends, as its GPU is lost: %s.", cause
                )
                os._exit(1)

    def find_setup(self, context: Any) -> Setup:
        return context.setup

    def will_be_restarted(self, context: Any) -> bool:
        """Whether a server runs this process. No other process may be killed for being frozen."""
        return bool(context.system_properties.get("server_name") == "Ray")

    def report_failure(self, failure: ModelUnavailable) -> None:
        """Lets an adapter tell its server that the model did not load."""

    def check_initialized(self) -> None:
        if not getattr(self, "initialized", False):
            raise ModelError("Its `initialize` must call `super().initialize(context)`.")

    @property
    def own_hooks(self) -> set[str]:
        """The names of those that the user has written."""
        found = {name: getattr(getattr(self, name), "__func__", None) for name in hooks.HOOKS}
        return {name for name, hook in found.items() if hook is not getattr(Handler, name)}

    @classmethod
    def create(cls, code: Code | None) -> Handler:
        """Returns an instance of the user's subclass in `code`, or else of this class."""
        answer_to_public_name()
        if code is None:
            return cls()
        classes = classes_in(code, Handler, "ImageHandler")
        leaves = [c for c in classes if not any(o is not c and c in o.__mro__ for o in classes)]
        if len(leaves) > 1:
            raise ModelError(
                f"{code.path.name} defines {' and '.join(c.__name__ for c in leaves)}. "
                f"Name one, as in `--handler {code.path.name}:{leaves[-1].__name__}`."
            )
        handler = leaves[0]()
        if not isinstance(handler, Handler):
            raise ModelError(f"{code} is no handler. Subclass pixserve.handlers.ImageHandler.")
        return handler

    def _reply_limit(self) -> ReplyLimit:
        limit = ReplyLimit(self.settings.max_reply_bytes)
        if self.setup.reply_bytes:
            limit = ReplyLimit(min(limit.most_bytes, self.setup.reply_bytes), _RAISE_BOTH_LIMITS)
        if self.endpoint:
            limit = ReplyLimit(
                min(limit.most_bytes, self.endpoint.reply_bytes), self.endpoint.remedy
            )
        return limit
