"""Tracing turns some sizes into constants, in a user's file and in our own ONNX export."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import pixserve
from tests.formats.test_lifting import BAKED, LIFTED, PLAIN, Stack
from tests.support import by_hand, decibels, photo

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", [*LIFTED, *BAKED])
@torch.no_grad()
def test_a_trace_keeps_its_size_or_is_right_at_others(name, tmp_path):
    original = Stack([name], live=name in LIFTED).eval()
    torch.jit.trace(original, torch.rand(1, 3, 64, 64)).save(tmp_path / "m.pt")
    model = pixserve.load(tmp_path / "m.pt", **PLAIN)
    assert model.network.traits.fixed_size == (None if name in LIFTED else (64, 64))
    if name in LIFTED:
        assert decibels(model(photo(96, 160)), by_hand(original, photo(96, 160))) > 60


def test_a_trace_whose_table_fits_some_other_sizes_by_luck_keeps_its_size(tmp_path):
    class Masked(nn.Conv2d):
        """As a Swin's mask does, its table is repeated over any multiple of the traced area."""

        def forward(self, image):
            table = torch.linspace(0, 1, int(image.shape[2]) * int(image.shape[3]))
            return (super().forward(image).view(1, 3, -1, len(table)) * table).view(image.shape)

    torch.jit.trace(Masked(3, 3, 1), torch.rand(1, 3, 64, 64)).save(tmp_path / "m.pt")
    assert pixserve.load(tmp_path / "m.pt", **PLAIN).network.traits.fixed_size == (64, 64)


class Shrinking(nn.Module):
    """0.7 of 90 is 62 in torch, and 63 in ONNX."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, image):
        small = functional.interpolate(image * self.gain, scale_factor=0.7)
        return functional.interpolate(small, image.shape[2:], mode="bilinear")


class Measuring(Shrinking):
    def forward(self, image):
        return image * self.gain / (2 if len(image[0, 0]) > 160 else 1)


@pytest.mark.parametrize("build", [Shrinking, Measuring])
def test_our_export_is_right_at_sizes_that_were_not_checked(build, tmp_path):
    torch.save(build().state_dict(), tmp_path / "m.pt")
    settings = PLAIN | {"runtime": "onnxruntime", "model_file": f"{__file__}:{build.__name__}"}
    model, pixels = pixserve.load(tmp_path / "m.pt", **settings), photo(170, 90)
    assert decibels(model(pixels), by_hand(build(), pixels)) > 50
