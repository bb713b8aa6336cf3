"""Proves, on a sample, that a network's bands give the same picture as a whole run."""

from __future__ import annotations

import torch

from ..core.traits import RANGES
from ..errors import summarise
from ..graph.attention import Attention
from ..graph.bands import BandRun, Plan
from ..graph.capture import capture
from ..graph.nodes import Graph, Opaque
from ..graph.packer import Packer
from ..graph.schedule import Schedule
from ..images.tensors import psnr, to_tensor
from ..loading.network import Network
from ..samples import COFFEE, sample

_EXACT_DB = 55.0
_TALL = 512


def require_bands(graph: Graph) -> None:
    """The kernels can run any graph that can be captured, but not all within a few rows."""
    if _spans_the_image(graph):
        raise Opaque("its attention reaches across the whole image")


def why_not_exact(network: Network) -> str | None:
    traits = network.traits
    if traits.fixed_size:
        return "the model takes one size only"
    if network.backend:
        return f"{network.backend.name} runs its graph as a whole"
    height, width = traits.padded(45, 38)
    image = to_tensor(sample(COFFEE, height, width), traits.range, network.device)
    try:
        graph = capture(network.module, height, width, network.device)
        if _spans_the_image(graph):  # as a window does too, where the picture has shrunk to one
            require_bands(capture(network.module, *traits.padded(_TALL, width), network.device))
        plan = Plan(Schedule(graph, 2**30, most_rows=height // 3), held_bytes=2**40)
        with torch.inference_mode():
            run = BandRun(plan, lambda top, bottom: image[:, :, top:bottom], Packer())
            banded = torch.cat([band for _, band in run], 2)
            whole = network.module(image.clone(memory_format=torch.contiguous_format))
    except Opaque as reason:
        return str(reason)
    except Exception as error:
        return f"its graph could not be run in bands ({summarise(error, 120)})"
    if psnr(banded, whole, RANGES[traits.range]) < _EXACT_DB:
        return "its bands differ from a whole run, as when it adds noise"
    return None


def _spans_the_image(graph: Graph) -> bool:
    return any(isinstance(node, Attention) and node.spans_the_image for node in graph.feature_maps)
