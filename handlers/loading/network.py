"""Loads a model's files into a network whose rules are known."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from ..errors import ModelError
from ..settings import Settings
from ..traits import Traits
from . import checkpoint, matching
from .formats import weights_format
from .imports import local_modules
from .probe_range import find_range
from .probe_size import find_size_rules
from .programs import load_program
from .source import Source


class ImageOnly(nn.Module):
    """Keeps the image of a network that also returns features, in a tuple or a dict."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, image: Tensor) -> Tensor:
        output = self.inner(image)
        if isinstance(output, Tensor):
            return output
        parts = output.values() if isinstance(output, dict) else output
        parts = parts if isinstance(output, dict | list | tuple) else ()
        images = [p for p in parts if isinstance(p, Tensor) and p.ndim == 4 and p.shape[1] == 3]
        if len(images) != 1:
            raise ModelError(
                f"it returns a {type(output).__name__} with {len(images)} RGB images, not one"
            )
        return images[0]


@dataclass(frozen=True, eq=False)
class Network:
    module: ImageOnly
    """In fp32 on `device`, ready for inference."""
    name: str
    traits: Traits
    device: torch.device
    source: Source
    settings: Settings

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the weights, the code that runs them, torch, and the settings that count."""
        ours = Path(__file__).parents[1]
        files = [self.source.weights, *sorted(ours.rglob("*.py")), *sorted(ours.rglob("*.[ch]"))]
        if self.source.model_file:
            files += local_modules(self.source.model_file.path.resolve())
        shaping = (self.name, self.traits, self.settings.align_corners, self.settings.model_args)
        digest = hashlib.sha256(repr((shaping, torch.__version__)).encode())
        for file in files:
            digest.update(file.read_bytes())
        return digest.hexdigest()


def load_network(source: Source, settings: Settings, device: torch.device) -> Network:
    path, traits, size = source.weights, None, None
    kind = weights_format(path)
    if kind in {"torchscript", "pt2"}:
        module, size = load_program(path, kind, device)
        name = {"torchscript": "TorchScript", "pt2": "ExportedProgram"}[kind]
    else:
        read = checkpoint.read_safetensors if kind == "safetensors" else checkpoint.read_checkpoint
        candidates = checkpoint.state_dicts(read(path), path)
        if source.model_file:
            module, name = matching.users_own(candidates, path, source.model_file, settings)
        else:
            module, name, traits = matching.built_in(candidates, path, settings)
        module.to(device, torch.float32)
        module.eval()
    for key, tensor in module.state_dict().items():
        if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.isnan().any():
            raise ModelError(
                f"{key} in {path.name} holds NaN: its training diverged. Use an earlier checkpoint."
            )
    for parameter in module.parameters():
        parameter.requires_grad_(False)
    module = ImageOnly(module)
    module.training = False  # .eval() would recurse, and exported programs refuse it

    if settings.input_size:
        width, height = map(int, settings.input_size.split("x"))
        size, traits = (height, width), None
    if traits is None:
        traits = find_size_rules(module, name, device, size, only=bool(settings.input_size))
        traits = replace(traits, range=settings.range or find_range(module, name, device, traits))
    traits = replace(traits, range=settings.range or traits.range)
    return Network(module, name, traits, device, source, settings)
