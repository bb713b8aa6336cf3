"""`fit`, `trim`, `margin`, `background` and `target_bytes`, and AVIF and TIFF as stills."""

import base64
import io
import json

import imagecodecs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFilter, ImageOps
from PIL.ExifTags import IFD, Base

import pixserve
from pixserve.handlers import Picture
from pixserve.handlers.core.options import Options
from pixserve.handlers.errors import BadRequest
from pixserve.handlers.images.encode import encode, sizing
from pixserve.handlers.images.finishing import finished
from pixserve.handlers.images.frames import Frames
from tests.clips.media import identity, identity_files, panning, shown, video
from tests.signatures.networks import PLAIN, ask
from tests.signatures.test_chains import KNOBS, chain
from tests.signatures.test_options import from_a_camera
from tests.signatures.test_outputs import MASK, SCENE, segmenter
from tests.support import decibels, noise, photo, pixels_of, result_for, saved
from tests.unit.test_frames import distance, on_both

LANCZOS = Image.Resampling.LANCZOS
PHOTO = photo(120, 180)
PNG = saved(PHOTO)
BOX = np.s_[30:70, 100:120]
ALPHA = np.zeros((120, 180), np.uint8)
ALPHA[BOX] = 255
CUT = np.dstack([PHOTO, ALPHA])
SQUARE = {"output_width": 90, "output_height": 90}
RED = "model: red.onnx, task: mask, range: 0..1"


@pytest.fixture(scope="module")
def same(tmp_path_factory):
    return identity(tmp_path_factory.mktemp("same"))


@pytest.fixture(scope="module")
def cutter(tmp_path_factory):
    return pixserve.load(segmenter(tmp_path_factory.mktemp("red") / "red.onnx", "shares"), **MASK)


def animation(frames, format="GIF"):
    first, *rest = map(Image.fromarray, frames)
    first.save(file := io.BytesIO(), format, save_all=True, append_images=rest)
    return file.getvalue()


@pytest.mark.parametrize("size", [(90, 90), (300, 100), (60, 200), (720, 720)])
def test_fit_gives_what_pillow_gives(same, size):
    image, sides = Image.fromarray(PHOTO), dict(zip(SQUARE, size, strict=True))
    assert decibels(same(PHOTO, fit="cover", **sides), ImageOps.fit(image, size, LANCZOS)) > 40
    padded = same(PHOTO, fit="contain", background="teal", **sides)
    assert decibels(padded, ImageOps.pad(image, size, LANCZOS, "teal")) > 50
    assert decibels(same(PHOTO, **sides), image.resize(size, LANCZOS)) > 50
    assert np.array_equal(same(PHOTO, fit="stretch", **sides), same(PHOTO, **sides))


def test_padding_is_transparent_by_default_at_either_depth(same):
    for dtype in np.uint8, np.uint16:
        picture = Picture(PHOTO).with_depth(np.dtype(dtype))
        made = result_for(same, picture, fit="contain", output_width=180, output_height=180)
        assert np.array_equal(made.rgb[30:150], picture.rgb)
        assert made.alpha[30:150].min() == np.iinfo(dtype).max
        assert not made.alpha[:30].any() and not made.alpha[150:].any()


def test_trim_crops_to_the_subject_with_its_fringe_and_without_specks(same):
    assert np.array_equal(same(CUT, trim=True), CUT[BOX])
    soft = CUT.copy()
    soft[28:30, 100:120, 3], soft[5, 5, 3], soft[100:, :, 3] = 40, 60, 20
    assert np.array_equal(same(soft, trim=True), soft[28:70, 100:120])
    for margin in 0.25, "25%":
        framed = pixels_of(same(CUT, trim=True, margin=margin, background="white"))
        due = np.pad(PHOTO[BOX], ((10, 10), (10, 10), (0, 0)), constant_values=255)
        assert np.array_equal(framed, due)
    assert same(CUT, trim=True, output_scale=2).size == (40, 80)
    assert same(CUT, trim=True, margin=0.25, output_width=80).size == (80, 120)
    assert "nothing is transparent" in result_for(same, PHOTO, trim=True).notes["Trim"]


def test_strength_blends_with_the_same_part_of_the_photo(tmp_path):
    model = chain(tmp_path, f"{KNOBS}, params: {{level: 0}}")
    assert (
        np.abs(pixels_of(model(CUT, trim=True, strength=0.5))[..., :3] - PHOTO[BOX] / 2).max() < 1
    )
    sides = {"output_width": 120, "output_height": 120, "fit": "cover"}
    assert np.array_equal(model(PHOTO, strength=0, **sides), PHOTO[:, 30:150])


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(
    st.tuples(*[st.integers(1, 60)] * 4),
    st.sampled_from(["contain", "cover", "stretch"]),
    st.sampled_from([0, 0.1, 1]),
    st.sampled_from([None, "blue", np.full((3, 7, 3), (0, 0, 255), np.uint8)]),
)
def test_any_subject_is_centred_on_any_canvas_in_its_own_shape(same, sides, fit, margin, behind):
    height, width, tall, wide = sides
    cut = np.full((70, 75, 4), (0, 0, 255, 0), np.uint8)
    cut[3 : 3 + height, 9 : 9 + width] = 255, 0, 0, 255
    options = {"output_height": tall, "output_width": wide, "background": behind}
    made = pixels_of(same(cut, trim=True, margin=margin, fit=fit, **options))
    assert made.shape[:2] == (tall, wide) and (behind is None or made.shape[2] == 3)
    room = 2 * round(margin * max(height, width))
    scales = [tall / (height + room), wide / (width + room)]
    scales = {"contain": [min(scales)] * 2, "cover": [max(scales)] * 2}.get(fit, scales)
    for places, side, scale, canvas in zip(
        np.nonzero(made[..., 0] == 255), (height, width), scales, (tall, wide), strict=True
    ):
        assert abs(np.ptp(places) + 1 - min(side * scale, canvas)) <= 1
        assert abs(places.min() + places.max() + 1 - canvas) <= 1


def test_blur_keeps_the_background_in_place_and_the_subject_out_of_it(same):
    wide = photo(400, 600)
    cut = np.dstack([wide, np.zeros((400, 600), np.uint8)])
    wide = wide.copy()
    wide[150:250, 250:350] = 255, 0, 255
    cut[150:250, 250:350] = 255, 0, 255, 255

    def blurred(**options):
        result, given = Frames.of(Picture(cut[..., :3], cut[..., 3])), Frames.of(Picture(wide))
        return finished(result, given, Options(background="blur", **options), same.limits).picture()

    made = blurred().rgb
    due = pixels_of(Image.fromarray(photo(400, 600)).filter(ImageFilter.GaussianBlur(12)))
    assert np.array_equal(made[150:250, 250:350], wide[150:250, 250:350])
    assert decibels(made[30:110, 30:-30], due[30:110, 30:-30]) > 45
    assert np.abs(made[145:150, 250:350, 2] - due[145:150, 250:350, 2].astype(int)).mean() < 25
    assert decibels(blurred(trim=True, margin=0.5).rgb, made[100:300, 200:400]) > 55


def test_blur_fills_the_padding_with_the_picture_itself(same):
    made = pixels_of(same(PHOTO, fit="contain", background="blur", **SQUARE))
    due = ImageOps.fit(Image.fromarray(PHOTO).filter(ImageFilter.GaussianBlur(3.6)), (90, 90))
    assert decibels(made[:15], pixels_of(due)[:15]) > 35
    assert np.array_equal(made[15:75], same(PHOTO, output_width=90))


def test_a_picture_comes_as_a_field_as_base64_or_as_a_path(cutter, tmp_path):
    scene, body = saved(beach := photo(600, 600)), saved(SCENE)
    due = Image.alpha_composite(
        ImageOps.fit(Image.fromarray(beach), (500, 300), LANCZOS).convert("RGBA"), cutter(SCENE)
    ).convert("RGB")
    (path := tmp_path / "beach.png").write_bytes(scene)
    text = {
        key: base64.b64encode(v).decode() for key, v in [("image", body), ("background", scene)]
    }
    for made in (
        ask(cutter, {"background": scene, "file": body}).body,
        ask(cutter, json.dumps(text).encode()).body,
        *(cutter(SCENE, background=each) for each in (path, str(path), beach, Image.open(path))),
    ):
        assert decibels(made, due) > 50
    reply = ask(cutter, {"file": body, "background": scene[:200]})
    assert reply.status == 400 and "The input background" in str(reply.error)
    for name in str(path), "picture":  # a server opens no path
        assert ask(cutter, {"file": body, "background": name}).status == 400


def test_each_instance_has_its_own_background(cutter):
    image = {"b64": base64.b64encode(saved(SCENE)).decode()}
    green = {"b64": base64.b64encode(saved(np.full((2, 2, 3), (0, 99, 0), np.uint8))).decode()}
    for both, colours in (["lime", "black"], [255, 0]), ([green, green], [99, 99]):
        rows = [{"image": image, "background": each} for each in both]
        found = json.loads(ask(cutter, json.dumps({"instances": rows}).encode()).body)
        files = [base64.b64decode(each["b64"]) for each in found["predictions"]]
        assert [pixels_of(file)[0, 0, 1] for file in files] == colours


def test_a_chain_lays_a_colour_where_it_cuts_out_unless_the_subject_is_still_needed(tmp_path):
    segmenter(tmp_path / "red.onnx", "shares")
    model = chain(tmp_path, RED, f"{KNOBS}, params: {{level: 0.5}}")
    assert model(SCENE, background="white").getpixel((0, 0)) == (128, 128, 128)
    trimmed = model(SCENE, background="white", trim=True)
    assert trimmed.getpixel((0, 0)) == (255, 255, 255)
    assert np.allclose(trimmed.size, (250, 150), atol=8)
    (tmp_path / "grey.png").write_bytes(saved(np.full((4, 4, 3), 99, np.uint8)))
    model = chain(
        tmp_path, f"{RED}, params: {{background: grey.png, trim: true}}", "model: upscale-x2"
    )
    assert np.allclose(model(SCENE).getpixel((0, 0)), 99, atol=2)
    assert model(SCENE, background="transparent").getpixel((0, 0))[3] == 0
    with pytest.raises(BadRequest, match="no longer lies over the photo"):
        model(SCENE, strength=0.5)
    assert "subject moves" in str(ask(model, animation([SCENE, SCENE[:, ::-1]])).error)


@pytest.mark.parametrize("background", [None, "teal", "blur", photo(30, 20)])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_gpu_finishes_alike(tmp_path, background, dtype):
    picture = Picture(PHOTO, ALPHA).with_depth(np.dtype(dtype))
    options = {"trim": True, "margin": 0.2, "fit": "contain", "background": background}
    due, made, gpu = on_both(identity(tmp_path), picture, **options, **SQUARE)
    assert gpu.downloads[-1][:3] == (1, 90, 90)
    assert distance(*(each.with_depth(np.dtype(np.uint8)) for each in (made, due))) <= 2


@pytest.mark.parametrize(
    ("query", "status", "said"),
    [
        ("fit=inside&output_width=9&output_height=9", 400, "one of contain, cover, stretch"),
        ("fit=cover&output_width=9&strict=1", 400, "needs both"),
        ("trim=maybe", 400, "true or false"),
        ("trim=true&margin=20", 400, "a number from 0 to 1"),
        ("margin=0.1&strict=1", 400, "Add trim=true"),
        ("background=blurry", 400, "background=white"),
        ("background=blur&matte=true", 400, "not both"),
        ("trim=true&margin=1&output_scale=25", 413, "max_output_pixels"),
        ("target_bytes=9000", 400, "jpeg, webp, avif"),
        ("target_bytes=0&format=webp", 400, "from 1 up"),
        ("target_bytes=50&format=webp", 413, "even at quality 1"),
    ],
)
def test_what_cannot_be_done_is_refused(cutter, query, status, said):
    reply = ask(cutter, saved(SCENE), pixserve_query=query)
    assert reply.status == status and said in str(reply.error)


def test_a_photo_with_no_subject_cannot_be_trimmed(cutter):
    with pytest.raises(BadRequest, match="finds no subject"):
        cutter(np.full((40, 40, 3), (0, 0, 255), np.uint8), trim=True)


def test_a_callers_or_a_models_own_fields_of_these_names_stay_theirs(same, tmp_path):
    fields = {"fit": b"slim", "trim": b"0:10", "margin": b"0.3", "background": b"a long story " * 9}
    reply = ask(same, {"file": PNG, **fields})
    assert np.array_equal(pixels_of(reply.body), PHOTO)
    assert all(name in reply.headers["X-Pixserve-Ignored"] for name in fields)
    for name in fields:
        model = chain(tmp_path, f"{KNOBS}, from: {{level: request.{name}}}")
        assert decibels(ask(model, {"file": PNG, name: b"0.5"}).body, PHOTO / 2) > 50


@pytest.mark.parametrize("format", ["jpeg", "webp", "avif"])
@pytest.mark.parametrize("pixels", [PHOTO, CUT, photo(400, 600)], ids=["small", "alpha", "large"])
def test_target_bytes_gives_the_best_quality_that_fits(same, format, pixels):
    picture = result_for(same, pixels)
    most = len(encode(picture, format, 63))
    reply = ask(same, saved(pixels), pixserve_query=f"format={format}&target_bytes={most}")
    quality = int(reply.headers["X-Pixserve-Quality"])
    assert reply.body == encode(picture, format, quality)
    assert len(reply.body) <= most < len(encode(picture, format, quality + 1))


def test_quality_is_the_most_that_target_bytes_may_choose(same):
    for more, due in ("", "100"), ("&quality=70", "70"):
        reply = ask(same, PNG, accept="image/jpeg", pixserve_query=f"target_bytes=1000000{more}")
        assert reply.headers["X-Pixserve-Quality"] == due


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.integers(1, 100), st.floats(0.2, 4), st.floats(0.2, 4))
def test_the_search_ends_soon_however_the_sample_misleads(due, power, samples_power):
    picture, tried = Picture(noise(400, 400)), []

    def size(quality, power):
        return quality + int(9000 * (quality / 100) ** power)

    def write(given, quality):
        tried.extend([quality] * (given is picture))
        return bytes(size(quality, power if given is picture else samples_power))

    assert sizing.best_within(size(due, power), picture, write, 100)[1] == due and len(tried) <= 12


def test_run_writes_within_the_size_and_refuses_a_lossless_format_at_once(tmp_path):
    weights, options = identity_files(tmp_path)
    (source := tmp_path / "in.png").write_bytes(saved(CUT))
    (scene := tmp_path / "scene.png").write_bytes(saved(np.full((4, 4, 3), 99, np.uint8)))
    options |= PLAIN | SQUARE | {"trim": True, "fit": "contain", "target_bytes": 900}
    pixserve.run(weights, source, out := tmp_path / "out.webp", background=str(scene), **options)
    assert 700 < out.stat().st_size <= 900 and np.allclose(pixels_of(out)[0, 0], 99, atol=3)
    with pytest.raises(BadRequest, match="this result is png"):
        pixserve.run(weights, source, tmp_path / "out.png", **options)


def test_tiff_is_exact_at_either_depth_and_avif_is_close(same):
    deep = np.random.default_rng(0).integers(1, 65535, (300, 400, 4), np.uint16)
    for pixels in PHOTO, noise(1, 1), deep:
        reply = ask(same, imagecodecs.png_encode(pixels), accept="image/tiff")
        assert reply.content_type == "image/tiff"
        assert np.array_equal(imagecodecs.tiff_decode(reply.body), pixels)
    reply = ask(same, saved(CUT), accept="image/avif, application/json;q=0.1")
    made = pixels_of(reply.body)
    assert reply.content_type == "image/avif" and b"avis" not in reply.body[:64]
    assert np.array_equal(made[..., 3], ALPHA) and decibels(made[BOX], CUT[BOX]) > 38
    assert ask(same, PNG, accept="image/avif,image/webp,*/*;q=0.8").content_type == "image/webp"
    large = Picture(photo(700, 900))
    assert all(encode(large, f, None, 1) == encode(large, f, None, 4) for f in ("avif", "tiff"))


@pytest.mark.parametrize("format", ["avif", "tiff"])
def test_they_keep_metadata_when_asked_and_every_frame_of_a_clip(same, format):
    source = from_a_camera("JPEG")
    body = ask(same, source, pixserve_query=f"format={format}&metadata=keep").body
    image = Image.open(io.BytesIO(body))
    exif = image.getexif()
    assert exif[Base.Make] == "Acme" and exif.get_ifd(IFD.GPSInfo)[2] == (47, 22, 0)
    assert "Zürich".encode() in image.info["xmp"] and decibels(image, same(source)) > 38
    assert format == "avif" or image.info["dpi"] == (300, 300)
    assert b"Acme" not in ask(same, source, pixserve_query=f"format={format}").body
    gif = animation(panning(3))
    whole = ask(same, gif, pixserve_query=f"format={format}").body
    assert Image.open(io.BytesIO(whole)).n_frames == 3
    rows = {"instances": [{"b64": base64.b64encode(gif).decode()}]}
    assert ask(same, json.dumps(rows).encode(), pixserve_query=f"format={format}").status == 400


def test_a_clip_is_fitted_and_gets_its_background_but_is_not_trimmed(same, tmp_path):
    frames, sides = panning(3), "fit=contain&output_width=64&output_height=64"
    fields = {"file": animation(frames, "PNG"), "background": saved(np.full((2, 2, 3), 99, "u1"))}
    (out := tmp_path / "out.png").write_bytes(ask(same, fields, pixserve_query=sides).body)
    for made, frame in zip(shown(out).pixels, frames, strict=True):
        assert np.array_equal(made[8:56, :, :3], frame) and (made[:8, :, :3] == 99).all()
    video(clip := tmp_path / "in.mp4", frames)
    for query, said in ("trim=1", "subject moves"), ("target_bytes=900&format=avif", "3 frames"):
        assert said in str(ask(same, clip.read_bytes(), pixserve_query=query).error)
    first = ask(same, clip.read_bytes(), pixserve_query="format=jpeg&target_bytes=1000&trim=1")
    assert 900 < len(first.body) <= 1000 and "X-Pixserve-Quality" in first.headers
    pages = ask(same, animation([CUT, CUT[:50]], "TIFF"), pixserve_query="trim=1").body
    image = Image.open(io.BytesIO(pages))
    assert [image.size, image.seek(1) or image.size] == [(20, 40), (20, 20)]
