"""Has transformers load a repository's model and its image processor. It also reads timm's."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ..backends.repository import CONFIG, HEADLESS, architecture_of, config_of, head_of
from ..core.settings import Settings
from ..errors import BadRequest, ModelError, SettingsError, TooLarge, install_hint, summarise
from ..images.frames import as_levels
from ..images.picture import Picture, to_8_bits
from ..samples import COFFEE, sample

PIXELS = "pixel_values"
_PROCESSORS = ("preprocessor_config.json", "processor_config.json")
_ASK = "Read that code, and add `--set trust_remote_code=true` to run it."
_LONGEST_SHAPE, _MOST_PIXELS = 50, 2**22
"""A processor may enlarge the shorter side, or not resize at all, and its network runs whole."""
_OVER_THE_PHOTO = {"objects", "classes", "depth"}
_BY_THE_WAY = ("hidden_state", "feature_map", "intermediate", "auxiliary", "enc_", "init_")
"""Parts of the names of large outputs that no post-processing reads."""


def task_of(folder: Path, settings: Settings) -> str:
    """`labels` stands for a classifier."""
    config = config_of(folder)
    own, asked = head_of(config)[0], settings.task
    if asked in {"auto", own}:
        is_a_number = own == "labels" and config.get("problem_type") == "regression"
        return "tensors" if is_a_number else own
    if asked == "tensors" or (asked, own) == ("embedding", "labels"):
        return asked
    advice = " A request's `keep=LABEL` cuts a class out." * (own == "classes")
    raise SettingsError(
        f"{architecture_of(config)} cannot do task={asked}. Leave `task` out.{advice}"
    )


class Pretrained(nn.Module):
    """Maps what the processor makes of a photo to the tensors that the task needs, by name."""

    def __init__(self, folder: Path, settings: Settings, device: torch.device) -> None:
        super().__init__()
        config, self.task = config_of(folder), task_of(folder, settings)
        self.name, self.device = architecture_of(config), device
        loader = HEADLESS[1] if self.task == "embedding" else head_of(config)[1]
        self.model, self.processor, missing = _load(folder, loader, settings.trust_remote_code)
        # A ViT that was trained without a pooler would get a random one.
        self._has_pooler = not any(key.startswith("pooler.") for key in missing)
        if missing := [key for key in missing if not key.startswith("pooler.")]:
            raise ModelError(
                f"The weights of {self.name} lack {len(missing)} tensors, such as {missing[0]}, "
                f"which would be random. Check that they belong to its {CONFIG}."
            )
        self.to(device).eval().requires_grad_(False)
        self._resizing = {}
        if self.task in _OVER_THE_PHOTO and getattr(self.processor, "do_center_crop", False):
            # The result is laid over the whole photo, so the network must see all of it.
            self._resizing = {"do_center_crop": False, "size": dict(self.processor.crop_size)}
        self._takes_tensors = self._agrees_on_a_tensor()
        self._output_class: Any = None

    @property
    def labels(self) -> tuple[str, ...]:
        names = self.model.config.id2label
        return tuple(str(names.get(index, index)) for index in range(max(names, default=-1) + 1))

    def features(self, photo: Picture) -> dict[str, Tensor]:
        """The network's inputs. The photo lies on white where it is transparent."""
        size, sides = f"{photo.width}x{photo.height}", sorted([photo.width, photo.height])
        if sides[1] > _LONGEST_SHAPE * sides[0]:
            raise BadRequest(
                f"The image is {size}, and {self.name} takes none that is over {_LONGEST_SHAPE} "
                "times as long as it is wide. Send it in parts."
            )
        if photo.alpha is not None:
            white = Image.new("RGBA", (photo.width, photo.height), "white")
            photo = Picture(np.array(Image.alpha_composite(white, photo.to_pil()).convert("RGB")))
        try:
            made = self._processed(photo, self._takes_tensors)
        except (ValueError, RuntimeError) as error:
            raise BadRequest(
                f"The processor of {self.name} refuses a {size} image ({summarise(error)}). "
                "Send a larger one."
            ) from error
        if made[PIXELS].shape[-2:].numel() > _MOST_PIXELS:
            raise TooLarge(
                f"{self.name} would see this {size} image at over {_MOST_PIXELS:,} pixels. Send a "
                "smaller or a squarer one, or load the model with `--set max_side=2048`."
            )
        if "pixel_mask" in made and made["pixel_mask"].all():
            del made["pixel_mask"]
        return made

    def _processed(self, photo: Picture, as_tensor: bool) -> dict[str, Tensor]:
        given: dict[str, Any] = {"return_tensors": "pt", **self._resizing}
        if not as_tensor:
            return dict(self.processor(images=[photo.to_pil()], **given))
        levels = as_levels(to_8_bits(photo.rgb))[0].permute(2, 0, 1)
        return dict(self.processor(images=[levels], input_data_format="channels_first", **given))

    def _agrees_on_a_tensor(self) -> bool:
        """A tensor spares a large photo three copies. timm would resize it in another way."""
        photo = Picture(sample(COFFEE, 701, 1103))
        with suppress(Exception):
            ours, usual = (self._processed(photo, as_tensor) for as_tensor in (True, False))
            return ours.keys() == usual.keys() and all(
                map(torch.equal, ours.values(), usual.values())
            )
        return False

    def forward(self, pixel_values: Tensor, **others: Any) -> dict[str, Tensor]:
        if self.task == "embedding":
            return {"embedding": self._embedding(pixel_values)}
        output = self.model(pixel_values, **others)
        self._output_class = type(output)
        tensors = {name: each for name, each in output.items() if isinstance(each, Tensor)}
        if self.task == "tensors":
            return tensors
        if self.task == "labels":
            return {"logits": tensors["logits"]}
        return {k: v for k, v in tensors.items() if not any(part in k for part in _BY_THE_WAY)}

    def as_output(self, tensors: Mapping[str, Any]) -> Any:
        """What the processor's post-processing takes."""
        return self._output_class(**tensors)

    def scores(self, logits: Tensor) -> Tensor:
        is_multi_label = self.model.config.problem_type == "multi_label_classification"
        return logits.sigmoid() if is_multi_label or logits.shape[1] == 1 else logits.softmax(1)

    def _embedding(self, pixel_values: Tensor) -> Tensor:
        output = getattr(self.model, "get_image_features", self.model)(pixel_values=pixel_values)
        if not self._has_pooler:
            return output.last_hidden_state[:, 0]
        if "pooler_output" not in output:
            raise ModelError("it pools its features into no vector, so set `task=tensors`")
        return output.pooler_output.flatten(1)


class ImageToImage(nn.Module):
    """For the compiler, which pads a picture itself so that it can run in bands."""

    def __init__(self, folder: Path, settings: Settings, device: torch.device) -> None:
        super().__init__()
        loaded = Pretrained(folder, settings, device)
        self.model, self.name, processor = loaded.model, loaded.name, loaded.processor
        changes = any(getattr(processor, step, False) for step in ("do_normalize", "do_resize"))
        if changes or not processor.do_rescale or round(1 / processor.rescale_factor) != 255:
            raise ModelError(
                f"The processor of {self.name} does more than scale pixels to 0..1 and pad them. "
                "Run it in a `--script`."
            )

    def forward(self, image: Tensor) -> Tensor:
        return self.model(image).reconstruction


def _load(folder: Path, loader: str, trusts_code: bool) -> tuple[Any, Any, list[str]]:
    """The model, its processor, and the names of the weights that its files lack."""
    config = config_of(folder, object_hook=None if trusts_code else _refuse_kernels)
    name = architecture_of(config)
    if "pretrained_cfg" not in config and not any((folder / n).is_file() for n in _PROCESSORS):
        raise ModelError(
            f"{name} comes with no {_PROCESSORS[0]}, which says how it wants a photo. If it takes "
            "photos, save its image processor into its folder. Or serve it with a `--script`."
        )
    if not importlib.util.find_spec("transformers"):
        raise ModelError(
            f"{name} needs transformers. {install_hint('hub', 'transformers timm scipy')}"
        )
    options: dict[str, Any] = {"trust_remote_code": trusts_code, "local_files_only": True}
    try:
        with _quietly() as transformers:
            from transformers.models.auto.image_processing_auto import AutoImageProcessor

            model, report = getattr(transformers, loader).from_pretrained(
                folder, dtype=torch.float32, output_loading_info=True, **options
            )
            processor = AutoImageProcessor.from_pretrained(folder, **options)
    except Exception as error:
        if not trusts_code and "trust_remote_code" in str(error):
            raise ModelError(f"{name} needs Python code from its repository. {_ASK}") from None
        remedy = "Upgrade transformers, or check that the folder is whole."
        if isinstance(error, ImportError):
            remedy = install_hint("hub", "timm scipy")
        elif "torchvision::" in str(error):
            remedy = "Install the torchvision that was built for this torch."
        raise ModelError(
            f"transformers cannot load {name} ({summarise(error)}). {remedy}"
        ) from error
    return model, processor, sorted(report["missing_keys"])


def _refuse_kernels(section: dict[str, Any]) -> dict[str, Any]:
    """transformers would download the package of kernels that a configuration names, and run it."""
    for key, value in section.items():
        if "_implementation" in key and value not in (None, "eager", "sdpa"):
            raise ModelError(f"{CONFIG} names code to download, in its {key!r}. {_ASK}")
    return section


@contextmanager
def _quietly() -> Iterator[Any]:
    """Without its progress bar and its tables, which a worker's log would show as errors."""
    import transformers
    from transformers.utils import logging

    level, had_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(level)
        if had_bar:
            logging.enable_progress_bar()
