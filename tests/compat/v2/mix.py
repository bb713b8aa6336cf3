import torch


class Mix(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(1))

    def forward(self, image, other):
        return (image + other) * self.gain / 2
