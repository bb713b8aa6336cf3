"""Plain loops over a clip's frames, and the networks that see time in each file format."""

import os

import numpy as np
import torch
import yaml

from pixserve.handlers.samples import PORTRAIT, sample
from tests.clips import temporal_networks as nets
from tests.clips.media import panning, shown, video
from tests.support import (
    decibels,
    write,
)

FIRST, SECOND = panning(7, 64, 96), [sample(PORTRAIT, 64, 104)[:, n : n + 96] for n in range(4)]
SCENES = [FIRST, SECOND]
FRAMES = FIRST + SECOND


def seeded(folder, name, **arguments):
    """The module, and the keywords that load it."""
    torch.manual_seed(0)
    module = getattr(nets, name)(**arguments).eval().requires_grad_(False)
    torch.save(module.state_dict(), path := folder / f"{name}.pt")
    keywords = {"model": path, "model_file": f"{nets.__file__}:{name}"}
    return module, keywords | ({"model_args": arguments} if arguments else {})


def exported(module, path, inputs, outputs, free=()):
    axes = {name: {n: f"{name}{n}" for n in free} for name, t in inputs.items() if t.ndim > 3}
    torch.onnx.export(
        *(module, tuple(inputs.values()), path),
        **{"input_names": list(inputs), "output_names": outputs, "dynamic_axes": axes},
        **{"dynamo": False, "opset_version": 17},
    )
    return path


def export_like(path):
    """rife.onnx or rvm.onnx, with the inputs and outputs of the well-known one."""
    torch.manual_seed(0)
    frame = tensor(FIRST[0])
    if path.stem == "rife":
        inputs = {"img0": frame, "img1": frame.flip(3), "timestep": torch.tensor([0.5])}
        return exported(nets.Rife().eval(), path, inputs, ["output"], (2, 3))
    inputs = {"src": frame} | {f"r{n}i": torch.zeros(1, 1, 1, 1) for n in range(1, 5)}
    outputs = ["fgr", "pha", *(f"r{n}o" for n in range(1, 5))]
    return exported(nets.Rvm().eval(), path, inputs, outputs, (1, 2, 3))


def tensor(rgb):
    return torch.tensor(rgb).permute(2, 0, 1)[None] / 255


def levels(image):
    return (image[0].permute(1, 2, 0).clamp(0, 1) * 255).round().byte().numpy()


def lossless(folder, frames=FRAMES, name="in.mkv", **options):
    return video(folder / name, frames, "ffv1", pixels="bgr0", **options)


def run(model, clip, **options):
    """The frames before any lossy encoding, and the notes."""
    notes = model.convert(clip, result := clip.with_name("out.png"), **options)
    return [each[..., :3] for each in shown(result).pixels], notes


def worst(made, expected):
    return min(decibels(*pair) for pair in zip(made, expected, strict=True))


def recurrent_loop(module, output=0, scenes=SCENES):
    for scene in scenes:
        state = []
        for frame in scene:
            fgr, pha, *state = module(tensor(frame), *state)
            yield levels((fgr, pha.expand_as(fgr))[output])


def window_loop(call, scenes, before, after):
    for scene in scenes:
        for number in range(len(scene)):
            around = np.arange(number - before, number + after + 1).clip(0, len(scene) - 1)
            yield levels(call([tensor(scene[n]) for n in around]))


def interpolating_loop(call, scenes, factor):
    for scene in scenes:
        for first, second in zip(scene, [*scene[1:], None], strict=True):
            for step in range(factor):
                is_held = not step or second is None
                yield (
                    first if is_held else levels(call(tensor(first), tensor(second), step / factor))
                )


def chain(folder, *steps):
    def plain(step):
        return {key: str(v) if isinstance(v, os.PathLike) else v for key, v in step.items()}

    text = yaml.safe_dump({"steps": [plain(step) for step in steps]})
    return write(folder / "chain.yaml", text)
