import io
import struct
import sys
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile, ImageOps

from pixserve.handlers.errors import BadRequest, CorruptImage, TooLarge, UnsupportedMedia
from pixserve.handlers.images.decode import decode, from_pil
from tests.codec.files import (
    distance,
    exif,
    noise,
    npy,
    read,
    rgba,
    saved,
    with_chunks,
    with_size,
)

FORMATS = ["PNG", "JPEG", "WEBP", "AVIF", "GIF", "BMP", "TIFF"]
STORABLE = [
    *(("PNG", mode) for mode in ("1", "L", "LA", "P", "RGB", "RGBA")),
    *(("TIFF", mode) for mode in ("1", "L", "LA", "P", "RGB", "RGBA", "CMYK")),
    *(("JPEG", mode) for mode in ("L", "RGB", "CMYK")),
    *(("WEBP", mode) for mode in ("RGB", "RGBA")),
]


def heic(samples, **options):
    pillow_heif = pytest.importorskip("pillow_heif")
    mode = "RGB" if samples.dtype == np.uint8 else "RGB;16"
    file = io.BytesIO()
    pillow_heif.encode(mode, samples.shape[1::-1], samples.tobytes(), file, **options)
    return file.getvalue()


def sample_file(name):
    if name == "TIFF16":
        return imagecodecs.tiff_encode(noise(20, 24, 3, dtype=np.uint16), compression="lzw")
    pixels = noise(20, 24, 3)
    return {"NPY": npy, "HEIC": heic}.get(name, lambda pixels: saved(pixels, name))(pixels)


every_format = pytest.mark.parametrize("name", [*FORMATS, "TIFF16", "NPY", "HEIC"])


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from(STORABLE), st.integers(0, 9))
def test_any_size_mode_and_orientation(height, width, storable, orientation):
    format, mode = storable
    image = Image.fromarray(noise(height, width, 4)).convert("RGBA" if "A" in mode else "RGB")
    data = saved(image.convert(mode), format, exif=exif(orientation), progressive=True)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGBA")
    assert expected.size == ((height, width) if 5 <= orientation <= 8 else (width, height))
    admitted = []
    picture = decode(bytearray(data), lambda *size: admitted.append(size))
    assert admitted == [expected.size]
    for result in (picture, from_pil(Image.open(io.BytesIO(data)))):
        assert distance(rgba(result), expected) <= (mode == "CMYK")
        assert (result.alpha is not None) == ("A" in mode)


@pytest.mark.parametrize("orientation", [2, 5, 6, 8])
@pytest.mark.parametrize("format", ["AVIF", "HEIC", "TIFF16"])
def test_a_container_is_turned_exactly_once(format, orientation):
    pixels = np.zeros((64, 96, 3), np.uint8)
    pixels[:32, :32] = 255
    if format == "HEIC":
        data = heic(pixels, exif=exif(orientation))
    elif format == "AVIF":
        data = saved(pixels, format, exif=exif(orientation), speed=10)
    else:
        data = saved(pixels[..., 0] * np.uint16(257), "TIFF", exif=exif(orientation))
    image = Image.fromarray(pixels)
    image.info["exif"] = exif(orientation)
    assert distance(rgba(read(data))[..., :3], ImageOps.exif_transpose(image)) < 64


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize(
    "options",
    [
        None,
        {},
        {"compression": "lzw", "predictor": True, "rowsperstrip": 7},
        {"compression": "deflate", "predictor": True, "byteorder": ">"},
        {"compression": "packbits", "tile": (16, 16), "bigtiff": True},
        {"compression": "lzw", "planarconfig": "separate"},
    ],
    ids=str,
)
def test_every_one_of_16_bits_is_kept(channels, options):
    samples = noise(21, 35, channels, dtype=np.uint16)
    if options is None:
        data = imagecodecs.png_encode(samples)
    else:
        planar = "planarconfig" in options and channels > 1
        data = imagecodecs.tiff_encode(
            (samples.transpose(2, 0, 1).copy() if planar else samples).squeeze(),
            photometric="rgb" if channels > 2 else "minisblack",
            extrasample=None if channels % 2 else 2,
            **{**options, "planarconfig": "separate" if planar else "contig"},
        )
    order = {1: [0, 0, 0], 2: [0, 0, 0, 1], 3: [0, 1, 2], 4: [0, 1, 2, 3]}[channels]
    assert distance(read(data).to_array(), samples[..., order]) == 0


def test_a_16_bit_key_is_matched_on_both_bytes():
    samples = np.array([[[256, 2, 3], [257, 2, 3]]], np.uint16)
    data = with_chunks(imagecodecs.png_encode(samples), tRNS=struct.pack(">3H", 256, 2, 3))
    assert read(data).alpha.tolist() == [[0, 65535]]


def test_associated_alpha_is_divided_out():
    samples = np.full((4, 5, 4), (10000, 5000, 0, 20000), np.uint16)
    picture = read(imagecodecs.tiff_encode(samples, photometric="rgb", extrasample=1))
    assert picture.to_array()[0, 0].tolist() == [32768, 16384, 0, 20000]


@pytest.mark.parametrize(("white", "note"), [(1, None), (7.5, "scaled from 0..7.5")])
def test_float_tiff_is_scaled_and_not_clipped(white, note):
    ramp = np.linspace(0, 1, 90, dtype=np.float32).reshape(5, 6, 3)
    data = imagecodecs.tiff_encode(ramp * white, photometric="rgb", compression=8, predictor=True)
    picture = read(data)
    assert distance(picture.rgb, np.rint(ramp * 65535)) <= 1
    assert picture.notes.get("Levels") == note


def test_12_bit_tiff_reaches_white():
    data = bytearray(saved(np.array([[0xF0FF, 0]], np.uint16), "TIFF"))
    entry = data.index(struct.pack("<HHI", 258, 3, 1))
    data[entry + 8] = 12
    assert read(data).rgb[0, :, 0].tolist() == [65535, 0]


def test_10_bit_heic_reaches_white():
    picture = read(heic(np.full((16, 16, 3), 65535, np.uint16), quality=-1, chroma=444))
    assert picture.rgb.min() == 65535


def test_heic_without_its_extra_names_the_pip_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(UnsupportedMedia, match="pip install pillow-heif"):
        read(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")


def test_an_animated_png_gives_its_first_frame():
    first = noise(6, 7, 3)
    picture = read(saved(first, "PNG", save_all=True, append_images=[Image.fromarray(~first)]))
    assert (distance(picture.rgb, first), picture.notes) == (0, {"Frames": "first of 2"})


@pytest.mark.parametrize("format", ["PPM", "ICO", "TGA", "PCX", "EPS"])
def test_no_other_pillow_decoder_is_used(format):
    with pytest.raises(UnsupportedMedia, match="Send PNG"):
        read(saved(noise(16, 16, 3), format))


def test_a_dng_is_not_mistaken_for_its_thumbnail():
    with pytest.raises(UnsupportedMedia, match="camera RAW"):
        read(saved(noise(4, 4, 3), "TIFF", tiffinfo={50706: b"\1\4\0\0"}))


def test_a_png_with_too_few_rows_is_refused():
    with pytest.raises(CorruptImage):
        read(with_size(saved(noise(4, 4, 3), "PNG"), 4, 5))


def test_a_truncated_jpeg_is_refused_even_when_pillow_is_lenient(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with pytest.raises(CorruptImage, match="cut short"):
        read(sample_file("JPEG")[:-50])


@every_format
def test_admit_runs_first_and_its_error_passes_through(name, monkeypatch):
    data = sample_file(name)
    monkeypatch.setattr(Image.core, "new", None)

    def refuse(width, height):
        raise ValueError(f"{width}x{height}")

    with pytest.raises(ValueError, match="24x20"):
        decode(data, refuse)


def test_a_huge_header_reaches_admit():
    def refuse(width, height):
        raise TooLarge(f"{width}x{height}")

    png = with_size(sample_file("PNG"), 60000, 50000)
    gif = sample_file("GIF")
    for data in (png, gif[:6] + struct.pack("<HH", 60000, 50000) + gif[10:]):
        with pytest.raises(TooLarge, match="60000x50000"):
            decode(data, refuse)


@every_format
@pytest.mark.filterwarnings("error")
def test_pillows_size_limit_is_neither_applied_nor_changed(name, monkeypatch):
    data = sample_file(name)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    with ThreadPoolExecutor(4) as pool:
        assert {picture.width for picture in pool.map(read, [data] * 12)} == {24}
    assert Image.MAX_IMAGE_PIXELS == 10


@every_format
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_mutated_bytes_give_a_picture_or_a_4xx(name):
    def admit(width, height):
        if width * height > 100_000:
            raise TooLarge

    original, random, refused = sample_file(name), np.random.default_rng(1), 0
    for _ in range(100):
        data = bytearray(original)
        for place in random.integers(-150, 150, 3):
            data[place] = random.integers(256)
        try:
            picture = decode(data, admit)
        except BadRequest as error:
            assert str(error).isascii()
            refused += 1
        else:
            assert picture.rgb.shape[2] == 3
            assert picture.rgb.dtype in (np.uint8, np.uint16)
    assert refused


@pytest.mark.parametrize("mode", Image.MODES)
def test_from_pil_takes_any_mode_and_leaves_it_alone(mode):
    if mode.startswith("I;16"):
        image = Image.frombytes(mode, (3, 2), b"\xff" * 12)
    elif mode == "La":
        image = Image.new(mode, (3, 2), (255, 255))
    else:
        image = Image.new("RGB", (3, 2), "white").convert(mode)
    image.info["exif"] = exif(6)
    before = image.tobytes(), dict(image.info)
    assert distance(rgba(from_pil(image)), np.full((3, 2, 4), 255)) <= 3
    assert (image.tobytes(), image.info) == before


@pytest.mark.parametrize(("mode", "key"), [("L", 9), ("RGB", (9, 9, 9)), ("P", 9)])
def test_from_pil_keeps_a_colour_key(mode, key):
    image = Image.fromarray(np.array([[9, 10]], np.uint8)).convert(mode)
    image.info["transparency"] = key
    assert from_pil(image).alpha.tolist() == [[0, 255]]
