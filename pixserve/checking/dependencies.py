"""Whether each module that the code imports will be on the server."""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib import metadata, util
from pathlib import PurePosixPath

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from ..handlers.blobs.text import as_text
from .contents import BUNDLE, Contents
from .findings import Finding, Severity
from .modules import REMOVED, missing_part, package_of
from .served_code import unconditional
from .targets import IMAGE, RAY_IMAGE, Target

_WITH_TORCHSERVE = {
    *("torch", "ts", "numpy", "PIL", "yaml", "psutil", "packaging", "typing_extensions"),
    *("filelock", "fsspec", "jinja2", "networkx", "sympy", "setuptools", "pip", "wheel"),
}
_IN_THE_IMAGE = _WITH_TORCHSERVE | {
    *("torchvision", "torchaudio", "cv2", "scipy", "pandas", "sklearn", "joblib", "captum"),
    *("boto3", "botocore", "requests", "urllib3", "six", "tqdm", "matplotlib", "dateutil"),
    *("sagemaker_inference", "sagemaker_pytorch_serving_container", "pkg_resources"),
    *("h5py", "torchtext", "torchdata", "cryptography", "pytz", "s3transfer", "Cython"),
}
_IN_THE_RAY_IMAGE = (_WITH_TORCHSERVE - {"ts"}) | {
    *("torchvision", "torchaudio", "torchcodec", "cv2", "scipy", "pandas", "sklearn", "joblib"),
    *("boto3", "botocore", "requests", "urllib3", "six", "tqdm", "dateutil", "soundfile"),
    *("transformers", "tokenizers", "safetensors", "huggingface_hub"),
    *("ray", "fastapi", "starlette", "pydantic", "httpx", "uvicorn"),
}
_IMAGE_VERSIONS = {"torch": "2.6.0", "torchvision": "0.21.0"}
_GONE_IN_PYTHON_312 = {"imp", "asyncore", "asynchat", "smtpd"}


class Dependencies:
    def __init__(self, contents: Contents, target: Target) -> None:
        self._contents, self._target = contents, target
        self.declared: dict[str, Requirement] = {}
        self._has_unnamed = False
        self._malformed: list[Finding] = []
        if contents.requirements:
            self._read(contents.requirements)

    def findings(self, trees: dict[str, ast.Module]) -> Iterator[Finding]:
        yield from self._malformed
        for file, tree in trees.items():
            tops: dict[str, int] = {}
            for module, line in _required_modules(tree).items():
                tops.setdefault(module.partition(".")[0], line)
                if module in REMOVED:
                    yield from self._removed(module, file, line)
            for module, line in tops.items():
                if not self._is_packed(module) and not self.will_have(module):
                    yield self._undeclared(module, file, line)

    def _removed(self, module: str, file: str, line: int) -> Iterator[Finding]:
        """The run cannot show this if the package is not on this machine."""
        package = package_of(module)
        allowed = self.declared[package].specifier if package in self.declared else SpecifierSet()
        version = _IMAGE_VERSIONS[package]
        if self._is_packed(package):
            return
        if self._target.on_sagemaker and not self._target.on_ray and version in allowed:
            yield missing_part(module, f"{version} (of {IMAGE})").at(file, line)
        elif not _is_installed(package) and "999" in allowed:  # it has no upper bound
            yield missing_part(module, "in its newest version").at(file, line)

    def will_have(self, module: str) -> bool:
        if self._target.on_sagemaker and module in _GONE_IN_PYTHON_312:
            return False
        provided = _IN_THE_IMAGE if self._target.on_sagemaker else _WITH_TORCHSERVE
        provided = _IN_THE_RAY_IMAGE if self._target.on_ray else provided
        if module in provided or module in sys.stdlib_module_names:
            return True
        if self._contents.ours and module in {"pixserve", BUNDLE}:
            return True
        packages = [package_of(module), *_installed_packages().get(module, [])]
        if module == "cv2" or module.startswith("onnxruntime"):  # each comes in several builds
            packages += [name for name in self.declared if name.startswith(packages[0][:6])]
        return bool(set(map(canonicalize_name, packages)) & self._with_their_dependencies())

    def _undeclared(self, module: str, file: str, line: int) -> Finding:
        sagemaker = self._target.on_sagemaker
        listing = "code/requirements.txt" if sagemaker else "the archive's requirements.txt"
        # What is declared but not installed here may bring the module along.
        unsure = self._has_unnamed or not all(map(_is_installed, self.declared))
        works_here = not sagemaker and util.find_spec(module) is not None
        severity: Severity = "warning" if unsure or works_here else "error"
        where = IMAGE if sagemaker else "a plain TorchServe"
        where = RAY_IMAGE if self._target.on_ray else where
        cause = f"It imports `{module}`, which is not in the archive, its requirements or {where}."
        fix = f"Add `{package_of(module)}` to {listing}, or pack the module if it is your own."
        if module in sys.stdlib_module_names:
            fix = "The image's Python has dropped this module: use its successor."
        return Finding(severity, "missing-module", file, line, cause, fix)

    def _is_packed(self, module: str) -> bool:
        """Anywhere, since code may extend sys.path. The run finds one that is out of reach."""
        paths = map(PurePosixPath, self._contents.files)
        return any(
            module in path.parts[:-1]
            or (path.name.partition(".")[0] == module and path.suffix in {".py", ".so", ".zip"})
            for path in paths
        )

    def _read(self, file: str) -> None:
        lines = as_text((self._contents.root / file).read_bytes()).splitlines()
        for number, line in enumerate(lines, 1):
            line = re.sub(r"(^|\s)(#|--).*|\\$", "", line).strip()
            try:
                if line:
                    requirement = Requirement(line)
                    self.declared[canonicalize_name(requirement.name)] = requirement
            except InvalidRequirement:
                if line.startswith(("-", ".")) or "/" in line or "$" in line:
                    self._has_unnamed = True
                    continue
                cause = f"pip cannot read `{line[:80]}`, so it will install nothing."
                fix = "Write one package a line, as `name` or `name==version`."
                self._malformed.append(Finding("error", "requirements", file, number, cause, fix))

    def _with_their_dependencies(self) -> set[str]:
        found, waiting = set(self.declared), list(self.declared.values())
        while waiting:
            parent = waiting.pop()
            with suppress(metadata.PackageNotFoundError, InvalidRequirement):
                for child in map(Requirement, metadata.requires(parent.name) or []):
                    extras = ({"extra": extra} for extra in parent.extras or [""])
                    wanted = not child.marker or any(map(child.marker.evaluate, extras))
                    if wanted and canonicalize_name(child.name) not in found:
                        found.add(canonicalize_name(child.name))
                        waiting.append(child)
        return found


def _required_modules(tree: ast.Module) -> dict[str, int]:
    lines: dict[str, int] = {}
    for node in unconditional(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                lines.setdefault(alias.name, node.lineno)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            for name in (node.module, *(f"{node.module}.{each.name}" for each in node.names)):
                lines.setdefault(name, node.lineno)
    return lines


def _is_installed(package: str) -> bool:
    return any(True for _ in metadata.distributions(name=package))


@cache
def _installed_packages() -> dict[str, list[str]]:
    return dict(metadata.packages_distributions())
