"""Every architecture of spandrel, as small as its detection allows, with seeded weights."""

from importlib import import_module

import pytest
import torch

from pixserve.handlers.architectures.spandrel_import import import_spandrel
from tests.support import by_hand

try:
    spandrel = import_spandrel()
except ImportError:
    pytest.skip("spandrel is not installed", allow_module_level=True)

_SWIN = {"embed_dim": 12, "depths": [2], "num_heads": [2], "window_size": 8, "img_size": 32}
_SWIN |= {"upscale": 2, "upsampler": "pixelshuffle"}
_RGB = {"in_nc": 3, "out_nc": 3}
_ONE_EACH = {"middle_blk_num": 1, "enc_blk_nums": [1], "dec_blk_nums": [1]}

# By `Architecture/Class-variant`; the class has the architecture's name unless it is given.
ARGUMENTS = {
    "ATD": _SWIN | {"category_size": 128},
    "AuraSR": {
        "dim": 8,
        "image_size": 256,
        "input_image_size": 64,
        "style_network": {"dim_in": 8, "dim_out": 32, "depth": 4},
        "self_attn_dim_head": 4,
        "mid_attn_depth": 1,
    },
    "CRAFT": {"embed_dim": 24, "depths": [2], "num_heads": [2], "upscale": 2},
    "Compact": {"num_feat": 8, "num_conv": 2, "upscale": 2},
    "DAT": {"embed_dim": 64, "depth": [3], "num_heads": [2]},
    "DCTLSA": {"upscale": 2},
    "DITN": {"dim": 12, "ITL_blocks": 1, "SAL_blocks": 1, "upscale": 2},
    "DRCT": _SWIN | {"embed_dim": 24, "gc": 8},
    "DRUNet": {"in_nc": 4, "out_nc": 3, "nc": [8, 8, 8, 8], "nb": 2},
    "DnCNN": _RGB | {"nc": 8, "nb": 17, "act_mode": "R"},
    "ESRGAN": {"num_filters": 16, "num_blocks": 1, "scale": 2},
    "ESRGAN-unshuffle": {"in_nc": 12, "num_filters": 16, "num_blocks": 1, "shuffle_factor": 2},
    "FBCNN": {"nb": 2},
    "FDAT": {"embed_dim": 16, "num_groups": 1, "depth_per_group": 1, "scale": 2, "mid_dim": 8},
    "FFTformer": {"dim": 8, "num_blocks": [1, 1, 1], "num_refinement_blocks": 1},
    "GFPGAN": {},
    "GRL": {"embed_dim": 12, "depths": [4], "num_heads_window": [2], "num_heads_stripe": [2]},
    "HAT": _SWIN | {"embed_dim": 30},
    "HVICIDNet": {"channels": [8, 8, 16, 32]},
    "IPT": {"n_feats": 4, "num_layers": 1},
    "KBNet/KBNet_l": {"num_blocks": [1, 1, 1, 1], "num_refinement_blocks": 1},
    "KBNet/KBNet_s": {"width": 8, **_ONE_EACH},
    "MMRealSR": {"num_in_ch": 3, "num_out_ch": 3, "num_feat": 8, "num_block": 1},
    "MixDehazeNet": {},
    "MoESR": {"dim": 16, "n_blocks": 1, "n_block": 1, "scale": 2, "expansion_factor": 2},
    "MoSR": {"dim": 16, "n_block": 1, "upscale": 2},
    "NAFNet": {"width": 8, **_ONE_EACH},
    "OmniSR": {"num_feat": 16, "up_scale": 2},
    "PLKSR": {"dim": 16, "n_blocks": 2, "upscaling_factor": 2},
    "PLKSR/RealPLKSR": {"dim": 16, "n_blocks": 2, "upscaling_factor": 2},
    "RCAN": {"n_resgroups": 1, "n_resblocks": 2, "n_feats": 16, "scale": 2},
    "RGT": {"embed_dim": 64, "depth": [2], "num_heads": [2]},
    "RealCUGAN/UpCunet2x": {},
    "RealCUGAN/UpCunet3x": {},
    "RealCUGAN/UpCunet4x": {},
    "RestoreFormer": {},
    "RetinexFormer": {"n_feat": 8, "stage": 1},
    "SAFMN": {"dim": 8, "n_blocks": 1, "upscaling_factor": 2},
    "SAFMNBCIE": {"dim": 8, "n_blocks": 1, "num_layers": 1},
    "SCUNet": {"config": [1] * 7},
    "SPAN": {"num_in_ch": 3, "num_out_ch": 3, "feature_channels": 16, "upscale": 2},
    "SeemoRe": {"scale": 2, "num_layers": 1, "embedding_dim": 16, "num_experts": 3},
    "SwiftSRGAN": {"num_channels": 8, "num_blocks": 1, "upscale_factor": 2},
    "Swin2SR": _SWIN,
    "SwinIR": _SWIN,
    "Uformer": {"embed_dim": 8, "depths": [1] * 9, "img_size": 128},
}


def architecture_of(key):
    return key.partition("-")[0].partition("/")[0]


def save(key, folder, **changes):
    """Returns the weights' file."""
    package = import_module(f"spandrel.architectures.{architecture_of(key)}")
    torch.manual_seed(0)
    make = getattr(package, key.partition("-")[0].rpartition("/")[2])
    path = folder / f"{key.replace('/', '-')}.pth"
    weights = make(**ARGUMENTS.get(key, {}) | changes).state_dict()
    if key == "MMRealSR":  # or all that it makes is black
        weights["conv_last.weight"] *= 10
        weights["conv_last.bias"] += 0.5
    torch.save({"params": weights}, path)
    return path


def picture_of(own, pixels):
    if own.architecture.id == "GFPGAN":  # as its authors call it
        return by_hand(lambda image: own.model(image)[0], pixels, -1, 1)
    return by_hand(own, pixels)


def spandrels_own(path):
    return spandrel.ModelLoader().load_from_file(path).eval()
