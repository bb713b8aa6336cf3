"""Every architecture of spandrel on a CUDA GPU, against spandrel's own results on the CPU."""

import pytest
import torch

import pixserve
from pixserve.handlers.loading.binding import UNBOUND
from tests.architectures.spandrel_zoo import ARGUMENTS, picture_of, save, spandrels_own
from tests.support import decibels, photo, result_for

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")


@pytest.mark.parametrize("key", ARGUMENTS)
def test_whole_and_in_bands(key, tmp_path):
    path = save(key, tmp_path)
    pixels = photo(512, 512) if key == "GFPGAN" else photo(101, 130)
    own = spandrels_own(path)
    expected = picture_of(own, pixels)
    least = min(45, decibels(picture_of(own, pixels), expected) - 3)  # two of them add noise
    model = pixserve.load(path, device="cuda", threads=2)
    for _ in range(3):
        result = result_for(model, pixels)
        assert result.notes["Runtime"] == model.choice.target.label
        assert result.notes["Fit"] in {"whole", "bands"}
        assert decibels(result.rgb, expected) >= least
    if model.describe()["large_images"] == "exact bands":
        executable, size = model.choice.executable, model.network.traits.padded(*pixels.shape[:2])
        model.memory_bytes = executable.footprint.whole_bytes(size, UNBOUND, executable.runtime)
        result = result_for(model, pixels)
        assert result.notes["Fit"] == "bands" and decibels(result.rgb, expected) >= least
