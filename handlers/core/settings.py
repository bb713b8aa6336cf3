"""A model's settings: one typed, versioned object, validated once.

scripts/reference writes the manual's tables from the fields and their docstrings.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import SettingsError
from ..host import extensions
from . import parameters, values

FORMAT_VERSION = 1
SECTION = "pixserve"
"""The key of model-config.yaml that holds the settings."""

OVERRIDES = "PIXSERVE_SET"
RUNTIME_NAMES = (
    "native",
    "triton",
    "torch",
    "cudagraph",
    "onnxruntime",
    "openvino",
    "compile",
    "litert",
    "tensorflow",
)

_TASKS = (
    *("pictures", "mask", "interpolate", "tensors"),
    *("classes", "depth", "objects", "embedding", "generate", "colourise"),
)
_MIB = 2**20
_LARGEST_JAVA_BUFFER = 2**31 - 2 * _MIB
GPU_BATCH = 8
_NETWORK, _CLASSIFIER, _SPEED = "network", "classifier", "speed"
_SERVING, _LIMITS = "serving", "limits"


def _setting(topic: str, default: Any, parse: values.Parser) -> Any:
    return dataclasses.field(default=default, metadata={"parse": parse, "topic": topic})


def _runtime_name(value: Any) -> str:
    ours = str(value).strip().lower() in RUNTIME_NAMES
    others = () if ours else extensions.registered(extensions.RUNTIMES)
    return values.one_of("auto", *RUNTIME_NAMES, *others)(value)


def _input_size(value: Any) -> str:
    return "photo" if str(value).strip().lower() == "photo" else values.width_by_height(value)


def _l_range(value: Any) -> str:
    return values.value_range(value, ("0..100", "-50..50"))


@dataclass(frozen=True)
class Settings:
    task: str = _setting(_NETWORK, "auto", values.one_of("auto", *_TASKS, colorize="colourise"))
    """What kind of model it is. `mask` makes a segmenter cut its subject out, `interpolate` makes
    frames between a clip's own, and `tensors` passes arrays in and out. `classes` and `depth` give
    a map of the photo, and `objects` and `embedding` give JSON. `generate` draws from a seed, and
    `colourise` adds CIELAB's a and b to the photo's lightness. By default, pixserve finds out from
    the model's file or by running it.
    """
    range: str | None = _setting(_NETWORK, None, values.value_range)
    """The pixel values that the network takes and gives. By default, pixserve reads them from
    the model's file or finds them by running sample photos, and asks if neither shows them.
    """
    output_range: str | None = _setting(_NETWORK, None, values.value_range)
    """The values that the network gives, if they differ from those that it takes. With `task=mask`,
    they are those of the matte.
    """
    align_corners: bool = _setting(_NETWORK, True, values.boolean)
    """AnimeGANv2's resize mode. With `false`, each resize is exactly ×2, and your own class's
    `forward` gets `align_corners=False` if it takes that argument.
    """
    model_args: Mapping[str, Any] | None = _setting(_NETWORK, None, values.mapping)
    """Arguments for your class, as in `{scale: 4}`. For an exported model, they are defaults for
    its parameters.
    """
    input_size: str | None = _setting(_NETWORK, None, _input_size)
    """The one size that the network takes, if its file does not record that. With `photo`, a
    network of mattes, classes or depth runs at each photo's own size.
    """
    l_range: str | None = _setting(_NETWORK, None, _l_range)
    """For `task=colourise`: what the network takes for black and for white."""
    ab_scale: int | None = _setting(_NETWORK, None, values.whole_number(1, 1000))
    """For `task=colourise`: what the network's a and b are multiplied by, such as 110."""

    labels: tuple[str, ...] | str | None = _setting(_CLASSIFIER, None, values.labels)
    """The names of a model's classes, or the path of a file that lists them."""
    top_k: int = _setting(_CLASSIFIER, 5, values.whole_number(1))
    """How many of the best classes a photo gets."""
    mean: tuple[float, ...] | None = _setting(
        _CLASSIFIER, None, values.channels(0.485, 0.456, 0.406)
    )
    """What is subtracted from each channel of a classifier's or a segmenter's photo, after `range`
    has been applied. Numbers are in the network's order of colours. If you set only `range` or
    `std`, it is 0.
    """
    std: tuple[float, ...] | None = _setting(
        _CLASSIFIER, None, values.channels(0.229, 0.224, 0.225, positive=True)
    )
    """What each channel is then divided by. If you set only `range` or `mean`, it is 1."""

    runtime: str = _setting(_SPEED, "auto", _runtime_name)
    """What runs the network. By default, pixserve times those that are installed and uses the
    fastest. `litert` and `tensorflow` run only files of their own formats.
    """
    precision: str = _setting(
        _SPEED, "auto", values.one_of("auto", "fp32", "bf16", "fp16", "int16", "int8")
    )
    """The type of number that the network computes in. `auto` never picks `int8`."""
    device: str = _setting(_SPEED, "auto", values.device_name)
    """Where the network runs. A device that you name must work, while `auto` falls back to the CPU
    with a warning.
    """
    threads: int | None = _setting(_SPEED, None, values.whole_number(1, 4096))
    """The threads of each worker. By default, a model's workers divide the server's cores among
    themselves, however many other models there are.
    """
    tune_seconds: int = _setting(_SPEED, 30, values.whole_number(1, 3600))
    """How long pixserve may spend timing runtimes when the model loads. Any that it does not reach
    are timed at the next load.
    """
    memory_mb: int | None = _setting(_SPEED, None, values.whole_number(16))
    """The MiB that one picture may take beyond the idle worker. A picture that needs more runs in
    bands, or in tiles if they keep it close to a whole run. By default, each worker gets a
    share of the machine's memory.
    """

    max_side: int | None = _setting(_NETWORK, None, values.whole_number(1))
    """Shrinks a larger input until its longest side is this, and says so in a header. A request to
    a model that makes pictures may ask for less.
    """
    max_bytes: int = _setting(_LIMITS, 100 * _MIB, values.whole_number(1, 1024 * _MIB))
    """The largest image file, after any base64 is decoded."""
    max_pixels: int = _setting(_LIMITS, 70_000_000, values.whole_number(1))
    """The most pixels that an input may have."""
    max_output_pixels: int = _setting(_LIMITS, 210_000_000, values.whole_number(1))
    """The most pixels that a result may have. The default fits a 12 MP photo at ×4."""
    max_reply_bytes: int = _setting(
        _LIMITS, 512 * _MIB, values.whole_number(1024, _LARGEST_JAVA_BUFFER)
    )
    """The largest encoded reply, or segment of a video. TorchServe's `max_response_size` applies if
    it is lower.
    """

    workers: int | None = _setting(_SERVING, None, values.whole_number(1, 1024))
    """How many processes run the model. The default is 1, or one for each GPU."""
    batch_size: int | None = _setting(_SERVING, None, values.whole_number(1, 1024))
    """How many requests a worker computes at once. The default is 1, or 8 on a GPU."""
    batch_delay_ms: int = _setting(_SERVING, 2, values.whole_number(1, 60_000))
    """How long a worker waits for more requests to fill a batch."""
    max_queue: int = _setting(_SERVING, 100, values.whole_number(1, 100_000))
    """How many requests may wait for the model. One more gets a 503 at once."""
    stall_seconds: int = _setting(_SERVING, 300, values.whole_number(1, 86_400))
    """A worker that makes no progress for this long is restarted."""

    # New fields go last, because callers may give the others by position.
    inputs: Mapping[str, Any] | None = _setting(_NETWORK, None, parameters.declarations)
    """Defaults, bounds and kinds for the model's further inputs."""
    output: str | None = _setting(_NETWORK, None, values.text)
    """The name or index of the output to serve. By default it is the one that is clearly the
    picture.
    """
    region: str = _setting(_NETWORK, "whole", values.one_of("whole", "faces", face="faces"))
    """With `faces`, the model runs on each aligned face instead of on the whole photo."""
    face_detector: str = _setting(_NETWORK, "yunet", values.text)
    """`yunet` downloads the face detector. You can give the path of its ONNX file instead."""

    max_video_bytes: int = _setting(_LIMITS, 16 * 1024 * _MIB, values.whole_number(1))
    """The largest video file. For a video, it takes the place of `max_bytes`."""
    max_frames: int = _setting(_LIMITS, 1_000_000, values.whole_number(1))
    """The most frames that a video or an animation may have."""
    max_clip_seconds: int = _setting(_LIMITS, 12 * 3600, values.whole_number(1))
    """The longest that a video or an animation may last."""
    segment_frames: int = _setting(_SERVING, 60, values.whole_number(1, 10_000))
    """About how many frames a clip's segments have. An interrupted clip keeps the finished ones."""

    channels: str | None = _setting(_NETWORK, None, values.one_of("rgb", "bgr"))
    """The order in which the network takes and gives colours. By default it is the one that the
    model's file records, or else `rgb`.
    """
    tiles: bool = _setting(_SPEED, False, values.boolean)
    """Allows blended tiles that change the picture, where a whole run does not fit in memory."""
    checkpoint_key: str | None = _setting(_NETWORK, None, values.text)
    """Where the weights lie in a checkpoint that holds several sets, as in `netG_A` or
    `models.best`.
    """
    window: tuple[int, int] | None = _setting(_NETWORK, None, values.window)
    """The frames that the network sees round the current one, as in `[-3, 3]`."""
    state: Mapping[str, Any] | None = _setting(_NETWORK, None, values.state)
    """For a recurrent network: the output that each input gets at the next frame, as in
    `{hidden: 1}`. By default, pixserve pairs them where their names or shapes make it plain.
    """
    scene_cuts: bool = _setting(_SERVING, True, values.boolean)
    """Whether to look for cuts between scenes. State and smoothing start anew at each, and neither
    a window nor an interpolated frame reaches across one.
    """
    min_score: float | None = _setting(_CLASSIFIER, None, parameters.Parameter(min=0, max=1).parse)
    """A detector leaves out objects that score no more than this. The default is 0.5, or 0.25 for
    Ultralytics' models.
    """
    trust_remote_code: bool = _setting(_NETWORK, False, values.boolean)
    """Allows the Python code in a Hugging Face repository to run, with all of your rights."""
    input_fit: str | None = _setting(
        _CLASSIFIER, None, values.one_of("stretch", "cover", "contain", crop="cover", pad="contain")
    )
    """How a photo gets a classifier's or an embedder's shape. `cover` crops its centre, and
    `contain` pads it. By default it is stretched, unless a preprocessor_config.json says otherwise.
    """
    crop_pct: float | None = _setting(_CLASSIFIER, None, parameters.Parameter(min=0.1, max=1).parse)
    """The share of the shorter side that the crop keeps, such as 0.875 for 224 of 256 pixels. It
    implies `input_fit=cover`.
    """
    pad_level: int | None = _setting(_CLASSIFIER, None, values.whole_number(0, 255))
    """The grey of the padding, which is 0 for black by default. It implies `input_fit=contain`."""
    interpolation: str | None = _setting(
        _CLASSIFIER, None, values.one_of("bilinear", "bicubic", "lanczos", "nearest")
    )
    """The filter that resizes a classifier's or an embedder's photo. The default is `bilinear`."""

    idle_seconds: int | None = _setting(_SERVING, None, values.whole_number(1))
    """Makes `pixserve serve` load the model at its first request, and unload it after so long
    without one, or sooner if memory is short. By default, a model stays loaded.
    """

    @property
    def load_seconds(self) -> int:
        """How long loading may take. That includes waiting for other workers to autotune."""
        return self.stall_seconds + 5 * self.tune_seconds

    @property
    def input_height_and_width(self) -> tuple[int, int] | None:
        if not self.input_size or self.input_size == "photo":
            return None
        width, height = map(int, self.input_size.split("x"))
        return height, width

    @property
    def max_request_bytes(self) -> int:
        """`max_bytes`, with room for base64 and its line breaks."""
        return int(1.4 * self.max_bytes) + 2**16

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
        return settings.overridden()

    def overridden(self) -> Settings:
        """With those of the environment's variable on top."""
        try:
            return self.updated(values.mapping(os.environ.get(OVERRIDES) or "{}"))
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
