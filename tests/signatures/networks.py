"""Small networks that take or give more than one picture, and ways to load and ask them."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

import pixserve
from pixserve.handlers.wire.messages import Request
from tests.support import answer
from tests.viewer import DATA

WEIGHTS, PHOTOS = DATA / "weights", DATA / "images/photos"
YUNET = WEIGHTS / "yunet_n_dynamic.onnx"
PLAIN = {"runtime": "torch", "precision": "fp32"}


class Inpainter(nn.Module):
    """Has a stride, a resize and a norm, so that a band depends on the whole mask."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(4, 16, 5, 2, 2),
            nn.InstanceNorm2d(16, affine=True),
            nn.ReLU(),
            nn.Conv2d(16, 16, 3, padding=2, dilation=2),
            nn.Upsample(scale_factor=2, mode="bilinear"),
            nn.Conv2d(16, 3, 3, padding=1),
            nn.Sigmoid(),
        )

    def forward(self, image, mask, amount: float = 1.0):
        filled = self.layers(torch.cat([image * (1 - mask), mask], 1))
        return image + (filled - image) * mask * amount


class Weighted(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1))


class Mixer(Weighted):
    def forward(self, image: Tensor, guide: Tensor, level: Tensor, mask: Tensor):
        return (image * mask + guide * (1 - mask)) * level * self.gain


class Knobs(Weighted):
    def forward(
        self,
        image,
        level: float,
        steps=0,
        *,
        invert=False,
        channel: Literal["all", "red"] = "all",
        log="/dev/null",
    ):
        image = image * level * self.gain / (1 + steps)
        if steps > 100:
            raise RuntimeError("too many steps")
        image = torch.cat([image[:, :1]] * 3, 1) if channel == "red" else image
        return 1 - image if invert else image


class Styler(Weighted):
    def forward(self, style, content):
        return content * self.gain / 2 + style.mean((2, 3), keepdim=True) / 2


class Several(Weighted):
    def forward(self, image):
        return image.mean((2, 3)), image * self.gain / 2, 1 - image


class Named(Weighted):
    def forward(self, image):
        return {"dark": image * self.gain / 2, "negative": 1 - image}


class Channels(nn.Module):
    """Passes its channels on. A fourth output that has no input is the red channel."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.layer = nn.Conv2d(inputs, outputs, 1, bias=False)
        rows = torch.eye(inputs)[[index % inputs for index in range(outputs)]]
        self.layer.weight = nn.Parameter(rows[..., None, None])

    def forward(self, image):
        return self.layer(image)


def as_class(module, folder, **settings):
    torch.save(module.state_dict(), folder / "net.pt")
    code = f"{__file__}:{type(module).__name__}"
    return pixserve.load(folder / "net.pt", model_file=code, **PLAIN | {"range": "0..1"} | settings)


def exported(module, examples, path):
    """In the format that the path's name says. `examples` are the inputs by name."""
    tensors, module = tuple(examples.values()), module.eval()
    images = [name for name, each in examples.items() if each.ndim == 4 and each.shape[2] > 1]
    if path.suffix == ".onnx":
        axes = {name: {2: "height", 3: "width"} for name in images}
        options = {"input_names": list(examples), "dynamic_axes": axes, "dynamo": False}
        torch.onnx.export(module, tensors, path, **options)
    elif path.suffix == ".xml":
        import openvino

        onnx = exported(module, examples, path.with_suffix(".onnx"))
        openvino.save_model(openvino.Core().read_model(onnx), path, compress_to_fp16=False)
    elif path.suffix == ".pt2":
        free = dict.fromkeys((2, 3), torch.export.Dim.AUTO)
        shapes = [free if name in images else None for name in examples]
        torch.export.save(torch.export.export(module, tensors, dynamic_shapes=shapes), path)
    elif path.stem == "traced":
        torch.jit.trace(module, tensors).save(path)
    else:
        torch.jit.script(module).save(path)
    return path


def ask(model, fields, **headers):
    """The worker's reply to a form, or to a body."""
    fields = fields if isinstance(fields, dict) else {"body": fields}
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return answer(model, [Request(fields, headers)], 2**30)[0]


def blob(height, width):
    """A mask that marks an oval left of the middle."""
    y, x = np.ogrid[:height, :width]
    return np.uint8(255) * (np.hypot(y / height - 0.5, x / width - 0.3) < 0.25)
