"""What many tests share: paths, pictures, scores and small models."""

import io
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import pixserve
from pixserve.handlers.models.files import call_for
from pixserve.handlers.samples import COFFEE, sample
from pixserve.handlers.wire.exchange import ReplyLimit
from pixserve.handlers.worker.worker import Worker
from tests import networks
from tests.viewer import DATA

ROOT = Path(__file__).parent.parent
UPSCALER = ROOT / "archiver/weights/upscale-x2.pt"
ANIMEGAN = DATA / "weights/animeganv2_hayao.pt"
RLFN = DATA / "weights/rlfn_x4.pth"
REAL_COMPACT = DATA / "weights/realesr-animevideov3.pth"
PIXSERVE = [sys.executable, "-m", "pixserve"]
# Photo, expected result, align_corners.
EXPECTED = [
    ("astronaut.png", "astronaut.animeganv2.png", True),
    ("chelsea.png", "chelsea.animeganv2.png", True),
    ("astronaut.png", "astronaut.animeganv2.unaligned.png", False),
]


def photo(height=40, width=56):
    return sample(COFFEE, height, width)


def noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def saved(pixels, format="PNG", **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format, **options)
    return file.getvalue()


def pixels_of(image):
    """Of a path, a file's bytes, a PIL image or an array."""
    if isinstance(image, bytes | Path):
        image = Image.open(io.BytesIO(image) if isinstance(image, bytes) else image)
    return np.asarray(image)


def decibels(first, second):
    first, second = (pixels_of(image).astype(np.float64) for image in (first, second))
    assert first.shape == second.shape
    return 10 * np.log10(255**2 / max(np.mean((first - second) ** 2), 1e-10))


def set5_score(enlarge, scale):
    """PSNR on BT.601 luma with a border shaved, as papers report it. `enlarge` takes a path."""
    scores = []
    for sharp in sorted((DATA / "set5/HR").glob("*.png")):
        made = pixels_of(enlarge(DATA / f"set5/LR_bicubic/X{scale}/{sharp.stem}x{scale}.png"))
        truth = pixels_of(sharp)[: made.shape[0], : made.shape[1]]
        lumas = [rgb @ [65.481, 128.553, 24.966] / 255 + 16 for rgb in (made, truth)]
        scores.append(decibels(*(luma[scale:-scale, scale:-scale] for luma in lumas)))
    assert len(scores) == 5
    return float(np.mean(scores))


def zoo(name, folder):
    """A network of tests/networks.py with seeded weights: the module, its file, and its class."""
    torch.manual_seed(0)
    module = getattr(networks, name)().eval()
    torch.save(module.state_dict(), folder / f"{name}.pt")
    return module, folder / f"{name}.pt", f"{networks.__file__}:{name}"


def load_zoo(name, folder, **settings):
    module, weights, code = zoo(name, folder)
    settings = {"runtime": "torch", "precision": "fp32", "range": "0..1", **settings}
    return module, pixserve.load(weights, model_file=code, **settings)


def quickly(model=UPSCALER, **options):
    """Loads without timing the runtimes."""
    return pixserve.load(model, **{"runtime": "torch", "precision": "fp32", **options})


def result_for(model, image, **keywords):
    """The `Picture` that the model makes, with its notes and all of its bits."""
    (result,) = model.complete(call_for(model, image, *model.read_keywords(keywords))).values()
    return result


def answer(model, requests, limit):
    return Worker(model, ReplyLimit(limit)).answer(requests)


def by_hand(module, pixels, low=0.0, high=1.0):
    """The plain whole-image fp32 run, with none of pixserve in it."""
    image = torch.from_numpy(pixels.copy()).permute(2, 0, 1)[None].contiguous() / 255
    with torch.no_grad():
        output = (module(image * (high - low) + low) - low) / (high - low)
    return (output[0].permute(1, 2, 0).clamp(0, 1) * 255).round().byte().numpy()


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def files_below(folder):
    """`Path.rglob` raises if a running server removes a folder meanwhile."""
    paths = (Path(place, name) for place, _, names in os.walk(folder) for name in names)
    return [path for path in paths if path.is_file()]


def one_weight_model(folder, body="return image * self.gain", top=""):
    """A user's model whose forward is `body`. Returns its weights and its file."""
    lines = ["import torch", *textwrap.dedent(top).splitlines(), "class Net(torch.nn.Module):"]
    lines += ["    def __init__(self):", "        super().__init__()"]
    lines += [
        "        self.gain = torch.nn.Parameter(torch.ones(1))",
        "    def forward(self, image):",
    ]
    lines += textwrap.indent(textwrap.dedent(body).strip(), " " * 8).splitlines()
    code = write(folder / "net.py", "\n".join(lines))
    torch.save({"gain": torch.ones(1)}, folder / "net.pt")
    return folder / "net.pt", code


def command(*words, **options):
    return subprocess.run([*PIXSERVE, *map(str, words)], capture_output=True, text=True, **options)


def eventually(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.1)
    return result
