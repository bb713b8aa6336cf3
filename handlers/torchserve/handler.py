"""The TorchServe handler for models that need no script."""

from __future__ import annotations

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from ..core.limits import Pace
from ..images.picture import Picture
from ..loading.source import Source
from ..models.opening import open_model
from ..models.pipeline import Pipeline
from ..models.tensors import TensorModel
from ..samples import PORTRAIT, sample
from ..wire.messages import Reply, Request
from ..worker.answering import answer, warm_up
from ..worker.watchdog import Watchdog
from . import frontend
from .guarded import GuardedHandler

_RECOUNT_SECONDS = 5.0
_PACE_SIDE = 320


class ImageHandler(GuardedHandler):
    """Photo in, PNG out. To customise it, subclass it and override one of the three hooks.

    A hook is called once for each image, with a `Picture`, and returns a `Picture` or a PIL
    image. If it raises, that request alone fails; raise `BadRequest` to blame the caller.
    To load more at start-up, extend `initialize`.
    """

    pipeline: Pipeline
    """Set only for a model of pictures."""
    served: Pipeline | TensorModel

    def preprocess(self, picture: Picture) -> Picture | Image.Image:
        """Gets the upright sRGB picture that was sent."""
        return self.pipeline.preprocess(picture)

    def inference(self, picture: Picture) -> Picture | Image.Image:
        """Runs the network, at any size."""
        return self.pipeline.inference(picture)

    def postprocess(self, picture: Picture) -> Picture | Image.Image:
        """Gets the network's result, before it is encoded."""
        return self.pipeline.postprocess(picture)

    def initialize(self, context: Any) -> None:
        super().initialize(context)
        config, properties = context.model_yaml_config or {}, context.system_properties
        self._counted_at = time.monotonic()
        if hasattr(self, "pipeline"):  # without a server, `pixserve.load` brings it
            self.served = self.pipeline
        else:
            source = Source.in_archive(Path(properties["model_dir"]), self.manifest, config)
            self.served = open_model(source, self.settings, properties.get("gpu_id"), self.workers)
        if isinstance(self.served, Pipeline):
            self.pipeline = pipeline = self.served
            pipeline.hooks = self
            pipeline.custom_inference = type(self).inference is not ImageHandler.inference
            self.model, self.device = pipeline.network.module, pipeline.network.device

    def warm_up(self) -> None:
        warm_up(self.served)
        if self.endpoint and isinstance(self.served, Pipeline):
            pace = Pace(self._seconds_a_pixel(), self.endpoint.seconds, self.endpoint.remedy)
            self.pipeline.limits.pace = pace

    def describe(self) -> dict[str, Any]:
        return self.served.describe()

    def respond(self, requests: list[Request], watchdog: Watchdog) -> list[Reply]:
        self._follow_scaling()
        self.served.watch(watchdog.progress, watchdog.while_computing)
        named = [replace(request, model=self.context.model_name) for request in requests]
        return answer(self.served, named, self.reply_limit, self.reply_remedy)

    def _seconds_a_pixel(self) -> float:
        traits, spent = self.pipeline.network.traits, []
        picture = Picture(sample(PORTRAIT, *(traits.fixed_size or (_PACE_SIDE, _PACE_SIDE))))
        for _ in range(2):
            started = time.perf_counter()
            self.pipeline.inference(picture)
            spent.append(time.perf_counter() - started)
        return min(spent) / (picture.width * picture.height)

    def _follow_scaling(self) -> None:
        """Workers come and go through the management API, and each then takes its new share."""
        if time.monotonic() - self._counted_at > _RECOUNT_SECONDS:
            self._counted_at = time.monotonic()
            # A neighbour that is only being restarted is missing from one count, not from two.
            workers = frontend.worker_count()
            self.served.share_machine(max(workers, self.workers))
            self.workers = workers
