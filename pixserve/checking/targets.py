"""The places where an archive may be served, and their limits."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import psutil

from ..handlers.core.values import nearest, quoted
from ..handlers.errors import SettingsError
from ..handlers.host import machine
from ..handlers.torchserve.frontend import DEFAULT_REPLY_LIMIT

IMAGE = "SageMaker's PyTorch 2.6 image"
RAY_IMAGE = "SageMaker's Ray Serve image"


@dataclass(frozen=True)
class Target:
    key: str
    name: str
    reply_bytes: int
    request_seconds: float
    load_seconds: float = 120
    memory_mb: int | None = None
    workers: int = 1
    gpu: bool = False
    on_ray: bool = False
    """Whether SageMaker's image is the one with Ray Serve."""

    @property
    def on_sagemaker(self) -> bool:
        return self.key != "torchserve"

    def with_timeouts_of(self, model_config: dict[str, Any]) -> Target:
        """An archive sets TorchServe's limits, and cannot raise SageMaker's."""

        def seconds(key: str, default: float) -> float:
            value = model_config.get(key)
            return value if isinstance(value, int) and value > 0 else default

        request = seconds("responseTimeout", self.request_seconds)
        return replace(
            self,
            load_seconds=seconds("startupTimeout", self.load_seconds),
            request_seconds=min(request, self.request_seconds) if self.on_sagemaker else request,
        )


_TARGETS = (
    Target("torchserve", "TorchServe", DEFAULT_REPLY_LIMIT, 120),
    Target("realtime", "a SageMaker real-time endpoint", 6_291_456, 60),
    Target("serverless", "a SageMaker serverless endpoint", 4 * 2**20, 60, memory_mb=6144),
    Target("async", "a SageMaker asynchronous endpoint", 2**30, 3600),
)


def target_named(key: str, workers: int, memory_mb: int | None, gpu: bool) -> Target:
    known = {target.key: target for target in _TARGETS}
    if key not in known:
        raise SettingsError(f"There is no endpoint kind {quoted(key)}. {nearest(key, known)}")
    target = known[key]
    if not target.on_sagemaker and memory_mb is None:
        physical = psutil.virtual_memory().total
        memory_mb = min(physical, machine.memory_limit() or physical) // 2**20
    return replace(target, workers=workers, memory_mb=memory_mb or target.memory_mb, gpu=gpu)
