"""Networks whose shapes Hypothesis draws."""

import torch
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from tests.networks import Windowed, conv


def windowed(draw):
    numbers = [draw(st.integers(*span)) for span in [(2, 5), (1, 3), (2, 18), (0, 3)]]
    return Windowed(*numbers, *(draw(st.booleans()) for _ in range(3)))


class Patchwise(nn.Module):
    """Convolutions that see each patch as an image of its own, and linear attention within it."""

    def __init__(self, draw):
        super().__init__()
        self.side, self.heads, depth = (draw(st.integers(*n)) for n in [(2, 6), (1, 3), (2, 18)])
        width, self.is_mirrored = self.heads * depth, draw(st.booleans())
        kernel = draw(st.sampled_from([1, 3, 5, (1, 3)]))
        dilation, groups = draw(st.integers(1, 2)), draw(st.sampled_from([1, width]))
        self.first, self.qkv = nn.Conv2d(3, width, 1), nn.Conv2d(width, 3 * width, 1)
        self.local = nn.Conv2d(width, width, kernel, 1, "same", dilation, groups)

    def forward(self, image):
        features, side = self.first(image), self.side
        cut = features.view(-1, image.shape[2] // side, side, image.shape[3] // side, side)
        cut = cut.permute(1, 3, 0, 2, 4)
        patches = self.local(cut.flatten(0, 1))
        three = self.qkv(patches).view(len(patches), 3, self.heads, -1, side**2)
        queries, keys, values = three.unbind(1)
        if self.is_mirrored:
            mixed = (queries.mT * 0.3 @ (keys.mT.softmax(-2).mT @ values.mT)).mT
        else:
            mixed = values @ keys.softmax(-1).mT @ (queries + 0.3)
        return (mixed.reshape(cut.shape) + cut).permute(2, 0, 3, 1, 4).reshape(features.shape)


class AmongChannels(nn.Module):
    """Attention whose tokens are the channels of the whole picture, as in Restormer."""

    def __init__(self, draw):
        super().__init__()
        self.heads, depth, self.side = draw(st.integers(1, 4)), draw(st.integers(2, 36)), 2
        self.normalises, has_bias = draw(st.booleans()), draw(st.booleans())
        self.qkv, self.last = conv(3, 3 * self.heads * depth), conv(self.heads * depth, 3, 1)
        self.temperature = torch.rand(self.heads, 1, 1) * (9 if self.normalises else 0.1)
        self.bias = torch.randn(self.heads, depth, depth) if has_bias else None

    def forward(self, image):
        queries, keys, values = (
            each.reshape(1, self.heads, -1, image[0, 0].numel())
            for each in self.qkv(image).chunk(3, 1)
        )
        if self.normalises:
            queries, keys = (functional.normalize(each, dim=-1) for each in (queries, keys))
        scores = queries @ keys.mT * self.temperature
        weights = (scores if self.bias is None else scores + self.bias).softmax(-1)
        return self.last((weights @ values).view(1, -1, *image.shape[2:]))


class Tangle(nn.Module):
    """A random graph, in which any layer may read any earlier ones."""

    def __init__(self, draw):
        super().__init__()
        self.layers, self.steps, widths = nn.ModuleList(), [], [3]
        for _ in range(draw(st.integers(1, 9))):
            picks = [len(widths) - draw(st.integers(1, len(widths))) for _ in range(2)]
            made = self.choices(widths[picks[0]], draw(st.integers(1, 40)))
            self.steps.append((draw(st.sampled_from(made))(), picks))
            if isinstance(self.steps[-1][0], nn.Module):
                self.layers.append(self.steps[-1][0])
            widths.append(self.forward(torch.rand(1, 3, 5, 5)).shape[1])

    @staticmethod
    def choices(inputs, outputs):
        vector, first = torch.randn(inputs, 1, 1), outputs % inputs

        def alike(function):
            count = lambda x, y: min(x.shape[1], y.shape[1])  # noqa: E731
            return lambda x, y: function(x[:, -count(x, y) :], y[:, : count(x, y)])

        def by_hand(x, _):
            centred = x - x.mean(1, keepdim=True)
            return centred / (centred.pow(2).mean(1, keepdim=True) + 0.1).sqrt() * vector + 0.3

        def pooled(x, _):
            small = functional.adaptive_max_pool2d(x, (x.shape[2] // 2, x.shape[3] // 3))
            return functional.interpolate(
                small, x.shape[2:], mode=["nearest", "bilinear"][first % 2]
            )

        functions = [
            lambda x, y: torch.cat([x, y], 1),
            lambda x, y: x[:, first:],
            *map(alike, (torch.add, torch.sub, torch.mul, torch.maximum)),
            lambda x, y: x * y[:, -1:].sigmoid(),
            lambda x, y: y[:, :1] - x,
            lambda x, y: x / (y.abs().mean(1, keepdim=True) + 1),
            lambda x, y: (0.5 - x) * vector,
            lambda x, y: x * x.mean((2, 3), keepdim=True).sigmoid(),
            lambda x, y: x * (1 + torch.erf(x / 2**0.5)) * 0.5,
            lambda x, y: x.clamp(-0.3, 0.4).sin(),
            lambda x, y: x / (x.var(1, keepdim=True, correction=0) + 1).sqrt(),
            by_hand,
            pooled,
        ]
        shuffled = [conv(inputs, 4 * outputs), nn.PixelShuffle(2), conv(outputs, 17, stride=2)]
        return [
            lambda: conv(inputs, outputs),
            lambda: conv(inputs, outputs, 1, bias=first % 2 == 0),
            lambda: conv(inputs, inputs, 3 + first % 2 * 2, groups=inputs),
            lambda: conv(inputs, 2 * inputs, groups=inputs),
            lambda: nn.Sequential(*shuffled),
            lambda: nn.GroupNorm(1, inputs, eps=0.01),
            lambda: nn.MaxPool2d(3, 1, 1),
            lambda: nn.PReLU(inputs),
            nn.SiLU,
            *(lambda function=function: function for function in functions),
        ]

    def forward(self, image):
        made = [image]
        for step, picks in self.steps:
            inputs = [made[pick] for pick in picks]
            made.append(step(inputs[0]) if isinstance(step, nn.Module) else step(*inputs))
        return made[-1]


class BrokenTangle(Tangle):
    """Some of its layers cannot be followed by rows."""

    @staticmethod
    def choices(inputs, outputs):
        functions = [
            lambda x, y: x.flip(2),
            lambda x, y: x + y[:, :1].roll(2, 3),
            lambda x, y: x * y.amax((1, 2, 3)).tanh(),
            lambda x, y: x.flatten(2).softmax(2).view_as(x),
            lambda x, y: (x.mT + y[:, -1:].mT.cumsum(3).tanh()).mT,
        ]
        return [
            *(lambda each=each: each for each in functions * 3),
            *Tangle.choices(inputs, outputs),
        ]
