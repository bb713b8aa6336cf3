"""No request runs while another is inside the user's code, or between two of its hooks."""

import operator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from itertools import chain, zip_longest

import numpy as np
import pytest

from pixserve.handlers import Picture
from pixserve.handlers.core.model import Call, Control, Ticket
from pixserve.handlers.errors import InferenceError
from pixserve.handlers.worker.handler import Handler
from tests.support import decibels, noise, one_weight_model, quickly

LAYERS = "KEPT, LAYER = {}, torch.nn.Identity()"
OPAQUE = "float(image.max())"
"""Reading a value keeps a network in plain torch."""


def network(folder, body, top=LAYERS, **settings):
    weights, code = one_weight_model(folder, body, top)
    return quickly(weights, model_file=code, range="0..1", **settings)


@pytest.fixture(autouse=True)
def every_pause(monkeypatch):
    monkeypatch.setattr("pixserve.handlers.core.steps.SLICE_SECONDS", 0)


def run(model, pictures):
    calls = [Call({"image": Picture(pixels)}) for pixels in pictures]
    outcomes = dict(filter(None, model.run(calls, Control())))
    return [outcomes[call]["image"].rgb for call in calls]


def disturbed(model, pixels):
    """Its result, if another caller's photo runs at every pause; and the number of those."""
    for pauses, finished in enumerate(model.run([Call({"image": Picture(pixels)})], Control())):
        if finished:
            return finished[1]["image"].rgb, pauses
        run(model, [noise(24, 24, 1)])


def with_hooks(model, **hooks):
    model.attach(handler := type("Own", (Handler,), hooks)())
    return handler


@pytest.mark.parametrize("place", ['KEPT["skip"]', "Net.skip", "self.__dict__[0]", "torch.kept"])
def test_a_network_may_keep_its_features_anywhere(tmp_path, place):
    body = f"""
        {place} = LAYER(image)
        {OPAQUE}
        size = LAYER(image).shape[2:]
        return torch.nn.functional.interpolate({place}, size)
    """
    model = network(tmp_path, body, memory_mb=16, tiles=True)
    result, pauses = disturbed(model, mine := noise(300, 300))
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
    with_hooks(model, preprocess=preprocess, postprocess=lambda self, _: self.original)
    photos = [noise(32, 32, seed) for seed in range(3)]
    assert np.array_equal(run(model, photos), photos)
    assert np.array_equal(disturbed(model, photos[0])[0], photos[0])


@pytest.mark.parametrize("size", [(32, 32), (300, 300)], ids=["whole", "tiles"])
def test_one_hook_may_share_state_with_the_network(tmp_path, size):
    def preprocess(self, picture):
        type(self.model.inner).level = picture.rgb[0, 0, 0] / 255
        return picture

    body = f"{OPAQUE}\nreturn image * 0 + self.level if hasattr(self, 'level') else image"
    model = network(tmp_path, body, memory_mb=16, batch_size=4)
    with_hooks(model, preprocess=preprocess)
    photos = [np.full((*size, 3), level, np.uint8) for level in (9, 99)]
    assert np.array_equal(run(model, photos), photos)
    assert np.array_equal(disturbed(model, photos[0])[0], photos[0])


def test_a_handler_with_one_hook_still_pauses_between_bands():
    model = quickly(runtime="native")
    with_hooks(model, postprocess=lambda self, picture: picture)
    result, count = disturbed(model, noise(200, 240))
    assert count > 5 and decibels(result, quickly()(noise(200, 240))) > 60


@pytest.mark.parametrize("runtime", ["torch", "native"])
def test_runs_that_take_turns_keep_their_own_inputs_and_progress(tmp_path, runtime):
    weights, code = one_weight_model(tmp_path, "return image * self.gain * amount")
    code.write_text(code.read_text().replace("self, image", "self, image, amount: float = 1.0"))
    model = quickly(weights, model_file=code, range="0..1", memory_mb=16, runtime=runtime)
    seen, pixels, amounts = [], noise(900, 900), (0.25, 0.5)
    with_hooks(model, postprocess=lambda self, p: seen.append(self.request_parameters) or p)
    calls = [Call({"image": Picture(pixels), "amount": a}, ticket=Ticket("1")) for a in amounts]
    runs = [model.run([call], Control()) for call in calls]
    while not calls[0].ticket.done:
        assert next(runs[0]) is None
    assert calls[1].ticket.done == 0
    outcomes = dict(filter(None, chain(*zip_longest(*runs))))
    for call, amount in zip(calls, amounts, strict=True):
        assert decibels(outcomes[call]["image"].rgb, pixels * amount) > 55
    assert sorted(each["amount"] for each in seen) == list(amounts)


def test_a_requests_inputs_are_not_guessed_outside_its_hook(tmp_path):
    def inference(self, picture):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(self.through, Handler.inference, self, picture).result()

    weights, code = one_weight_model(tmp_path, "return image * self.gain * amount")
    code.write_text(code.read_text().replace("self, image", "self, image, amount: float = 1.0"))
    model, pixels = quickly(weights, model_file=code, range="0..1"), noise(20, 20)
    handler = with_hooks(model, inference=inference, through=staticmethod(operator.call))
    with pytest.raises(InferenceError, match="copy_context"):
        model(pixels, amount=0.5)
    type(handler).through = property(lambda _: copy_context().run)
    assert decibels(model(pixels, amount=0.5), pixels / 2) > 50


def test_a_run_that_is_abandoned_leaves_the_model_as_it_was():
    model, pixels = quickly(memory_mb=16), noise(200, 240)
    call = Call({"image": Picture(pixels)}, ticket=Ticket("1"))
    due, paused = model(pixels), model.run([call], Control())
    assert next(paused) is None
    paused.close()
    assert decibels(model(pixels), due) > 99
