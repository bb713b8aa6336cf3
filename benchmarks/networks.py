"""The speed benchmarks' networks: trained ones, and published shapes with seeded weights.

A network's time does not depend on its weights. How far 16-bit arithmetic drifts does, so the
figure in decibels says most for the trained ones.
"""

from importlib import import_module
from pathlib import Path

import torch

from benchmarks.harness import MODELS
from pixserve.handlers.architectures.spandrel_import import import_spandrel

SEEDED = {
    "ESRGAN": {"num_blocks": 6, "scale": 4},
    "NAFNet": {
        "width": 32,
        "enc_blk_nums": [2, 2, 4, 8],
        "middle_blk_num": 12,
        "dec_blk_nums": [2, 2, 2, 2],
    },
    "SAFMN": {"dim": 36, "n_blocks": 8, "upscaling_factor": 2},
    "SPAN": {"num_in_ch": 3, "num_out_ch": 3, "feature_channels": 48, "upscale": 2},
    "SwinIR": {
        "embed_dim": 60,
        "depths": [6] * 4,
        "num_heads": [6] * 4,
        "window_size": 8,
        "mlp_ratio": 2,
        "upscale": 2,
        "upsampler": "pixelshuffledirect",
    },
    "OmniSR": {"num_feat": 64, "res_num": 5, "up_scale": 2},
}
SIZES = {
    "AnimeGANv2": [(512, 512), (600, 400), (1280, 720)],
    "SRVGGNetCompact": [(512, 512)],
    "RLFN": [(512, 512)],
    **{name: [(224, 160)] for name in SEEDED},
    **{name: [(224, 160), (600, 400)] for name in ("NAFNet", "SAFMN")},
}


def files_of(model, folder, **changes):
    """The weights' file and, if it needs one, the file with its class."""
    if model in MODELS:
        return MODELS[model]
    import_spandrel()
    torch.manual_seed(0)
    make = getattr(import_module(f"spandrel.architectures.{model}"), model)
    weights = make(**SEEDED[model] | changes).state_dict()
    for name, value in weights.items():
        if name.endswith(("beta", "gamma")):  # NAFNet starts with its blocks switched off
            value.normal_(0, 0.3)
    if model == "SPAN":  # it multiplies its input by 255, which untrained gates square
        weights["no_norm"] = torch.zeros(1)
    path = Path(folder, f"{model}.pth")
    torch.save({"params": weights}, path)
    return path, None
