"""Zero-DCE (Guo et al., 2020), which brightens dark photos. Its second output is the picture.

pixserve serve Epoch99.pth --model-file examples/zero_dce.py
"""

import torch
from torch import Tensor, nn


class ZeroDce(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = [(3, 32), (32, 32), (32, 32), (32, 32), (64, 32), (64, 32), (64, 24)]
        for number, (inputs, outputs) in enumerate(widths, 1):
            self.add_module(f"e_conv{number}", nn.Conv2d(inputs, outputs, 3, padding=1))

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the picture after four curves, the picture after all eight, and the curves."""
        *layers, last = self.children()
        features, skips = image, []
        for layer in layers[:3]:
            skips.append(features := layer(features).relu())
        features = layers[3](features).relu()
        for layer in layers[4:]:
            features = layer(torch.cat([skips.pop(), features], 1)).relu()
        curves = last(torch.cat([skips.pop(), features], 1)).tanh()
        pictures = [image]
        for curve in curves.split(3, 1):
            pictures.append(pictures[-1] + curve * (pictures[-1] ** 2 - pictures[-1]))
        return pictures[4], pictures[8], curves
