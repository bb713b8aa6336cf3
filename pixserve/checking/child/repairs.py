"""Applies the fix that a finding will suggest, so that the run can reach the next fault.

A repair touches only this process and its copy of the archive, and only when the fix is plain.
"""

from __future__ import annotations

import builtins
import functools
import re
import shutil
import sys
from pathlib import Path
from typing import Any

from .paths import likely_file, wanted_path

CUDA_ERROR = (
    r"not compiled with CUDA|No CUDA GPUs|Found no NVIDIA driver|on a CUDA device but|"
    r"from the 'CUDA' backend|Cannot (initialize|access).* (CUDA|accelerator)|"
    r"not linked with support for cuda"
)
PIL_ERROR = (
    r"(?:must be Tensor, not |invalid combination of arguments - got \(|instead found type ')"
    r"(?:Image|\w+ImageFile)\b|'(?:Image|\w+ImageFile)' object has no attribute '(?:shape|dim|to)'"
)
_IMPORTS = {
    "np": "import numpy as np",
    "nn": "from torch import nn",
    "F": "import torch.nn.functional as F",
    "Image": "from PIL import Image",
    "BytesIO": "from io import BytesIO",
    "Path": "from pathlib import Path",
    "transforms": "from torchvision import transforms",
    "to_tensor": "from torchvision.transforms.functional import to_tensor",
    "to_pil_image": "from torchvision.transforms.functional import to_pil_image",
    "BaseHandler": "from ts.torch_handler.base_handler import BaseHandler",
    **{name: f"import {name}" for name in ("torch", "torchvision", "numpy", "cv2", "yaml")},
    **{name: f"import {name}" for name in ("io", "os", "sys", "json", "base64", "logging")},
    **{name: f"import {name}" for name in ("math", "time", "re", "pickle", "tempfile", "glob")},
}


def usual_import(name: str) -> str | None:
    return _IMPORTS.get(name)


class Repairs:
    def __init__(self, root: Path, files: list[str]) -> None:
        self._root, self._files = root, files
        self._tried: set[str] = set()

    def attempt(self, error: BaseException) -> bool:
        """Whether the failed step is worth another try."""
        message = str(error)
        try:
            if name := re.match(r"name '(\w+)' is not defined", message):
                return self._is_new(name[1]) and _import(name[1])
            if path := wanted_path(message):
                return self._is_new(path) and self._move_file_to(path)
            if re.search(CUDA_ERROR, message):
                return self._is_new(CUDA_ERROR) and _use_cpu_for_cuda()
            if re.search(PIL_ERROR, message):
                return self._is_new(PIL_ERROR) and _convert_images()
        except (ImportError, OSError):
            return False
        return False

    def _is_new(self, repair: str) -> bool:
        new = repair not in self._tried
        self._tried.add(repair)
        return new

    def _move_file_to(self, wanted: str) -> bool:
        packed, path = likely_file(wanted, self._files), (self._root / wanted).resolve()
        if not packed or self._root not in path.parents:
            return False
        source, aside = self._root / packed, self._root / ".moving"
        in_the_way = source in path.parents or path in source.parents
        (shutil.move if in_the_way else shutil.copyfile)(source, aside)
        if path.is_dir():
            shutil.rmtree(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        aside.rename(path)
        return True


def _import(name: str) -> bool:
    if statement := usual_import(name):
        exec(statement, vars(builtins))
    return statement is not None


def _use_cpu_for_cuda() -> bool:
    import torch

    def on_cpu(value: Any) -> Any:
        is_cuda = isinstance(value, str | torch.device) and str(value).startswith("cuda")
        return torch.device("cpu") if is_cuda else value

    class CpuForCuda(torch.overrides.TorchFunctionMode):
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if getattr(func, "__name__", "") == "cuda":
                return args[0]
            return func(*map(on_cpu, args), **{k: on_cpu(v) for k, v in (kwargs or {}).items()})

    def loading_to_cpu(load: Any) -> Any:
        @functools.wraps(load)
        def patched(file: Any, map_location: Any = None, *others: Any, **options: Any) -> Any:
            return load(file, "cpu", *others, **options)

        return patched

    CpuForCuda().__enter__()
    for module in (torch, torch.jit):
        vars(module)["load"] = loading_to_cpu(module.load)
    return True


def _convert_images() -> bool:
    import numpy as np
    import torch

    def as_tensor(value: Any) -> Any:
        if not isinstance(value, sys.modules["PIL.Image"].Image):
            return value
        return torch.from_numpy(np.array(value.convert("RGB"))).permute(2, 0, 1)[None] / 255

    def convert(module: Any, inputs: Any) -> Any:
        return tuple(map(as_tensor, inputs))

    torch.nn.modules.module.register_module_forward_pre_hook(convert)
    return True
