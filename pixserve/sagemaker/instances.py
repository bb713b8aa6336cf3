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
_NOT_IN_THE_IMAGE = {
    r"ml\.(inf|trn)": "needs a model compiled with torch-neuronx, which pixserve does not do",
    r"ml\.[a-z]\d+g": "has an Arm CPU, and AWS's PyTorch 2.6 image is for x86",
}
_GIB_A_VCPU = {"c": 1.875, "m": 4, "r": 7.625, "g": 3.75, "p": 7.625}
_BURSTABLE_GIB = {"medium": 4, "large": 8, "xlarge": 16, "2xlarge": 32}


def admit(instance_type: str, own_image: bool) -> None:
    for pattern, reason in _CANNOT_SERVE.items():
        if re.match(pattern, instance_type):
            raise SettingsError(f"Cannot deploy to {instance_type}. {reason}")
    if not re.fullmatch(r"local|ml\.[a-z][a-z0-9-]+\.[a-z0-9]+", instance_type):
        raise SettingsError(
            f"The instance type is {quoted(instance_type)}, but must be `local` or one of "
            "SageMaker's, which start with `ml.`, as ml.c7i.xlarge and ml.g4dn.xlarge do."
        )
    for pattern, reason in _NOT_IN_THE_IMAGE.items():
        if re.match(pattern, instance_type) and not own_image:
            raise SettingsError(f"{instance_type} {reason}. {_GPU_INSTEAD}")


def has_gpu(instance_type: str) -> bool:
    return instance_type.startswith(("ml.g", "ml.p"))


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
