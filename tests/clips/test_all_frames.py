"""An animation gives all its frames and a TIFF all its pages, unless less is asked for."""

import base64
import io
import json
import struct

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageSequence, TiffImagePlugin

import pixserve
from pixserve.handlers import errors
from pixserve.handlers.images import decode
from pixserve.handlers.sagemaker import hooks
from pixserve.handlers.wire.messages import Request
from pixserve.handlers.worker.worker import Worker
from tests.clips.media import counting, identity, levels_apart, panning, video
from tests.codec.files import chunk, noise
from tests.support import photo, saved

FRAMES = [frame // 64 * 64 for frame in panning(3)]
KINDS = ["GIF", "PNG", "WEBP", "AVIF", "TIFF"]
HABITS = [
    "",
    "*/*",
    "image/*",
    "application/octet-stream",
    "application/json, text/plain, */*",
    "text/html, image/gif, image/jpeg, *; q=.2, */*; q=.2",
    "text/html,application/xhtml+xml,application/xml;q=0.9,image/webp,*/*;q=0.8",
    "text/html,application/xml;q=0.9,image/avif,image/webp,image/png,image/svg+xml,*/*;q=0.8",
    "image/avif,image/webp,image/apng,image/svg+xml,image/*,*/*;q=0.8",
]


@pytest.fixture(scope="module")
def same(tmp_path_factory):
    return identity(tmp_path_factory.mktemp("identity"), segment_frames=2)


def several(kind, frames=FRAMES, **options):
    first, *rest = map(Image.fromarray, frames)
    options |= {"lossless": True} if kind == "WEBP" else {}
    first.save(file := io.BytesIO(), kind, save_all=True, append_images=rest, **options)
    return file.getvalue()


def tiff(*pages):
    """Each page is its pixels and its tags."""
    with TiffImagePlugin.AppendingTiffWriter(file := io.BytesIO(), new=True) as writer:
        for pixels, tags in pages:
            Image.fromarray(pixels).save(writer, "TIFF", tiffinfo=tags)
            writer.newFrame()
        return file.getvalue()


def frames_of(content, mode="RGB"):
    with Image.open(io.BytesIO(content)) as image:
        return image.format, [np.array(f.convert(mode)) for f in ImageSequence.Iterator(image)]


def ask(model, body, accept="", query=""):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    request = Request({"body": body}, {"accept": accept, "pixserve-query": query})
    return Worker(model).answer([request])[0]


def in_base64(content):
    return base64.b64encode(content).decode()


@pytest.mark.parametrize("kind", KINDS)
def test_whatever_a_client_accepts_out_of_habit_it_gets_every_frame(kind, same):
    for accept in HABITS:
        reply = ask(same, file := several(kind), accept)
        made, frames = frames_of(reply.body)
        assert (made, reply.content_type) == (kind, f"image/{kind.lower()}"), accept
        assert levels_apart(frames_of(file)[1], frames) <= 3 * (kind == "AVIF")


def test_a_browser_gets_a_whole_video_too(same, tmp_path):
    clip = video(tmp_path / "in.mp4", FRAMES).read_bytes()
    assert {ask(same, clip, accept).content_type for accept in HABITS[3:]} == {"video/mp4"}


@pytest.mark.parametrize("kind", KINDS)
def test_every_frame_goes_in_and_out_of_json_and_out_of_an_npy(kind, same):
    reply = json.loads(ask(same, {"image": in_base64(several(kind))}, "application/json").body)
    made, frames = frames_of(base64.b64decode(reply.pop("image")))
    assert (made, len(frames)) == (kind, 3)
    assert reply == {"content_type": f"image/{kind.lower()}", "width": 64, "height": 48}
    np.save(wrapped := io.BytesIO(), np.array(several(kind)))
    assert len(frames_of(ask(same, wrapped.getvalue()).body)[1]) == 3


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("accept", "query", "made"),
    [
        ("", "frames=first", "PNG"),
        ("", "format=png", "PNG"),
        ("image/png", "", "PNG"),
        ("image/jpeg, */*;q=0.5", "", "JPEG"),
    ],
)
def test_a_still_format_or_frames_first_gives_the_first(kind, accept, query, made, same):
    reply = ask(same, several(kind), accept, query)
    assert (frames_of(reply.body)[0], len(frames_of(reply.body)[1])) == (made, 1)
    assert reply.headers["X-Pixserve-Frames"] == "first of 3"


@pytest.mark.parametrize("accept", ["image/webp", "image/png, image/webp"])
def test_webp_holds_a_whole_animation(accept, same):
    assert levels_apart(frames_of(ask(same, several("GIF"), accept).body)[1], FRAMES) == 0


@pytest.mark.parametrize("kind", ["GIF", "TIFF"])
def test_a_file_of_one_frame_is_a_still(kind, same):
    assert ask(same, saved(photo(), kind)).content_type == "image/png"
    assert frames_of(ask(same, saved(photo(), kind), f"image/{kind.lower()}").body)[0] == kind


def test_an_apng_is_found_behind_text_that_looks_like_its_pixels(same):
    file = several("PNG")
    file = file[:33] + chunk(b"tEXt", b"Comment\0VALIDATED" + b" " * 2**20) + file[33:]
    assert len(frames_of(ask(same, file).body)[1]) == 3


@settings(max_examples=20)
@given(
    st.lists(
        st.tuples(st.integers(1, 40), st.integers(1, 40), st.sampled_from([3, 4])),
        min_size=2,
        max_size=5,
    ),
    st.sampled_from([{}, {"compression": "tiff_lzw"}, {"big_tiff": True}]),
)
def test_pages_of_any_sizes_come_back_exactly(same, shapes, options):
    pages = [noise(*shape) | 1 for shape in shapes]
    file = several("TIFF", pages, **options)
    made = frames_of(ask(same, file).body, "RGBA")[1]
    assert levels_apart(frames_of(file, "RGBA")[1], made) == 0 and len(made) == len(pages)


def test_each_page_has_its_own_depth_and_orientation(same):
    deep, turned = noise(300, 400, 1, dtype=np.uint16)[..., 0], photo(20, 30)
    result = ask(same, tiff((deep, {}), (turned, {274: 6}))).body
    assert np.array_equal(decode.decode(result, lambda *_: None).rgb[..., 1], deep)
    assert np.array_equal(frames_of(result)[1][1], np.rot90(turned, -1))


def test_thumbnails_pyramid_levels_and_previews_are_no_pages(same):
    page, other, small = photo(32, 48), photo(20, 20), photo(16, 24)
    file = tiff((small, {254: 1}), (page, {}), (small, {254: 1}), (other, {}), (small, {255: 2}))
    assert levels_apart(frames_of(ask(same, file).body)[1], [page, other]) == 0
    for still in (tiff((small, {254: 1}), (page, {})), several("MPO", [page, small])):
        made, (frame,) = frames_of(ask(same, still).body)
        assert (made, frame.shape) == ("PNG", page.shape)
    assert len(frames_of(ask(same, tiff((page, {}), (small, {}))).body)[1]) == 2


def test_a_tiled_pyramid_whose_levels_are_not_marked_is_one_page(same):
    def tiled(*sides):
        file = b"II*\0" + struct.pack("<I", 8 + 64 * 64) + bytes(64 * 64)
        for number, side in enumerate(sides, 1):
            tags = {256: side, 257: side, 258: 8, 259: 1, 262: 1, 322: 64, 323: 64, 324: 8}
            entries = [struct.pack("<HHII", k, 4, 1, v) for k, v in (tags | {325: 4096}).items()]
            file += struct.pack("<H", len(entries)) + b"".join(entries)
            file += struct.pack("<I", (len(file) + 4) * (number < len(sides)))
        return file

    assert ask(same, tiled(63, 32, 16)).content_type == "image/png"
    assert [len(page) for page in frames_of(ask(same, tiled(63, 63, 40)).body)[1]] == [63, 63, 40]


def test_pages_are_checked_before_any_runs(tmp_path):
    seen = counting(model := identity(tmp_path, max_pixels=2000))
    assert ask(model, several("TIFF", [photo(8, 8), photo(50, 50)])).status == 413
    reply = ask(model, several("TIFF", [photo(8, 8), photo(9, 9)]), query="format=gif")
    assert reply.status == 400 and "differ in size" in str(reply.error)
    assert ask(model, several("TIFF", [photo(8, 8), photo(9, 9)])[:-200]).status == 400
    assert not seen


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    path = tmp_path_factory.mktemp("classifier") / "colours.pt"
    network = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    torch.jit.script(network).save(path)
    options = {"task": "tensors", "range": "0..1", "input_size": 16}
    return pixserve.load(path, labels=["red", "green", "blue"], **options)


@pytest.mark.parametrize("kind", ["GIF", "TIFF"])
def test_where_one_picture_fits_the_caller_must_ask_for_the_first(kind, same, classifier):
    instances = {"instances": [{"b64": in_base64(several(kind))}]}
    for model, body in ((same, instances), (classifier, instances), (classifier, several(kind))):
        refused, reply = ask(model, body), ask(model, body, query="frames=first")
        assert refused.status == 400 and "frames=first" in str(refused.error)
        assert reply.status == 200 and "X-Pixserve-Ignored" not in reply.headers
    for model in (same, classifier):
        with pytest.raises(errors.BadRequest, match="frames=first"):
            model(several(kind))
        assert model(several(kind), frames="first")


@pytest.mark.parametrize("kind", ["GIF", "TIFF"])
def test_sagemakers_hooks_give_every_frame_or_stop(kind, same):
    def answer(body, accept, change=lambda picture: picture):
        result = hooks.predict_fn(hooks.input_fn(body, "application/x-image"), same)
        return hooks.output_fn(change(result), accept)[0]

    def mirror(picture):
        return picture.rgb[:, ::-1]

    assert levels_apart(frames_of(answer(several(kind), "*/*"))[1], FRAMES) == 0
    envelope = json.loads(answer(several(kind), "application/json"))
    assert len(frames_of(base64.b64decode(envelope["image"]))[1]) == 3
    with pytest.raises(errors.BadRequest, match="frames=first"):
        answer(several(kind), "*/*", mirror)
    first = json.dumps({"image": in_base64(several(kind)), "frames": "first"})
    for body, accept in ((several(kind), "image/png"), (first, "*/*")):
        assert levels_apart(frames_of(answer(body, accept, mirror))[1], [FRAMES[0][:, ::-1]]) == 0
