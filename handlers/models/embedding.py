"""`task=embedding`: one vector for a photo."""

from __future__ import annotations

from dataclasses import replace

from ..backends.interface import Backend
from ..core.model import Field, Kind, Signature
from ..core.settings import Settings
from ..errors import ModelError
from ..loading.outputs import choose_output
from ..loading.source import Source
from .tensors import PhotoReader


class Embedder(PhotoReader):
    def __init__(self, backend: Backend, source: Source, settings: Settings) -> None:
        super().__init__(backend, source, settings)
        outputs = self._sample_outputs()
        rows = [k for k, a in outputs.items() if a.dtype.kind == "f" and 1 < a.size in a.shape]
        if not rows:
            gives = " and ".join(f"{name!r} as {array.shape}" for name, array in outputs.items())
            raise ModelError(
                f"The model gives {gives}, and so no single vector for a photo. End the network "
                "with its pooling, or set `task=tensors`."
            )
        name = choose_output(list(outputs), rows, replace(settings, output=None), "embedding")
        fields = [f for f in self.signature.outputs if f.name != name]
        spec = next((spec.dequantised() for spec in backend.outputs if spec.name == name), None)
        fields.insert(list(outputs).index(name), Field(name, Kind.EMBEDDING, spec))
        self.signature = Signature(self.signature.inputs, tuple(fields), task="embedding")
