from pathlib import Path

import torch


class Dim(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(1))
        self.more = float(Path(__file__).with_name("gain.txt").read_text())

    def forward(self, image, amount=1.0):
        return image * self.gain * self.more * amount
