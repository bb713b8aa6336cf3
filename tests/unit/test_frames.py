"""Pictures stay on a GPU between a model's steps, and come out as they do on a CPU."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL.Image import Resampling

from pixserve.handlers import Picture
from pixserve.handlers.core.model import Call, Control
from pixserve.handlers.errors import TooLarge
from pixserve.handlers.images.frames import Frames
from pixserve.handlers.images.resizing import resize, scale_plane
from pixserve.handlers.images.tensors import write_pixels
from pixserve.handlers.images.transparency import fill_transparent
from pixserve.handlers.worker.handler import Handler
from tests.fake_cuda import CUDA, FakeCuda, move_to_gpu
from tests.signatures import networks
from tests.signatures.networks import PHOTOS, YUNET, as_class, blob
from tests.signatures.test_chains import KNOBS, MIXER, chain
from tests.signatures.test_outputs import SCENE, segmenter
from tests.support import photo, pixels_of, quickly, result_for
from tests.viewer import needs_data

both_depths = pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
KERNELS = [Resampling.BOX, Resampling.BILINEAR, Resampling.BICUBIC, Resampling.LANCZOS]


def random_picture(height, width, dtype, has_alpha=False, seed=0):
    levels = np.random.default_rng(seed).integers(0, np.iinfo(dtype).max, (4, height, width), dtype)
    return Picture(np.dstack(levels[:3]), levels[3] if has_alpha else None)


def distance(first, second):
    first, second = first.to_array(), second.to_array()
    assert (first.shape, first.dtype) == (second.shape, second.dtype)
    return np.abs(first.astype(int) - second).max()


def on_both(model, image, **keywords):
    """The result on a CPU, the result on the fake GPU, and that GPU."""
    due = result_for(model, image, **keywords)
    move_to_gpu(model)
    with FakeCuda() as gpu:
        return due, result_for(model, image, **keywords), gpu


@both_depths
def test_a_picture_and_its_frames_share_their_memory(dtype):
    picture = random_picture(5, 7, dtype, has_alpha=True).noting({"A": "b"})
    view = (frames := Frames.of(picture)).picture()
    assert frames.rgb.shape == (1, 5, 7, 3) and view.notes == {"A": "b"}
    assert np.shares_memory(view.rgb, picture.rgb) and np.shares_memory(view.alpha, picture.alpha)
    picture.rgb.flags.writeable = False
    for odd in picture.rgb, picture.rgb[::-1, ::2], picture.rgb[:1][::-1]:
        assert np.array_equal(Frames.of(Picture(odd)).picture().rgb, odd)


@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(
    st.tuples(*[st.integers(1, 40) | st.sampled_from([600, 1100])] * 2, st.integers(1, 9)),
    st.integers(1, 30),
    st.booleans(),
    st.sampled_from(KERNELS),
    st.sampled_from([np.uint8, np.uint16]),
    st.booleans(),
)
def test_a_gpu_resizes_as_pillow_does(sides, short, is_tall, kernel, dtype, has_alpha):
    before, after = ((a, b) if is_tall else (b, a) for a, b in [(sides[0], 12), (sides[1], short)])
    picture = random_picture(*before, dtype, has_alpha, sides[2])
    if has_alpha:  # where next to nothing is seen, a colour is a quotient of two rounding errors
        picture.alpha[:] |= np.iinfo(dtype).max // 2 + 1
    frames = Frames.of(picture)
    # Pillow rounds bytes between its two passes, whose order differs between its releases.
    between = (before[0], after[1]) if dtype == np.uint8 and not has_alpha else before
    due = resize(resize(frames, *between, kernel), *after, kernel).picture()
    with FakeCuda():
        made = resize(frames.to(CUDA), *after, kernel).picture()
        plane = scale_plane(frames.to(CUDA).rgb[..., :1], *after).cpu()
    assert distance(made, due) <= 1
    assert (plane.int() - scale_plane(frames.rgb[..., :1], *after).int()).abs().max() <= 2


@both_depths
def test_a_gpu_changes_the_depth_and_fills_what_is_hidden_exactly(dtype):
    every = np.arange(3 * 200 * 120).astype(dtype).reshape(200, 120, 3)
    frames = Frames.of(Picture(every, blob(200, 120).astype(dtype)))
    other = torch.uint16 if dtype == np.uint8 else torch.uint8
    with FakeCuda():
        changed = frames.to(CUDA).with_depth(other).picture()
        filled = fill_transparent(frames.to(CUDA)).cpu()
    assert distance(changed, frames.with_depth(other).picture()) == 0
    assert np.array_equal(filled, fill_transparent(frames)) and not np.array_equal(filled[0], every)


@both_depths
@pytest.mark.parametrize("has_alpha", [False, True])
def test_a_chain_uploads_once_and_downloads_once(tmp_path, dtype, has_alpha):
    steps = [
        "model: upscale-x2, name: first, params: {output_width: 90, strength: 0.7}",
        f"{KNOBS}, name: dark, max_side: 70, params: {{level: 0.5}}",
        f"{MIXER}, from: {{guide: request.image, mask: first}}, params: {{level: 1}}",
        "model: upscale-x2",
    ]
    picture = Picture(photo(), blob(40, 56) if has_alpha else None).with_depth(np.dtype(dtype))
    due, made, gpu = on_both(chain(tmp_path, *steps), picture, output_width=84, strength=0.5)
    assert gpu.uploads == [(1, 40, 56, 3), (1, 40, 56, 1)][: 1 + has_alpha]
    assert gpu.downloads == [(1, 60, 84, 3), (1, 60, 84, 1)][: 1 + has_alpha]
    assert made.notes["Resized"] == "90x64 to 70x50 by max_side=70"
    made, due = (each.with_depth(np.dtype(np.uint8)) for each in (made, due))
    for each in (made, due) if has_alpha else ():
        each.rgb[due.alpha == 0] = 0  # what is hidden may have any colour
    assert distance(made, due) <= 1


@pytest.mark.parametrize("params", ["", "background: teal", "matte: true"])
def test_only_the_segmenters_small_picture_and_matte_cross_for_a_cut_out(tmp_path, params):
    segmenter(tmp_path / "red.onnx", "shares")
    steps = f"{KNOBS}, params: {{level: 1}}", "model: red.onnx, task: mask, range: 0..1"
    wishes = dict([params.split(": ")]) if params else {}
    due, made, gpu = on_both(chain(tmp_path, *steps), SCENE, **wishes)
    assert gpu.uploads == [(1, 300, 500, 3), (1, 64, 64)]
    assert gpu.downloads == [(1, 64, 64, 3), (1, 300, 500, 3), (1, 300, 500, 1)][: 3 - bool(params)]
    assert distance(made, due) <= 1


@needs_data
@pytest.mark.parametrize("avatar", [False, True])
def test_faces_are_cut_out_and_pasted_on_the_gpu(tmp_path, avatar):
    faces = {"region": "faces", "face_detector": YUNET}
    model = as_class(networks.Named(), tmp_path, output="negative", **faces)
    due, made, gpu = on_both(model, pixels_of(PHOTOS / "astronaut.png"), avatar=avatar)
    assert gpu.uploads == gpu.downloads == [(1, 512, 512, 3)] and distance(made, due) <= 1


def test_a_batch_and_a_size_that_needs_padding_stay_on_the_gpu(tmp_path):
    model = as_class(networks.Inpainter(), tmp_path)
    due, made, gpu = on_both(model, photo(41, 57), mask=blob(20, 30))
    assert gpu.uploads == [(1, 41, 57, 3), (1, 20, 30, 3)] and gpu.downloads == [(1, 41, 57, 3)]
    assert distance(made, due) <= 1

    model, calls = quickly(batch_size=2), [Call({"image": Picture(photo() // n)}) for n in (1, 2)]
    dues = [model.complete(call)["image"] for call in calls]
    move_to_gpu(model)
    with FakeCuda():
        outcomes = dict(filter(None, model.run(calls, Control())))
    for call, due in zip(calls, dues, strict=True):
        assert call.notes["Batch"] == "2" and distance(outcomes[call]["image"], due) <= 1


def test_a_picture_that_would_crowd_the_gpu_stays_on_the_host():
    model = quickly(memory_mb=16)
    move_to_gpu(model)
    small, large = (Frames.of(Picture(photo(side, side))) for side in (500, 600))
    assert [model.device_for(each).type for each in (small, large)] == ["cuda", "cpu"]


def test_a_hook_gets_arrays_while_the_network_runs_on_the_gpu():
    model = quickly()
    hooks = {"postprocess": lambda self, picture: 255 - picture.rgb}
    model.attach(type("Own", (Handler,), hooks)())
    due, made, gpu = on_both(model, photo(), strength=0.5)
    assert len(gpu.uploads) == len(gpu.downloads) == 1 and distance(made, due) <= 1


def test_a_413_from_a_later_step_names_a_side_for_the_photo_that_was_sent(tmp_path):
    steps = "model: upscale-x2, name: a, params: {output_scale: 3}", "model: upscale-x2"
    model = chain(tmp_path, *steps, max_output_pixels=40_000)
    with pytest.raises(TooLarge, match="Ask for max_side=39 or less"):
        model(photo())
    assert model(photo(), max_side=39).size == (234, 168)


@both_depths
@given(
    st.tuples(st.integers(1, 4), st.integers(1, 40), st.integers(1, 40)), st.permutations(range(3))
)
@settings(max_examples=40, deadline=None)
def test_floats_become_their_own_levels_however_they_lie_in_memory(dtype, shape, order):
    levels = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    floats = torch.from_numpy(levels / np.iinfo(dtype).max).float()
    floats = floats.permute(*order).contiguous().permute(*np.argsort(order))
    target = np.empty_like(due := levels.transpose(1, 2, 0)[:30, :30], order="C")
    write_pixels(floats[None], "0..1", target)
    assert np.array_equal(target, due)
