"""Each quick way through a codec gives what the plain way does."""

import io

import imagecodecs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps

from pixserve.handlers.core.limits import Limits
from pixserve.handlers.core.settings import Settings
from pixserve.handlers.core.traits import Traits
from pixserve.handlers.errors import CorruptImage
from pixserve.handlers.images.decode import decode
from pixserve.handlers.images.encode import encode, lossy
from pixserve.handlers.images.palette import quantise
from pixserve.handlers.images.picture import Metadata, Picture
from pixserve.handlers.images.reading import read_picture
from pixserve.handlers.images.resizing import resize_picture
from pixserve.handlers.samples import COFFEE, PORTRAIT, sample
from tests.codec.files import distance, noise, read, saved
from tests.support import decibels
from tests.viewer import DATA, needs_data

LIMITS = Limits(Settings(), Traits("0..1"))
LANCZOS = Image.Resampling.LANCZOS
quick = settings(derandomize=True, deadline=None, max_examples=60, database=None)


def opened(data):
    return Image.open(io.BytesIO(data))


@quick
@given(st.integers(1, 300), st.integers(1, 70), st.sampled_from([1, 20, 89, 90, 100]))
def test_a_jpeg_in_strips_has_the_pixels_of_a_whole_one(height, width, quality):
    rgb, subsampling = noise(height, width, 3), "4:4:4" if quality >= 90 else "4:2:0"
    # Its text holds the markers that the writer looks for.
    picture = Picture(rgb, metadata=Metadata(xmp=b"\xff\xc0\0\x11\x08\xff\xda", dpi=(300, 300)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lossy, "_STRIP_PIXELS", 600)
        one, several = (encode(picture, "jpeg", quality, threads) for threads in (1, 3))
    assert one == several and one.count(b"ns.adobe.com") == 1
    whole = opened(saved(rgb, "JPEG", quality=quality, subsampling=subsampling))
    assert distance(opened(one), whole) == distance(read(one).rgb, whole) == 0


@needs_data
@pytest.mark.parametrize("name", ["astronaut.png", "coffee.png", "camera.png", "rocket.jpg"])
@pytest.mark.parametrize(("max_side", "divisor"), [(15, 8), (50, 4), (100, 2), (101, 1)])
def test_a_jpeg_that_the_decoder_shrinks_stays_close(name, max_side, divisor):
    (exif := Image.Exif())[274] = 6
    photo = Image.open(DATA / "images/photos" / name).crop((0, 0, 400, 320))
    data = saved(photo, "JPEG", quality=90, exif=exif)
    assert decode(data, lambda *_: None, max_side).height == 400 // divisor
    small, width = read_picture(data, LIMITS, max_side), round(0.8 * max_side)
    due = ImageOps.exif_transpose(opened(data)).convert("RGB").resize((width, max_side), LANCZOS)
    assert decibels(small.rgb, np.array(due)) >= 45
    assert small.notes["Resized"] == f"320x400 to {width}x{max_side} by max_side={max_side}"


@pytest.mark.parametrize(("size", "due"), [((402, 320), 201), ((400, 321), 400)])
def test_the_decoder_leaves_no_part_of_a_pixel_over(size, due):
    assert decode(saved(noise(*size, 3), "JPEG"), lambda *_: None, 10).height == due


@pytest.mark.parametrize("ending", [b"", b"\xff\xd9"])
@pytest.mark.parametrize("share", [0.5, 0.98])
def test_a_cut_jpeg_is_refused_when_it_is_shrunk_too(ending, share):
    data = saved(sample(COFFEE, 256, 256), "JPEG", quality=95)
    with pytest.raises(CorruptImage, match="cut short"):
        read_picture(data[: int(share * len(data))] + ending, LIMITS, 16)


@quick
@given(*[st.integers(1, 200)] * 4)
def test_lanczos_on_bytes_is_pillows(height, width, new_height, new_width):
    rgb = sample(PORTRAIT, height, width)
    # Pillow's releases differ in which axis they take first.
    narrow = Image.fromarray(rgb).resize((new_width, height), LANCZOS)
    due = narrow.resize((new_width, new_height), LANCZOS)
    assert distance(resize_picture(Picture(rgb), new_height, new_width).rgb, due) <= 2


def test_remembered_colours_are_those_of_each_files_own_profile():
    srgb = imagecodecs.cms_profile("srgb")
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    photo = Image.fromarray(sample(COFFEE, 400, 401))
    grainy = Image.fromarray(np.vstack([np.array(photo)[:200], noise(200, 401, 3)]))
    for profile in [imagecodecs.cms_profile("adobergb"), swapped] * 2:
        for image in photo, grainy, Image.new("RGB", photo.size):
            due = ImageCms.profileToProfile(image, io.BytesIO(profile), io.BytesIO(srgb))
            assert distance(read(saved(image, "TIFF", icc_profile=profile)).rgb, due) <= 1


@quick
@given(st.integers(1, 256), st.integers(1, 40), st.integers(1, 40))
def test_few_colours_are_kept_exactly(count, height, width):
    rgb = noise(count, 3)[noise(height, width, dtype=np.uint16) % count]
    indices, palette = quantise(rgb, count)
    assert np.array_equal(palette[indices], rgb)


@pytest.mark.parametrize("path", [COFFEE, PORTRAIT])
@pytest.mark.parametrize("most", [255, 256])
def test_a_palette_is_better_than_a_median_cut_and_keeps_a_rare_colour(path, most):
    rgb = sample(path, 120, 160).copy()
    rgb[8:12, 8:12] = 0, 255, 0
    indices, palette = quantise(rgb, most)
    cut = np.array(Image.fromarray(rgb).quantize(most).convert("RGB"))
    assert len(palette) <= most and decibels(palette[indices], rgb) > decibels(cut, rgb)
    assert distance(palette[indices[8, 8]], rgb[8, 8]) <= 8
