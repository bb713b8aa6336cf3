"""`task=depth`: the network's value for each pixel, at the photo's size."""

from __future__ import annotations

import numpy as np
import torch
from torch.nn import functional

from ..backends.interface import Backend
from ..core.model import Field, Kind, Signature, Values
from ..core.parameters import Parameter
from ..core.settings import Settings
from ..core.tensors import Array
from ..errors import BadRequest, ModelError
from ..images.maps import DEPTH_RANGE, Map
from ..loading.outputs import choose_output
from ..loading.source import Source
from .dense import MapModel, OnBackend, planes_of

_ENDS = ("depth_min", "depth_max")


class Depth(MapModel):
    """Its network gives H×W floats."""

    architecture = "depth estimator"
    signature = Signature(
        (
            Field("image", Kind.PICTURE),
            *(Field(n, Kind.PARAMETER, required=False, parameter=Parameter()) for n in _ENDS),
        ),
        (Field("image", Kind.PICTURE),),
        task="depth",
    )

    @classmethod
    def on(cls, backend: Backend, source: Source, settings: Settings) -> Depth:
        network = OnBackend(backend, settings)
        outputs = network.sample_outputs()
        maps = [n for n, a in outputs.items() if (p := planes_of(a)) is not None and len(p) == 1]
        if not maps:
            gives = " and ".join(f"{name!r} as {array.shape}" for name, array in outputs.items())
            raise ModelError(
                f"The model gives {gives}, and so no map of one channel. Leave `task` at auto."
            )
        named = [name for name in maps if "depth" in name.lower() and settings.output is None]
        name = choose_output(list(outputs), named or maps, settings, "depth")
        network.read = lambda found: found[name].squeeze()
        return cls(network, source, settings)

    def _map(self, values: Array, height: int, width: int, chosen: Values) -> Map:
        depth = torch.tensor(values.astype(np.float32, copy=False))[None, None]
        shrinks = height < values.shape[0] or width < values.shape[1]
        depth = functional.interpolate(depth, (height, width), mode="bilinear", antialias=shrinks)
        least, most = (
            float(own) if chosen[name] is None else chosen[name]
            for name, own in zip(_ENDS, depth.aminmax(), strict=True)
        )
        if least >= most and None not in (chosen[name] for name in _ENDS):
            raise BadRequest("The input depth_min must be below depth_max. Swap them.")
        if least > most:  # the whole photo lies beyond the one end that was given
            least, most = (least, least + 1) if chosen["depth_max"] is None else (most - 1, most)
        return Map(depth[0, 0].numpy(), (least, most), {DEPTH_RANGE: f"{least:.9g}, {most:.9g}"})
