"""A model's settings: one typed, versioned object, validated once. See docs/settings.md."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import SettingsError
from . import extensions, parameters, values

FORMAT_VERSION = 1
SECTION = "pixserve"
"""The key of model-config.yaml that holds the settings."""

OVERRIDES = "PIXSERVE_SET"
RUNTIME_NAMES = (
    "native",
    "torch",
    "cudagraph",
    "onnxruntime",
    "openvino",
    "compile",
    "litert",
    "tensorflow",
)

_MIB = 2**20
_LARGEST_JAVA_BUFFER = 2**31 - 2 * _MIB
GPU_BATCH = 8


def _setting(default: Any, parse: values.Parser) -> Any:
    return dataclasses.field(default=default, metadata={"parse": parse})


def _runtime_name(value: Any) -> str:
    ours = str(value).strip().lower() in RUNTIME_NAMES
    others = () if ours else extensions.registered(extensions.RUNTIMES)
    return values.one_of("auto", *RUNTIME_NAMES, *others)(value)


@dataclass(frozen=True)
class Settings:
    task: str = _setting("auto", values.one_of("auto", "pictures", "mask", "tensors"))
    range: str | None = _setting(None, values.value_range)
    output_range: str | None = _setting(None, values.value_range)
    align_corners: bool = _setting(True, values.boolean)
    model_args: Mapping[str, Any] | None = _setting(None, values.mapping)
    input_size: str | None = _setting(None, values.width_by_height)

    labels: tuple[str, ...] | str | None = _setting(None, values.labels)
    """Text is the path of a file of them."""
    top_k: int = _setting(5, values.whole_number(1))
    mean: tuple[float, ...] | None = _setting(None, values.channels(0.485, 0.456, 0.406))
    std: tuple[float, ...] | None = _setting(
        None, values.channels(0.229, 0.224, 0.225, positive=True)
    )

    runtime: str = _setting("auto", _runtime_name)
    precision: str = _setting(
        "auto", values.one_of("auto", "fp32", "bf16", "fp16", "int16", "int8")
    )
    device: str = _setting("auto", values.device_name)
    threads: int | None = _setting(None, values.whole_number(1, 4096))
    tune_seconds: int = _setting(30, values.whole_number(1, 3600))
    memory_mb: int | None = _setting(None, values.whole_number(16))

    max_side: int | None = _setting(None, values.whole_number(1))
    max_bytes: int = _setting(100 * _MIB, values.whole_number(1, 1024 * _MIB))
    max_pixels: int = _setting(70_000_000, values.whole_number(1))
    max_output_pixels: int = _setting(210_000_000, values.whole_number(1))
    max_reply_bytes: int = _setting(512 * _MIB, values.whole_number(1024, _LARGEST_JAVA_BUFFER))

    workers: int | None = _setting(None, values.whole_number(1, 1024))
    batch_size: int | None = _setting(None, values.whole_number(1, 1024))
    batch_delay_ms: int = _setting(2, values.whole_number(1, 60_000))
    max_queue: int = _setting(100, values.whole_number(1, 100_000))
    stall_seconds: int = _setting(300, values.whole_number(1, 86_400))

    # New fields go last, because callers may give the others by position.
    inputs: Mapping[str, Any] | None = _setting(None, parameters.declarations)
    output: str | None = _setting(None, values.text)
    region: str = _setting("whole", values.one_of("whole", "faces", face="faces"))
    face_detector: str = _setting("yunet", values.text)

    max_video_bytes: int = _setting(16 * 1024 * _MIB, values.whole_number(1))
    max_frames: int = _setting(1_000_000, values.whole_number(1))
    max_clip_seconds: int = _setting(12 * 3600, values.whole_number(1))
    segment_frames: int = _setting(60, values.whole_number(1, 10_000))

    @property
    def load_seconds(self) -> int:
        """How long loading may take. That includes waiting for other workers to autotune."""
        return self.stall_seconds + 5 * self.tune_seconds

    @property
    def input_height_and_width(self) -> tuple[int, int] | None:
        if not self.input_size:
            return None
        width, height = map(int, self.input_size.split("x"))
        return height, width

    @property
    def max_request_bytes(self) -> int:
        """`max_bytes`, with room for base64 and its line breaks."""
        return int(1.4 * self.max_bytes) + 2**16

    @property
    def says_how_to_scale(self) -> bool:
        return bool(self.range or self.mean or self.std)

    def for_gpus(self, count: int) -> Settings:
        """With a worker for each of the machine's GPUs and with batches, unless they are given."""
        count *= self.device in {"auto", "cuda"}
        batch_size = self.batch_size or (GPU_BATCH if count else 1)
        return dataclasses.replace(self, workers=self.workers or count or 1, batch_size=batch_size)

    def without_effect(self, names: Iterable[str], reason: str) -> list[str]:
        """A warning for each of these settings that has been given. `reason` follows "because"."""
        given = (name for name in names if getattr(self, name) != getattr(Settings, name))
        return [
            f"The setting {name} has no effect, because {reason}. Leave it out." for name in given
        ]

    def updated(self, changes: Mapping[Any, Any]) -> Settings:
        """A copy with `changes` parsed and applied. None puts a default back."""
        known = {field.name: field for field in dataclasses.fields(self)}
        parsed = {}
        for key, value in changes.items():
            name = values.key_name(key)
            if name not in known:
                raise SettingsError(
                    f"There is no setting {values.quoted(key)}. {values.nearest(name, known)}"
                )
            field = known[name]
            if value is None or str(value).strip().lower() in {"none", "null", "auto"}:
                parsed[name] = field.default
                continue
            try:
                parsed[name] = field.metadata["parse"](value)
            except ValueError as expected:
                raise SettingsError(
                    f"The setting {name} is {values.quoted(value)}, but must be {expected}."
                ) from None
        return dataclasses.replace(self, **parsed)  # type: ignore[arg-type]

    def to_stored(self) -> dict[str, Any]:
        """What differs from the defaults, with the format's version."""
        defaults = dataclasses.asdict(Settings())
        chosen = {k: v for k, v in dataclasses.asdict(self).items() if v != defaults[k]}
        return {"version": FORMAT_VERSION, **chosen}

    @classmethod
    def for_worker(cls, config: Mapping[str, Any]) -> Settings:
        """From model-config.yaml, and then the environment, which a deployment can change."""
        settings = cls.from_stored(config.get(SECTION))
        if config.get("deviceType") == "cpu" and settings.device == "auto":
            settings = settings.updated({"device": "cpu"})
        try:
            return settings.updated(values.mapping(os.environ.get(OVERRIDES) or "{}"))
        except ValueError:
            raise SettingsError(
                f'{OVERRIDES} must be JSON, such as {{"max_side": 2048}}.'
            ) from None

    @classmethod
    def from_stored(cls, stored: object) -> Settings:
        return cls().updated(without_version(stored))


def without_version(stored: object) -> dict[Any, Any]:
    """The settings of a stored section, once its version is known to be readable."""
    if stored is None:
        return {}
    if not isinstance(stored, Mapping):
        raise SettingsError(
            f"The settings are {values.quoted(stored)}, but must be `key: value` lines, "
            "with a space after each colon."
        )
    changes = {key: value for key, value in stored.items() if values.key_name(key) != "version"}
    version = next((stored[key] for key in stored if key not in changes), FORMAT_VERSION)
    if str(version).strip().removesuffix(".0") != str(FORMAT_VERSION):
        raise SettingsError(
            f"These settings are in format {values.quoted(version)}, and this pixserve reads "
            f"format {FORMAT_VERSION}. Upgrade pixserve."
        )
    return changes
