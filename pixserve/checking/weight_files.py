"""Model files that are not what they seem, or are too new for the target.

The run cannot show the second kind, because it uses this machine's torch and ONNX Runtime.
"""

from __future__ import annotations

import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement

from ..handlers.blobs import sniff
from .child.paths import is_weights
from .contents import Contents
from .findings import Finding
from .targets import IMAGE, Target

# The forward operators whose schemas torch 2.14 has and 2.6 lacks.
_NEWER_OPERATORS = b"""
    _cudnn_attention_forward _dyn_quant_matmul_4bit _dyn_quant_pack_4bit_weight _fused_rms_norm
    _flash_attention_forward_no_dropout_inplace _foreach_clone _foreach_mm _foreach_powsum
    _grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2 _scaled_mm_v2 _upsample_lanczos2d_aa
    _philox_key_fold_in _philox_key_split _philox_normal_? _philox_uniform_? broadcast_shapes
    _weight_int4pack_mm_with_scales_and_zeros hash_tensor linalg__powsum linalg_matrix_sqrth
    linalg_polar
"""
_OPERATORS_AFTER_TORCH_26 = re.compile(
    rb"\b(?:torch|aten)\.(%b)\(" % b"|".join(_NEWER_OPERATORS.split())
)
# The first ONNX Runtime that reads each version of ONNX's file format.
_FIRST_READER = {9: (1, 15), 10: (1, 18), 11: (1, 23)}
_LARGEST_SOURCE_BYTES = 2**24


def inspect_weights(
    contents: Contents, target: Target, declared: Mapping[str, Requirement]
) -> Iterator[Finding]:
    has_torch_26 = target.on_sagemaker and not target.on_ray and "torch" not in declared
    for name in filter(is_weights, contents.files):
        path = contents.root / name
        with path.open("rb") as file:
            head = file.read(4096)
        if re.match(rb"version https://git-lfs|\s*<(!doctype|html)|$", head, re.IGNORECASE):
            fix = sniff.advice(head) or "Download it again, and pack the real file."
            cause = f"This is {sniff.describe(head)}, not a model."
            yield Finding("error", "weights-file", name, None, cause, fix)
        elif name.endswith(".onnx") and head[0] == 8 and len(head) > 1:
            yield from _onnx_version(name, head[1], declared)
        elif head.startswith(b"PK") and has_torch_26:
            with suppress(zipfile.BadZipFile, zlib.error, NotImplementedError, RuntimeError):
                yield from _newer_than_the_image(name, path)


def as_unused(finding: Finding) -> Finding:
    """For a model that has loaded and answered: a file that is no model cannot have been needed."""
    if finding.kind != "weights-file":
        return finding
    cause = f"{finding.cause} The model loaded and answered without it."
    fix = f"If nothing opens it, leave it as it is or remove it. Otherwise: {finding.fix}"
    return replace(finding, severity="warning", cause=cause, fix=fix)


def _onnx_version(
    name: str, version: int, declared: Mapping[str, Requirement]
) -> Iterator[Finding]:
    pinned = declared.get("onnxruntime") or declared.get("onnxruntime-gpu")
    if not pinned or version < min(_FIRST_READER):
        return
    major, least = _FIRST_READER[min(version, max(_FIRST_READER))]
    readers = (f"{major}.{minor}.{patch}" for minor in range(least, 99) for patch in range(6))
    if not any(map(pinned.specifier.contains, readers)):
        cause = f"It is in version {version} of ONNX's format, which {pinned} cannot read."
        fix = f"Require a newer {pinned.name}, or export with a lower `ir_version`."
        yield Finding("error", "format-version", name, None, cause, fix)


def _newer_than_the_image(name: str, path: Path) -> Iterator[Finding]:
    fix = "Export it with torch 2.6, or pack the state dict and the network's class instead."
    with zipfile.ZipFile(path) as archive:
        if any(re.fullmatch(r"[^/]+/models/[^/]+\.json", member) for member in archive.namelist()):
            cause = f"It was exported in a later .pt2 format than {IMAGE} can read."
            yield Finding("error", "format-version", name, None, cause, fix)
        operators = {
            operator.decode()
            for member in archive.infolist()
            if member.filename.endswith(".py") and member.file_size < _LARGEST_SOURCE_BYTES
            for operator in _OPERATORS_AFTER_TORCH_26.findall(archive.read(member))
        }
    if operators:
        cause = f"It uses {', '.join(sorted(operators))}, which {IMAGE} lacks."
        yield Finding("error", "operator", name, None, cause, fix)
