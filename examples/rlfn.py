"""Bring your own class: RLFN (Kong et al., 2022), a ×4 upscaler that works on 0..255.

    pixserve serve rlfn_x4.pth --model-file examples/rlfn.py

Nothing here knows of pixserve. It finds the class that the weights fit, and finds the scale, the
smallest size and the value range by running it. The weights are at github.com/bytedance/RLFN.
"""

from torch import Tensor, nn
from torch.nn import functional


def conv3x3(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


class SpatialGate(nn.Module):
    """Weighs each pixel by a coarse view of its surroundings."""

    def __init__(self, width: int, narrow: int = 16) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(width, narrow, 1)
        self.conv_f = nn.Conv2d(narrow, narrow, 1)
        self.conv2 = nn.Conv2d(narrow, narrow, 3, stride=2)
        self.conv3 = conv3x3(narrow, narrow)
        self.conv4 = nn.Conv2d(narrow, width, 1)

    def forward(self, features: Tensor) -> Tensor:
        fine = self.conv1(features)
        coarse = self.conv3(functional.max_pool2d(self.conv2(fine), 7, 3))
        coarse = functional.interpolate(coarse, fine.shape[2:], mode="bilinear")
        return features * self.conv4(coarse + self.conv_f(fine)).sigmoid()


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.c1_r, self.c2_r, self.c3_r = (conv3x3(width, width) for _ in range(3))
        self.c5 = nn.Conv2d(width, width, 1)
        self.esa = SpatialGate(width)

    def forward(self, features: Tensor) -> Tensor:
        refined = features
        for layer in (self.c1_r, self.c2_r, self.c3_r):
            refined = functional.leaky_relu(layer(refined), 0.05)
        return self.esa(self.c5(refined + features))


class RLFN(nn.Module):
    def __init__(self, width: int = 52, scale: int = 4) -> None:
        super().__init__()
        self.conv_1 = conv3x3(3, width)
        for number in range(1, 7):
            self.add_module(f"block_{number}", Block(width))
        self.conv_2 = conv3x3(width, width)
        self.upsampler = nn.Sequential(conv3x3(width, 3 * scale**2), nn.PixelShuffle(scale))

    def forward(self, image: Tensor) -> Tensor:
        features = shallow = self.conv_1(image)
        for number in range(1, 7):
            features = getattr(self, f"block_{number}")(features)
        return self.upsampler(self.conv_2(features) + shallow)
