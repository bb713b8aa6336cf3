"""Convolutions whose weights differ from pixel to pixel."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from pixserve.handlers.compiler.graph import Op
from tests.core import test_bands, test_breaks
from tests.networks import conv

SIDES = st.sampled_from([1, 3, 5])
COUNTS = st.integers(1, 4)


def network(groups, inputs, outputs, kernel, change=lambda weights, patches: (weights, patches)):
    torch.manual_seed(0)
    length, padding = inputs * kernel[0] * kernel[1], [side // 2 for side in kernel]
    first, mixing, last = conv(3, groups * inputs), conv(3, 5), conv(groups * outputs, 3)
    bases = torch.randn(1, 5, groups * outputs * length)

    def forward(image):
        weights = mixing(image).flatten(2).mT @ bases
        patches = functional.unfold(first(image), kernel, padding=padding)
        weights, patches = change(
            weights.reshape(1, -1, groups, outputs, length),
            patches.reshape(1, groups, length, -1).permute(0, 3, 1, 2)[..., None],
        )
        return last((weights @ patches).flatten(2).mT.reshape(1, -1, *image.shape[2:]))

    return forward


@given(COUNTS, COUNTS, COUNTS, st.tuples(SIDES, SIDES), st.integers(2, 12), st.integers(1, 9))
def test_they_run_in_bands_on_torch_and_on_the_kernels(groups, inputs, outputs, kernel, side, rows):
    forward, image = network(groups, inputs, outputs, kernel), torch.rand(1, 3, side, 7)
    test_bands.assert_same(forward, image, rows)
    assert test_breaks.assert_same(forward, image, rows).left_to_torch == []


@pytest.mark.parametrize(
    "change",
    [
        lambda weights, patches: (weights.reshape(1, 36, 2, 18, 2).mT, patches),
        lambda weights, patches: (weights.transpose(2, 3), patches),
        lambda weights, patches: (weights, patches.reshape(1, 36, 18, 2, 1).transpose(2, 3)),
        lambda weights, patches: (
            weights,
            patches.unflatten(1, (6, 6)).transpose(1, 2).flatten(1, 2),
        ),
        lambda weights, patches: (weights[:, :, :1], patches),
        lambda weights, patches: (weights, patches.relu()),
        lambda weights, patches: (weights.flip(1), patches),
    ],
)
def test_products_that_only_look_like_one_still_come_out_right(change):
    planned = test_breaks.assert_same(network(2, 2, 2, (3, 3), change), torch.rand(1, 3, 6, 6), 2)
    assert any(node.op is Op.UNFOLD for node in planned.graph.nodes)
