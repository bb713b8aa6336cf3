"""Small networks of each kind, whose right answers can be worked out."""

import io

import numpy as np
import onnx
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

import pixserve
from tests.formats.graphs import graph
from tests.signatures.networks import exported
from tests.viewer import DATA

WEIGHTS, PHOTOS = DATA / "weights", DATA / "images/photos"
COLOURS = ["red", "green, lime", "blue"]


class Does(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.gain = function, nn.Parameter(torch.ones(1))

    def forward(self, x):
        return self.function(x * self.gain)


def file_of(folder, function, name="m.onnx", channels=3):
    return exported(Does(function), {"x": torch.rand(1, channels, 32, 32)}, folder / name)


def load(folder, function, name="m.onnx", **settings):
    settings = {"input_size": "32x32", "range": "0..1"} | settings
    return pixserve.load(file_of(folder, function, name), **settings)


def scores(x):
    """Each pixel's class is its strongest colour."""
    return functional.avg_pool2d(x, 2)


def flag(height=60, width=90):
    """Red, green and blue stripes, and the class of each pixel."""
    classes = np.repeat(np.arange(width)[None] * 3 // width, height, 0)
    return np.uint8(np.eye(3)[classes] * 200 + 20), classes


def opened(content):
    return Image.open(io.BytesIO(content))


def constant(path, outputs, metadata=None):
    """It takes a 64×64 photo, and always gives these."""
    nodes = [("ReduceMean", "x", "mean", {"keepdims": 0}), ("Mul", "mean zero", "none")]
    nodes += [("Add", f"{name}_ none", name) for name in outputs]
    values = {f"{k}_": np.float32(v) for k, v in outputs.items()} | {"zero": np.float32(0)}
    specs = {name: ("float32", np.shape(value)) for name, value in outputs.items()}
    model = onnx.load(graph(path, nodes, {"x": ("float32", [1, 3, 64, 64])}, specs, values))
    onnx.helper.set_model_props(model, metadata or {})
    onnx.save(model, path)
    return path


def yolo(path, rows, **more):
    """Each row has a centre, a width, a height, and the scores of a cat and of a dog."""
    said = {"task": "detect", "names": "{0: 'cat', 1: 'dog'}", "imgsz": "[64, 64]"} | more
    return constant(path, {"output0": np.transpose(rows)[None]}, said)
