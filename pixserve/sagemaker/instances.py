"""What an instance type's name tells: whether it can serve, its GPU and its memory."""

from __future__ import annotations

import re

from ..handlers.core.values import quoted
from ..handlers.errors import SettingsError

_GPU_INSTEAD = "Use a GPU such as ml.g4dn.xlarge, or a CPU such as ml.c7i.xlarge."
ELASTIC_INFERENCE = f"AWS has retired Elastic Inference. {_GPU_INSTEAD}"
NEO = (
    "SageMaker Neo stops at PyTorch 2.0, and pixserve needs 2.6. Deploy the model uncompiled, to "
    "a type such as ml.c7i.xlarge: it times its runtimes on the instance and takes the fastest."
)
_CANNOT_SERVE = {
    r"(ml\.)?eia": ELASTIC_INFERENCE,
    r"(ml[._])?inf1": (
        "Inf1 is retired: AWS's Neuron SDK has dropped it. Its successor, Inf2, needs a model "
        f"compiled with torch-neuronx, which pixserve does not do. {_GPU_INSTEAD}"
    ),
    r"ml_|neo$": NEO,
}
_BLACKWELL, _GRAVITON = r"ml\.(g7|p6)", r"ml\.[a-z]\d+g"
_IN_NEITHER_IMAGE = {
    r"ml\.(inf|trn)": "needs a model compiled with torch-neuronx, which pixserve does not do",
    r"ml\.dl": "has an accelerator that pixserve cannot use",
    r"ml\.p2\.": "has K80 GPUs, which CUDA 12 has dropped",
    r"ml\.p6e-gb": "has an Arm CPU beside its GPUs, and AWS's GPU images are for x86",
}
_GPUS = {
    r"ml\.p2\.16x": 16,
    r"ml\.(p2\.8x|p3\.16x|p3dn|p4|[gp][\w-]+\.48x)": 8,
    r"ml\.(p3\.8x|g(4dn|5|6e?)\.12x|g(5|6e?|7e?)\.24x|p6e-gb)": 4,
    r"ml\.g7e?\.12x": 2,
    r"ml\.[gp]": 1,
}
_DRIVER_550, _DRIVER_580 = (
    "al2-ami-sagemaker-inference-gpu-3-1",
    "al2023-ami-sagemaker-inference-gpu-4-1",
)
_GIB_A_VCPU = {"c": 1.875, "m": 4, "r": 7.625, "g": 3.75, "p": 7.625}
_BURSTABLE_GIB = {"medium": 4, "large": 8, "xlarge": 16, "2xlarge": 32}


def admit(instance_type: str, own_image: bool, on_ray: bool) -> None:
    for pattern, reason in _CANNOT_SERVE.items():
        if re.match(pattern, instance_type):
            raise SettingsError(f"Cannot deploy to {instance_type}. {reason}")
    if not re.fullmatch(r"local|ml\.[a-z][a-z0-9-]+\.[a-z0-9]+", instance_type):
        raise SettingsError(
            f"The instance type is {quoted(instance_type)}, but must be `local` or one of "
            "SageMaker's, which start with `ml.`, as ml.c7i.xlarge and ml.g4dn.xlarge do."
        )
    if own_image:
        return
    for pattern, reason in _IN_NEITHER_IMAGE.items():
        if re.match(pattern, instance_type):
            raise SettingsError(f"{instance_type} {reason}. {_GPU_INSTEAD}")
    if re.match(_BLACKWELL, instance_type) and not on_ray:
        raise SettingsError(
            f"{instance_type} has Blackwell GPUs, for which AWS's PyTorch 2.6 image has no code. "
            "Add `--engine ray`, whose image has, or use ml.g6e.xlarge."
        )
    if is_arm(instance_type) and on_ray:
        raise SettingsError(
            f"{instance_type} has an Arm CPU, and AWS's Ray Serve image is for x86. "
            "Leave out `--engine ray`, or use ml.c7i.xlarge."
        )


def gpu_count(instance_type: str) -> int:
    return next((count for pattern, count in _GPUS.items() if re.match(pattern, instance_type)), 0)


def host_version(instance_type: str, own_image: bool) -> str | None:
    """The InferenceAmiVersion. The default hosts' NVIDIA drivers are too old for these images.

    AWS's images have CUDA 12. A user's own may have 13, which needs the newest driver.
    """
    if not gpu_count(instance_type) or instance_type.startswith("ml.p2."):
        return None
    has_cuda_13 = own_image and not instance_type.startswith("ml.p3")  # it has dropped the V100
    return _DRIVER_580 if has_cuda_13 or re.match(_BLACKWELL, instance_type) else _DRIVER_550


def is_arm(instance_type: str) -> bool:
    return bool(re.match(_GRAVITON, instance_type))


def is_burstable(instance_type: str) -> bool:
    return bool(re.match(r"ml\.t\d", instance_type))


def least_memory_mb(instance_type: str) -> int | None:
    """What the smallest generation of that class and size has. None if that is unknown."""
    size = instance_type.rpartition(".")[2]
    if is_burstable(instance_type):
        return _BURSTABLE_GIB[size] * 1024 if size in _BURSTABLE_GIB else None
    match = re.fullmatch(r"ml\.([cmrgp])[\w-]+\.(?:large|(\d*)xlarge)", instance_type)
    if not match:
        return None
    vcpus = 2 if size == "large" else 4 * int(match[2] or 1)
    return int(vcpus * _GIB_A_VCPU[match[1]] * 1024)
