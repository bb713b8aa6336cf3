"""Explains a failed import: a package is absent, or lacks that part or a system library."""

from __future__ import annotations

import re
from importlib import metadata

from .findings import Explanation

_PACKAGES = {
    "PIL": "pillow",
    "cv2": "opencv-python-headless",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "yaml": "PyYAML",
}
REMOVED = {
    "torchvision.transforms.functional_tensor": ("0.17", "torchvision.transforms.functional"),
    "torchvision.transforms.functional_pil": ("0.17", "torchvision.transforms.functional"),
    "torchvision.datapoints": ("0.16", "torchvision.tv_tensors"),
    "torchvision.models.utils": ("0.11", "torch.hub"),
    "torch._six": ("2.0", "collections.abc, math or torch"),
}
"""Modules that much published code still imports: the release that dropped each, and its heir."""

_DISPLAY_LIBRARIES = {
    "libGL": "libgl1",
    "libglib": "libglib2.0-0",
    "libgthread": "libglib2.0-0",
    "libSM": "libsm6",
    "libXext": "libxext6",
    "libXrender": "libxrender1",
    "libxcb": "libxcb1",
}


def package_of(module: str) -> str:
    top = module.partition(".")[0]
    return _PACKAGES.get(top, top)


def explain_import(text: str, own: set[str] | None) -> Explanation | None:
    """`own` has the archive's modules if the error came from a run on this machine."""
    if found := re.search(
        r"(lib[\w+-]+?)(-[\d.]+)?\.so[\d.]*(?=: cannot open shared object)", text
    ):
        return _missing_library(found[0], found[1])
    absent = re.search(r"No module named '([\w.]+)'", text)
    lacking = re.search(r"cannot import name '(\w+)' from '([\w.]+)'", text)
    if not (name := absent[1] if absent else lacking and f"{lacking[2]}.{lacking[1]}"):
        return None
    top = name.partition(".")[0]
    if name == top:
        fix = f"Add `{package_of(name)}` to requirements.txt, or pack the module if it is yours."
        return Explanation("missing-module", f"The module `{name}` is not installed.", fix)
    if top in (own or ()):
        fix = f"Pack it, or rename your `{top}` if it hides a package of that name."
        return Explanation("missing-module", f"The archive's own `{top}` has no `{name}`.", fix)
    return missing_part(name, None if own is None else _version_here(top))


def missing_part(name: str, version: str | None) -> Explanation:
    package = package_of(name)
    cause = f"{' '.join(filter(None, [package, version]))} is installed, but has no `{name}`."
    if name in REMOVED:
        since, heir = REMOVED[name]
        fix = (
            f"Import from {heir} instead. If another package has this import, as basicsr does, "
            f"take a release of it that is mended, or require `{package}<{since}` and its torch."
        )
        return Explanation("removed-module", f"{cause} Version {since} removed it.", fix)
    fix = (
        f"Require the version of {package} that the code was written for, or import what has "
        f"taken its place. `pip show {package}` on the server gives the version there."
    )
    return Explanation("removed-module", cause, fix)


def _version_here(top: str) -> str | None:
    packages = metadata.packages_distributions().get(top)
    return metadata.version(packages[0]) if packages else None


def _missing_library(file: str, stem: str) -> Explanation:
    if stem in _DISPLAY_LIBRARIES:
        cause = f"The server lacks {file}, a display library that OpenCV's usual wheel needs."
        fix = (
            "Require `opencv-python-headless` in place of `opencv-python`, or install the library "
            f"in the image: `apt-get install {_DISPLAY_LIBRARIES[stem]}`."
        )
    else:
        cause = f"The server lacks the system library {file}, which a package needs."
        fix = "Install the library in the image, or require a build of the package that needs none."
    return Explanation("missing-library", cause, fix)
