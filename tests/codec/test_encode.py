import io
import tracemalloc
import zlib

import imagecodecs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from pixserve.handlers.blobs import sniff
from pixserve.handlers.errors import BadRequest, TooLarge
from pixserve.handlers.images.encode import MEDIA_TYPES, deflate, encode
from pixserve.handlers.images.picture import Picture
from tests.codec.files import distance, noise, read, saved
from tests.viewer import DATA, needs_data


@pytest.fixture(params=["isal", "zlib"])
def engine(request, monkeypatch):
    if request.param == "isal":
        pytest.importorskip("isal")
    else:
        monkeypatch.setattr(deflate, "isal", None)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.integers(1, 70), st.integers(1, 70), st.sampled_from([3, 4]), st.sampled_from("BH"))
def test_lossless_formats_round_trip(height, width, channels, dtype):
    samples = noise(height, width, channels, dtype=dtype)
    picture = Picture(samples[..., :3], samples[..., 3] if channels == 4 else None)
    png, npy = encode(picture, "png"), encode(picture, "npy")
    for result in (imagecodecs.png_decode(png), np.load(io.BytesIO(npy)), read(png).to_array()):
        assert result.dtype == samples.dtype
        assert distance(result, samples) == 0


def test_a_png_of_many_blocks_is_valid_whatever_the_threads(engine):
    samples = noise(900, 1000, 3) // 16
    samples[300:500] = samples[300:500, :, :1]
    data = encode(Picture(samples), "png")
    assert distance(imagecodecs.png_decode(data), samples) == 0
    assert encode(Picture(samples), "png", threads=3) == data
    stream, position = b"", 33
    while data[position + 4 : position + 8] == b"IDAT":
        size = int.from_bytes(data[position : position + 4], "big")
        stream += data[position + 8 : position + 8 + size]
        position += size + 12
    assert len(zlib.decompress(stream)) == 900 * 3001  # zlib checks the joined checksum.


@needs_data
@pytest.mark.parametrize(
    ("name", "scale"),
    [
        ("expected/astronaut.animeganv2.png", 1),
        ("expected/chelsea.animeganv2.png", 2),
        ("images/photos/coffee.png", 1),
        ("images/photos/camera.png", 1),
    ],
)
def test_png_is_nearly_as_small_as_pillows(engine, name, scale):
    image = Image.open(DATA / name).convert("RGB")
    samples = np.array(image.resize((image.width * scale, image.height * scale)))
    assert len(encode(Picture(samples), "png")) <= 1.2 * len(saved(samples, "PNG"))


def test_png_makes_no_copy_of_the_picture():
    picture = Picture(np.zeros((2000, 2000, 3), np.uint16), np.zeros((2000, 2000), np.uint16))
    tracemalloc.start()
    encode(picture, "png")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < picture.rgb.nbytes / 4


def test_jpeg_is_laid_on_white_and_webp_keeps_alpha():
    picture = Picture(np.zeros((8, 8, 3), np.uint16), np.full((8, 8), 64 * 257, np.uint16))
    assert distance(Image.open(io.BytesIO(encode(picture, "jpeg"))).getpixel((0, 0)), [191] * 3) < 2
    assert Image.open(io.BytesIO(encode(picture, "webp"))).getpixel((0, 0)) == (0, 0, 0, 64)


@pytest.mark.parametrize("format", ["jpeg", "webp"])
def test_quality_sets_the_size(format):
    picture = Picture(noise(32, 32, 3))
    assert len(encode(picture, format, 10)) < len(encode(picture, format)) * 0.7


@pytest.mark.parametrize(("format", "limit"), [("jpeg", 65500), ("webp", 16383)])
def test_a_side_past_the_formats_limit_suggests_png(format, limit):
    assert read(encode(Picture(np.zeros((1, limit, 3), np.uint8)), format)).width == limit
    with pytest.raises(TooLarge, match="Ask for PNG"):
        encode(Picture(np.zeros((1, limit + 1, 3), np.uint8)), format)


@pytest.mark.parametrize(("format", "quality"), [("gif", None), ("jpeg", 0), ("webp", 101)])
def test_a_bad_option_is_the_callers_error(format, quality):
    with pytest.raises(BadRequest):
        encode(Picture(noise(1, 1, 3)), format, quality)


@pytest.mark.parametrize("format", MEDIA_TYPES)
def test_gps_and_other_metadata_are_dropped(format):
    tags = Image.Exif()
    tags.get_ifd(0x8825)[18] = "private place"
    photo = saved(noise(8, 8, 3), "JPEG", exif=tags, comment="private", xmp=b"private")
    assert photo.count(b"private") == 3
    data = encode(read(photo), format)
    assert sniff.image_format(data) == format
    assert b"private" not in data
    assert b"exif" not in data.lower()
