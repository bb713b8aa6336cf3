"""Small networks that see time, in the shapes that well-known ones have."""

import torch
from torch import nn
from torch.nn import functional


def convolution(taken, made, stride=1):
    return nn.Conv2d(taken, made, 3, stride, 1)


def resized(maps, factor):
    return functional.interpolate(maps, scale_factor=factor, mode="bilinear")


def warped(image, flow):
    height, width = image.shape[2:]
    across = (torch.arange(width).to(flow) + 0.5 + flow[:, 0]) / width
    down = (torch.arange(height).to(flow)[:, None] + 0.5 + flow[:, 1]) / height
    grid = torch.stack([across, down], 3) * 2 - 1
    return functional.grid_sample(image, grid, padding_mode="border", align_corners=False)


class Rife(nn.Module):
    """Flows from coarse to fine, two warps and a mask. Its sides are multiples of 32."""

    def __init__(self, width=16):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(
                *(convolution(7, width, 2), nn.PReLU(width), convolution(width, width, 2)),
                *(nn.PReLU(width), convolution(width, width), nn.PReLU(width)),
                *(nn.ConvTranspose2d(width, 20, 4, 2, 1), nn.PixelShuffle(2)),
            )
            for _ in range(3)
        )

    def forward(self, img0, img1, timestep):
        time, first, second, found = img0[:, :1] * 0 + timestep, img0, img1, 0
        for block, scale in zip(self.blocks, (8, 2, 1), strict=True):
            small = resized(torch.cat([first, second, time], 1), 1 / scale)
            found = found + resized(block(small), scale) * scale
            first, second = warped(img0, found[:, :2]), warped(img1, found[:, 2:4])
        share = torch.sigmoid(found[:, 4:] + 4 * time - 2)
        return first * (1 - share) + second * share


class StackedRife(Rife):
    def forward(self, x):
        return super().forward(x[:, :3], x[:, 3:6], x[:, 6:])


class Fade(nn.Module):
    """Its result shows which frames and which time it got."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, pair, timestep=0.5):
        return (pair[:, :3] * (1 - timestep) + pair[:, 3:] * timestep) * self.gain


class Gru(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gates, self.fresh = convolution(2 * width, 2 * width), convolution(2 * width, width)

    def forward(self, maps, hidden):
        hidden = torch.zeros_like(maps) if hidden is None else hidden.expand_as(maps)
        reset, update = self.gates(torch.cat([maps, hidden], 1)).sigmoid().chunk(2, 1)
        fresh = (4 * self.fresh(torch.cat([maps, reset * hidden], 1))).tanh()
        return (1 - update) * hidden + update * fresh


class Rvm(nn.Module):
    """Four states of falling size, which start as None, and come back after `fgr` and `pha`."""

    def __init__(self, width=8):
        super().__init__()
        self.down = nn.ModuleList(convolution(n, width, 2) for n in (3, width, width, width))
        self.grus = nn.ModuleList(Gru(width) for _ in range(4))
        self.last = convolution(width, 4)

    def forward(self, src, r1=None, r2=None, r3=None, r4=None, downsample_ratio: float = 1):
        maps, states = [src if downsample_ratio == 1 else resized(src, downsample_ratio)], []
        for layer in self.down:
            maps.append(layer(maps[-1]).relu())
        features = maps[-1]
        for gru, skip, hidden in zip(self.grus, maps[:0:-1], (r4, r3, r2, r1), strict=True):
            features = gru(functional.interpolate(features, skip.shape[2:]) + skip, hidden)
            states.insert(0, features)
        made = self.last(functional.interpolate(features, src.shape[2:], mode="bilinear"))
        return [(src + made[:, :3] / 4).clamp(0, 1), (3 * made[:, 3:]).sigmoid(), *states]


class Carry(nn.Module):
    """Its state has no default, and half the frame's size."""

    def __init__(self):
        super().__init__()
        self.first, self.mix, self.last = (
            convolution(3, 6, 2),
            convolution(11, 5),
            convolution(5, 3),
        )

    def forward(self, x, h):
        h = (3 * self.mix(torch.cat([self.first(x), h], 1))).tanh()
        return h, x + resized(self.last(h), 2)


class Window(nn.Module):
    """Weighs each frame differently, so that any wrong one shows."""

    def __init__(self, layout="channels", count=3):
        super().__init__()
        self.layout, self.blur = layout, convolution(3, 3)
        self.shares = nn.Parameter(torch.arange(1.0, count + 1) / sum(range(count + 1)))

    def forward(self, frames):
        apart = {
            "channels": lambda: frames.split(3, 1),
            "time": lambda: frames.unbind(1),
            "colours, then time": lambda: frames.unbind(2),
        }[self.layout]()
        mixed = sum(share * frame for share, frame in zip(self.shares, apart, strict=True))
        return mixed + self.blur(mixed) / 20
