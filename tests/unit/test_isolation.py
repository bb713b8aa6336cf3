"""No request runs while another is inside the user's code, or between two of its hooks."""

import numpy as np
import pytest

from pixserve.handlers import Picture
from pixserve.handlers.core.model import Call, Control
from pixserve.handlers.worker.handler import Handler
from tests.support import decibels, noise, one_weight_model, quickly

LAYERS = "KEPT, LAYER = {}, torch.nn.Identity()"
OPAQUE = "float(image.max())"
"""Reading a value keeps a network in plain torch."""


def network(folder, body, top=LAYERS, **settings):
    weights, code = one_weight_model(folder, body, top)
    return quickly(weights, model_file=code, range="0..1", **settings)


def run(model, pictures, control):
    calls = [Call({"image": Picture(pixels)}) for pixels in pictures]
    outcomes = dict(model.run(calls, control))
    return [outcomes[call]["image"].rgb for call in calls]


def disturbed(model, pixels, **options):
    """Its result, if another caller's photo runs at every pause; and the number of those."""
    others = []
    control = Control(
        give_way=lambda: others.append(run(model, [noise(24, 24, 1)], Control())), **options
    )
    return run(model, [pixels], control)[0], len(others)


def with_hooks(model, **hooks):
    model.attach(handler := type("Own", (Handler,), hooks)())
    return handler._pauses


@pytest.mark.parametrize("place", ['KEPT["skip"]', "Net.skip", "self.__dict__[0]", "torch.kept"])
def test_a_network_may_keep_its_features_anywhere(tmp_path, place):
    body = f"""
        {place} = LAYER(image)
        {OPAQUE}
        size = LAYER(image).shape[2:]
        return torch.nn.functional.interpolate({place}, size)
    """
    result, pauses = disturbed(network(tmp_path, body), mine := noise(60, 80))
    assert np.array_equal(result, mine) and pauses


def test_a_plan_does_not_depend_on_a_tensor_that_the_network_overwrites(tmp_path):
    body = "FLOOR.fill_(0.2 * (image.shape[3] < 30))\nreturn torch.maximum(image, FLOOR)"
    model = network(tmp_path, body, "FLOOR = torch.ones(1)", memory_mb=16)
    assert decibels(disturbed(model, mine := noise(900, 900))[0], mine) > 90


def test_a_network_that_masks_its_weights_in_place_still_gets_the_kernels(tmp_path):
    model = network(tmp_path, "return image * self.gain.data.mul_(1)", runtime="native")
    assert decibels(model(mine := noise(40, 40)), mine) > 90


def test_hooks_that_share_state_see_one_picture_at_a_time():
    def preprocess(self, picture):
        self.original = picture
        return picture

    model = quickly(batch_size=4, runtime="native")
    pauses = with_hooks(model, preprocess=preprocess, postprocess=lambda self, _: self.original)
    photos = [noise(32, 32, seed) for seed in range(3)]
    assert np.array_equal(run(model, photos, Control(pauses=pauses)), photos)
    assert np.array_equal(disturbed(model, photos[0], pauses=pauses)[0], photos[0])


@pytest.mark.parametrize("size", [(32, 32), (300, 300)], ids=["whole", "tiles"])
def test_one_hook_may_share_state_with_the_network(tmp_path, size):
    def preprocess(self, picture):
        type(self.model.inner).level = picture.rgb[0, 0, 0] / 255
        return picture

    body = f"{OPAQUE}\nreturn image * 0 + self.level if hasattr(self, 'level') else image"
    model = network(tmp_path, body, memory_mb=16, batch_size=4)
    pauses = with_hooks(model, preprocess=preprocess)
    photos = [np.full((*size, 3), level, np.uint8) for level in (9, 99)]
    assert np.array_equal(run(model, photos, Control(pauses=pauses)), photos)
    assert np.array_equal(disturbed(model, photos[0], pauses=pauses)[0], photos[0])


def test_a_handler_with_one_hook_still_pauses_between_bands():
    model = quickly(runtime="native")
    pauses = with_hooks(model, postprocess=lambda self, picture: picture)
    result, count = disturbed(model, noise(200, 240), pauses=pauses)
    assert count > 5 and decibels(result, quickly()(noise(200, 240))) > 60
