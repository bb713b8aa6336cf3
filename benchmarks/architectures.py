"""Every other architecture of spandrel: a whole request beside the fastest bare forward pass.

scripts/bench architectures [--only NAME ...]

The networks have few blocks, as in the tests, but a width that people use, and seeded weights. Each
gets a picture for which eager torch needs about a second.
An engine's other settings are not tried if its first takes more than 1.5 times as long as pixserve.
"""

import argparse
import math
import os
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pixserve
from benchmarks.engines import ENGINES, CannotRun, bare_engine
from benchmarks.harness import described, interleaved, photo_file, post, seconds
from benchmarks.networks import SEEDED
from pixserve.handlers.host.machine import cpu_name
from tests.architectures import spandrel_zoo

OURS = "pixserve"
_WARM_UP_SECONDS = 8
"""Long enough for a network whose Python depends on the size to be exported for this one."""
_HEADS = {"num_heads": [6]}
# At the tests' 8 or 16 channels, a forward pass takes no longer than reading and writing the PNG.
WIDTHS = {
    "CRAFT": {"embed_dim": 48, **_HEADS},
    "DITN": {"dim": 60},
    "DRCT": {"embed_dim": 180, "gc": 32, "window_size": 16, **_HEADS},
    "DRUNet": {"nc": [64, 128, 256, 512]},
    "DnCNN": {"nc": 64},
    "ESRGAN-unshuffle": {"num_filters": 64},
    "FDAT": {"embed_dim": 120, "mid_dim": 64},
    "GRL": {"embed_dim": 64},
    "HAT": {"embed_dim": 180, "window_size": 16, **_HEADS},
    "HVICIDNet": {"channels": [36, 36, 72, 144]},
    "IPT": {"n_feats": 32},
    "KBNet/KBNet_s": {"width": 64},
    "MMRealSR": {"num_feat": 64},
    **{name: {"dim": 64} for name in ("MoESR", "MoSR", "PLKSR", "PLKSR/RealPLKSR")},
    "RCAN": {"n_feats": 64},
    "RetinexFormer": {"n_feat": 40},
    "SAFMNBCIE": {"dim": 36, "n_blocks": 8},
    "SeemoRe": {"embedding_dim": 36, "num_layers": 6},
    "SwiftSRGAN": {"num_channels": 64, "num_blocks": 16},
    "Swin2SR": {"embed_dim": 60, **_HEADS},
    "Uformer": {"embed_dim": 32},
}


def side_for(path):
    model = pixserve.load(path, runtime="torch", precision="fp32", device="cpu")
    if fixed := model.network.traits.fixed_size:
        return fixed[0]
    photo = photo_file(128, 128)
    spent = min(seconds(lambda: model(photo)) for _ in range(2))
    return min(max(round(2 / math.sqrt(spent)), 2), 8) * 64


def compare(name, folder, rounds):
    path = spandrel_zoo.save(name, folder, **WIDTHS.get(name, {}))
    photo, failed = photo_file(side := side_for(path), side), {}
    with ExitStack() as stack:
        server = stack.enter_context(pixserve.serve(path, port=0, device="cpu", tune_seconds=120))
        url, started = server.prediction_url(), time.monotonic()
        runtime = described(server)
        is_exported = runtime["runtime"] not in {"native", "torch"}
        while is_exported and time.monotonic() - started < _WARM_UP_SECONDS:
            post(url, photo)
        hopeless = 1.5 * min(seconds(lambda: post(url, photo)) for _ in range(2))
        sides = {OURS: lambda: seconds(lambda: post(url, photo))}
        for engine in ENGINES:
            try:
                bare = bare_engine(engine, (path, None), photo, hopeless=hopeless)
                sides[engine] = stack.enter_context(bare)[0]
            except CannotRun as reason:
                failed[engine] = reason
        medians = interleaved(sides, rounds)
    ours, best = medians.pop(OURS), min(medians, key=medians.get, default=None)
    lead = (
        f"{medians[best] / ours:5.2f}x {best}"
        if best
        else f"no engine runs it: {failed['OpenVINO']}"
    )
    unable = f"; not on {', '.join(failed)}" if best and failed else ""
    chosen = "{runtime} {precision}".format(**runtime)
    print(f"{name:<22} {side:>4} px {ours:6.2f} s  {chosen:<17} {lead}{unable}", flush=True)


def main():
    others = [name for name in spandrel_zoo.ARGUMENTS if name not in {*SEEDED, "Compact"}]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=others, default=others)
    arguments = parser.parse_args()
    print(f"{cpu_name()}; the fastest engine's time over pixserve's, medians of {arguments.rounds}")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PIXSERVE_CACHE"] = folder
        for name in arguments.only:
            compare(name, Path(folder), arguments.rounds)


if __name__ == "__main__":
    main()
