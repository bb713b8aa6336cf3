"""The generators' published definitions as plain functions of a state dict with upstream's keys.

They share no code and no structure with handlers/architectures.
"""

import torch
from torch.nn import functional as f


class Reference:
    """The first call invents seeded weights, under the keys that it asks for."""

    def __init__(self, forward, channels=(3, 3), norm="instance", **shape):
        self.weights, self.norm_kind, self.image_statistics = {}, norm, True
        self._forward = lambda image: forward(self, image, channels[1], **shape)
        torch.manual_seed(0)
        side = 2 ** shape.get("depth", 5)
        self(torch.zeros(1, channels[0], side, side))

    def __call__(self, image):
        return self._forward(image)

    def save(self, folder):
        torch.save(self.weights, folder / "net_G.pth")
        return folder / "net_G.pth"

    def _get(self, key, *shape, mean=0.0, spread=0.1):
        if key not in self.weights:
            self.weights[key] = mean + spread * torch.randn(shape)
        return self.weights[key]

    def conv(self, key, x, width, kernel, bias=None, transposed=False, **options):
        sides = (x.shape[1], width) if transposed else (width, x.shape[1])
        spread = 1 / kernel / x.shape[1] ** 0.5
        weight = self._get(f"{key}.weight", *sides, kernel, kernel, spread=spread)
        has_bias = self.norm_kind in {"instance", "old"} if bias is None else bias
        offsets = self._get(f"{key}.bias", width) if has_bias else None
        return (f.conv_transpose2d if transposed else f.conv2d)(x, weight, offsets, **options)

    def norm(self, key, x, gain=None):
        width = x.shape[1]
        if self.norm_kind in {"batch", "old"}:
            running = (
                self._get(f"{key}.running_mean", width),
                self._get(f"{key}.running_var", width, mean=0.7),
            )
        if self.norm_kind != "batch" and not gain:
            return x if self.norm_kind == "none" else f.instance_norm(x)
        affine = self._get(f"{key}.weight", width, mean=gain or 1), self._get(f"{key}.bias", width)
        if gain:
            return f.instance_norm(x, None, None, *affine)
        self.weights[f"{key}.num_batches_tracked"] = torch.tensor(9)
        if self.image_statistics:
            return f.batch_norm(x, None, None, *affine, training=True)
        return f.batch_norm(x, *running, *affine)


def _mirrored(x, by):
    return f.pad(x, [by] * 4, "reflect")


def unet(net, image, outputs, depth=5):
    halve = {"kernel": 4, "stride": 2, "padding": 1}

    def level(key, x, below):
        width, x = x.shape[1], f.leaky_relu(x, 0.2)  # in place upstream, so the skip has it too
        y = net.conv(f"{key}.1", x, min(2 * width, 16), **halve)
        if below:
            y = level(f"{key}.3.model", net.norm(f"{key}.2", y), below - 1)
        up = 5 if below else 3
        y = net.conv(f"{key}.{up}", y.relu(), width, transposed=True, **halve)
        return torch.cat([x, net.norm(f"{key}.{up + 1}", y)], 1)

    x = level("model.model.1.model", net.conv("model.model.0", image, 4, **halve), depth - 2)
    return net.conv("model.model.3", x.relu(), outputs, bias=True, transposed=True, **halve).tanh()


def resnet(net, image, outputs, blocks=2, dropout=False, reflect=True):
    def unit(key, index, x, width, kernel=3, **options):
        return net.norm(
            f"{key}.{index + 1}", net.conv(f"{key}.{index}", x, width, kernel, **options)
        )

    def half_block(key, index, x):
        return unit(key, index, _mirrored(x, int(reflect)), 16, padding=int(not reflect))

    x = unit("model", 1, _mirrored(image, 3), 4, 7).relu()
    x = unit("model", 4, x, 8, stride=2, padding=1).relu()
    x = unit("model", 7, x, 16, stride=2, padding=1).relu()
    first, second = (1, 5) if reflect else (0, 3)
    for key in (f"model.{10 + block}.conv_block" for block in range(blocks)):
        x = x + half_block(key, second + dropout, half_block(key, first, x).relu())
    double = {"transposed": True, "stride": 2, "padding": 1, "output_padding": 1}
    x = unit("model", 10 + blocks, x, 8, **double).relu()
    x = unit("model", 13 + blocks, x, 4, **double).relu()
    return net.conv(f"model.{17 + blocks}", _mirrored(x, 3), outputs, 7, bias=True).tanh()


def style(net, image, outputs):
    def conv(key, x, width, kernel=3, stride=1):
        return net.conv(f"{key}.conv2d", _mirrored(x, kernel // 2), width, kernel, stride=stride)

    x = net.norm("in1", conv("conv1", image, 4, 9), 1).relu()
    x = net.norm("in2", conv("conv2", x, 8, stride=2), 1).relu()
    x = net.norm("in3", conv("conv3", x, 16, stride=2), 1).relu()
    for key in (f"res{number}" for number in range(1, 6)):
        y = net.norm(f"{key}.in1", conv(f"{key}.conv1", x, 16), 1).relu()
        x = x + net.norm(f"{key}.in2", conv(f"{key}.conv2", y, 16), 1)
    x = net.norm("in4", conv("deconv1", f.interpolate(x, scale_factor=2), 8), 1).relu()
    x = net.norm("in5", conv("deconv2", f.interpolate(x, scale_factor=2), 4), 150).relu()
    return conv("deconv3", x, outputs, 9)
