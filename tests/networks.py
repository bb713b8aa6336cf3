"""Small networks in the shapes that users bring."""

import torch
from torch import nn
from torch.nn import functional


def conv(inputs, outputs, kernel=3, **options):
    return nn.Conv2d(inputs, outputs, kernel, **{"padding": kernel // 2, **options})


class Identity(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, image):
        return image * self.gain


class TimesFour(Identity):
    def forward(self, image):
        """Noisy enough that PNG cannot shrink it."""
        large = functional.interpolate(image * self.gain, scale_factor=4, mode="bicubic")
        return (large * 37).remainder(1)


class Style(nn.Module):
    """The fast-neural-style layout: InstanceNorm, residual blocks, nearest upsampling."""

    def __init__(self, width=8):
        super().__init__()

        def unit(inputs, outputs, kernel=3, stride=1):
            layer = conv(inputs, outputs, kernel, stride=stride, padding_mode="reflect")
            return [layer, nn.InstanceNorm2d(outputs, affine=True), nn.ReLU(inplace=True)]

        wide = 4 * width
        self.down = nn.Sequential(
            *unit(3, width, 9), *unit(width, 2 * width, stride=2), *unit(2 * width, wide, stride=2)
        )
        self.blocks = nn.ModuleList(
            nn.Sequential(*unit(wide, wide), *unit(wide, wide)[:2]) for _ in range(3)
        )
        self.up = nn.Sequential(
            nn.Upsample(scale_factor=2),
            *unit(wide, 2 * width),
            nn.Upsample(scale_factor=2),
            *unit(2 * width, width),
            conv(width, 3, 9, padding_mode="reflect"),
        )

    def forward(self, image):
        features = self.down(image)
        for block in self.blocks:
            features = features + block(features)
        return self.up(features) * 0.4 + 0.5


class UNet(nn.Module):
    """Skips by concatenation, BatchNorm, pooling, transposed convolutions. Multiples of 8."""

    def __init__(self):
        super().__init__()
        self.first, self.second = conv(3, 8, 4, stride=2, padding=1), conv(8, 12)
        self.norm = nn.BatchNorm2d(12)
        self.norm.running_mean.normal_(0, 0.1)
        self.norm.running_var.uniform_(0.1, 0.5)
        self.middle = conv(12, 12, dilation=2, padding=2)
        self.up = nn.ConvTranspose2d(12, 8, 3, 2, 1, output_padding=1)
        self.last = nn.ConvTranspose2d(16, 3, 4, 2, 1)
        self.dropout = nn.Dropout()

    def forward(self, image):
        half = functional.leaky_relu(self.first(image), 0.2)
        quarter = self.norm(self.second(functional.max_pool2d(half, 2))).relu_()
        eighth = self.dropout(self.middle(functional.avg_pool2d(quarter, 3, 2, 1)))
        quarter += functional.interpolate(eighth, scale_factor=2, mode="bicubic")
        return torch.sigmoid(3 * self.last(torch.cat([self.up(quarter), half], 1)))


class Gated(nn.Module):
    """Channel attention, a hand-written norm, channel splits, shuffles and a coordinate grid."""

    def __init__(self):
        super().__init__()
        self.first, self.excite = conv(13, 16), conv(16, 16, 1)
        self.depthwise, self.last = conv(8, 8, 5, groups=8), conv(8, 48)
        self.norm = nn.GroupNorm(4, 16)

    def forward(self, image):
        packed = functional.pixel_unshuffle(image[:, [2, 1, 0]], 2)
        height, width = packed.shape[2:]
        ramp = torch.linspace(0, 1, height, device=image.device)[:, None].expand(1, 1, -1, width)
        features = functional.gelu(self.norm(self.first(torch.cat([packed, ramp], 1))))
        features = features * self.excite(functional.adaptive_avg_pool2d(features, 1)).sigmoid()
        centred = features - features.mean((2, 3), keepdim=True)
        left, right = (centred / (features.std((2, 3), keepdim=True) + 0.1)).chunk(2, 1)
        features = self.depthwise(left) * right.softmax(1)
        features = functional.pad(features, (2, 1, 3, 0), "replicate")[:, :, 1:-2, 1:-2]
        return functional.pixel_shuffle(self.last(features), 4) * 3 + 0.5


class Attention(nn.Module):
    """Every pixel attends to every other, so no band can be exact."""

    def __init__(self):
        super().__init__()
        self.embed, self.last = conv(3, 8, 4, stride=4, padding=0), conv(8, 3)

    def forward(self, image):
        features = self.embed(image)
        tokens = features.flatten(2).transpose(1, 2)
        mixed = (tokens @ tokens.transpose(1, 2)).softmax(-1) @ tokens
        features = features + mixed.transpose(1, 2).reshape(features.shape)
        return image + 0.1 * functional.interpolate(self.last(features), scale_factor=4)


class UsesView(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = conv(3, 3)

    def forward(self, image):
        return self.layer(image).view(len(image), -1).view(image.shape) * 0.2 + image


class Baked(nn.Module):
    """Has its size built in, as a traced model with Python integers does."""

    def __init__(self):
        super().__init__()
        self.layer = conv(3, 3)

    def forward(self, image):
        return functional.interpolate(image + 0.05 * self.layer(image), size=(96, 160))


class Windowed(nn.Module):
    """A transformer block. Its tokens are a window's pixels, a grid's, or a head's channels."""

    def __init__(
        self, side=4, heads=2, depth=10, shift=2, grid=False, by_channel=False, cosine=False
    ):
        super().__init__()
        self.side, self.heads, self.grid, self.cosine = side, heads, grid, cosine
        self.by_channel, self.shift = by_channel, 0 if grid or by_channel else shift % side
        width, tokens = heads * depth, depth if by_channel else side**2
        self.first, self.last, self.norm = conv(3, width), conv(width, 3), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.bias = nn.Parameter(torch.randn(heads, tokens, tokens))
        self.heat = nn.Parameter(torch.rand(heads, 1, 1) + 0.5)

    def grouped(self, pixels):
        """1×H×W×C to group × pixel × C."""
        _, height, width, channels = pixels.shape
        if self.grid:
            cut = pixels.reshape(self.side, height // self.side, self.side, -1, channels)
            return cut.permute(1, 3, 0, 2, 4).reshape(-1, self.side**2, channels)
        cut = pixels.reshape(-1, self.side, width // self.side, self.side, channels)
        return cut.transpose(1, 2).reshape(-1, self.side**2, channels)

    def forward(self, image):
        features = self.first(image).permute(0, 2, 3, 1)
        _, height, width, channels = features.shape
        rolled = self.norm(features).roll((-self.shift, -self.shift), (1, 2))
        three = self.qkv(self.grouped(rolled)).unflatten(2, (3, self.heads, -1))
        order = (2, 0, 3, 4, 1) if self.by_channel else (2, 0, 3, 1, 4)
        queries, keys, values = three.permute(order).unbind(0)
        if self.cosine:
            queries, keys = (functional.normalize(t, dim=-1) for t in (queries, keys))
        scores = queries @ keys.transpose(-2, -1) * self.heat + self.bias
        if self.shift:
            wrapped = (torch.arange(height) >= height - self.shift).float()
            sides = self.grouped(wrapped.view(1, -1, 1, 1).expand(1, -1, width, 1))
            scores = scores + (sides != sides.transpose(1, 2))[:, None] * -100.0
        mixed = scores.softmax(-1) @ values
        mixed = mixed.permute(0, 3, 1, 2) if self.by_channel else mixed.transpose(1, 2)
        mixed = mixed.reshape(height // self.side, -1, self.side, self.side, channels)
        mixed = mixed.permute(2, 0, 3, 1, 4) if self.grid else mixed.transpose(1, 2)
        mixed = self.mix(mixed.reshape(features.shape)).roll((self.shift, self.shift), (1, 2))
        return self.last((features + functional.gelu(mixed)).permute(0, 3, 1, 2))
