"""How an endpoint is to be hosted. What SageMaker would refuse is refused here, at once."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ..handlers.core import values
from ..handlers.core.endpoint import ENDPOINTS
from ..handlers.errors import SettingsError
from ..serving.hosting import is_ray
from . import instances

LARGEST_BODY = {kind: limits.reply_bytes for kind, limits in ENDPOINTS.items()}
"""In bytes, each way, by the endpoint's kind."""

_SERVERLESS_MB = range(1024, 6145, 1024)
_BOUNDS = {
    "instance_count": (1, 1000),
    "max_instances": (1, 1000),
    "scaling_target": (1, 1_000_000),
    "capture_percent": (1, 100),
    "serverless_memory_mb": (_SERVERLESS_MB[0], _SERVERLESS_MB[-1]),
    "max_concurrency": (1, 200),
}
_NEEDS = {
    "scaling_target": "max_instances",
    "capture_percent": "data_capture",
    "serverless_memory_mb": "serverless",
    "max_concurrency": "serverless",
}
_SCALES_ITSELF = "It scales by itself, up to `--max-concurrency`."
_CONFLICTS = [
    ("serverless", "asynchronous", "An endpoint is of one kind."),
    ("serverless", "instance_count", _SCALES_ITSELF),
    ("serverless", "max_instances", _SCALES_ITSELF),
    ("serverless", "data_capture", "Only real-time endpoints capture data."),
    ("asynchronous", "data_capture", "Only real-time endpoints capture data."),
]


@dataclass(frozen=True)
class EndpointOptions:
    instance_type: str | None = None
    instance_count: int | None = None
    max_instances: int | None = None
    """Turns autoscaling on, from `instance_count` up to this."""
    scaling_target: int | None = None
    data_capture: bool | str = False
    """True, or the s3:// folder to capture into."""
    capture_percent: int | None = None
    serverless: bool = False
    serverless_memory_mb: int | None = None
    max_concurrency: int | None = None
    asynchronous: bool = False
    engine: str = "torchserve"
    """Or "ray", for AWS's Ray Serve image."""
    image_uri: str | None = None
    accelerator_type: str | None = None
    """Accepted from the SDK's vocabulary, as is `neo`, only to say what has replaced it."""
    neo: bool = False

    def __post_init__(self) -> None:
        if self.accelerator_type or self.neo:
            raise SettingsError(instances.NEO if self.neo else instances.ELASTIC_INFERENCE)
        is_ray(self.engine, "torchserve")
        self._parse_numbers()
        self._check_machine()
        for option, needed in _NEEDS.items():
            if getattr(self, option) and not getattr(self, needed):
                raise SettingsError(f"{_flag(option)} has no effect without {_flag(needed)}.")
        for first, second, reason in _CONFLICTS:
            if getattr(self, first) and getattr(self, second):
                raise SettingsError(
                    f"SageMaker refuses {_flag(first)} with {_flag(second)}. {reason} Drop one."
                )
        place = self.data_capture
        if isinstance(place, str) and not re.fullmatch(r"s3://[^/]+(/.*)?", place):
            raise SettingsError(
                f"Captured data goes to S3, and {values.quoted(place)} is not s3://BUCKET/FOLDER."
            )

    @property
    def kind(self) -> str:
        return "serverless" if self.serverless else "async" if self.asynchronous else "realtime"

    @property
    def on_ray(self) -> bool:
        return self.engine == "ray"

    @property
    def has_gpu(self) -> bool:
        return self.gpu_count > 0

    @property
    def gpu_count(self) -> int:
        return instances.gpu_count(self.instance_type or "")

    @property
    def is_arm(self) -> bool:
        return instances.is_arm(self.instance_type or "")

    @property
    def least_instances(self) -> int:
        return self.instance_count or 1

    @property
    def memory_mb(self) -> int | None:
        if self.serverless:
            # Serverless hands out CPU in proportion to memory.
            return self.serverless_memory_mb or _SERVERLESS_MB[-1]
        return instances.least_memory_mb(self.instance_type or "")

    def admit_several_models(self) -> None:
        if self.on_ray:
            raise SettingsError(
                "AWS's Ray Serve image has one model an endpoint. Deploy each on its own, or leave "
                "out `--engine ray`."
            )
        for option in ("serverless", "asynchronous", "data_capture"):
            if getattr(self, option):
                raise SettingsError(
                    f"SageMaker refuses {_flag(option)} with several models on one endpoint. "
                    "Drop it, or deploy each model on its own."
                )

    def _parse_numbers(self) -> None:
        for option, bounds in _BOUNDS.items():
            if (given := getattr(self, option)) is not None:
                try:
                    object.__setattr__(self, option, values.whole_number(*bounds)(given))
                except ValueError as expected:
                    raise SettingsError(
                        f"{_flag(option)} is {values.quoted(given)}, but must be {expected}."
                    ) from None
        if self.serverless_memory_mb not in (None, *_SERVERLESS_MB):
            sizes = ", ".join(map(str, _SERVERLESS_MB))
            raise SettingsError(f"{_flag('serverless_memory_mb')} must be one of {sizes}.")
        if self.max_instances and self.max_instances < self.least_instances:
            raise SettingsError(
                f"`--max-instances` is {self.max_instances}, below the {self.least_instances} "
                "that `--instance-count` starts with. Raise it."
            )

    def _check_machine(self) -> None:
        if self.instance_type is None:
            if not self.serverless:
                raise SettingsError(
                    "Say where to deploy: `--instance-type local`, one of SageMaker's such as "
                    "`--instance-type ml.c7i.xlarge`, or `--serverless`."
                )
            return
        if self.instance_type == "serverless":
            raise SettingsError("Serverless has no instance type. Use `--serverless` instead.")
        instances.admit(self.instance_type, bool(self.image_uri), self.on_ray)
        if self.serverless and self.instance_type != "local":
            raise SettingsError(
                "A serverless endpoint has no instance type and no GPU. "
                "Drop `--instance-type` or `--serverless`."
            )
        if self.max_instances and instances.is_burstable(self.instance_type):
            raise SettingsError(
                f"SageMaker does not autoscale burstable types such as {self.instance_type}. "
                "Use another, such as ml.c7i.large."
            )


def _flag(option: str) -> str:
    return "`--async`" if option == "asynchronous" else f"`--{option.replace('_', '-')}`"
