"""Networks that write into views, as PLKSR and Real-CUGAN do, are exact in bands or say not."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pixserve.handlers.compiler.graph import Unsupported
from tests.core.running import program_of
from tests.core.test_bands import assert_same

CHANNELS = st.sampled_from([slice(0, 1), slice(1, 2), slice(1, None), slice(None, -1), slice(3)])


@given(st.lists(st.tuples(CHANNELS, st.booleans()), min_size=1, max_size=4))
@example([(slice(0, 1), False), (slice(1, None), False), (slice(0, 1), False)])
@settings(max_examples=40)
def test_writing_into_some_channels_is_exact(writes):
    def forward(image):
        image = image * 1
        for channels, adds in writes:
            blurred = torch.nn.functional.avg_pool2d(image[:, channels], 3, 1, 1)
            if adds:
                image[:, channels] += blurred
            else:
                image[:, channels] = blurred
        return image

    assert_same(forward, torch.randn(1, 3, 12, 7), rows=4)


def test_writing_into_a_crop_is_exact_if_only_the_crop_is_used():
    assert_same(lambda x: (x * 1)[:, :, 1:, :-1].add_(3), torch.randn(1, 3, 12, 7), rows=4)


@pytest.mark.parametrize("write", [lambda x: x.mul_(2), lambda x: x[:, 1:].mul_(2)])
def test_a_view_that_was_changed_behind_its_back_is_not_passed_off_as_exact(write):
    def forward(image):
        view = image[:, :2]
        write(image)
        return view + 1

    with pytest.raises(Unsupported, match="overwrites"):
        program_of(forward, 8, 8)
