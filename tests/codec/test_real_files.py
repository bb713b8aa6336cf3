"""Files as cameras, phones and other programs really write them."""

import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms

from pixserve.handlers.errors import CorruptImage, TooLarge, UnsupportedMedia
from tests.codec.files import chunk, distance, noise, read, rgba, saved, with_chunks, with_profile
from tests.support import decibels, photo
from tests.viewer import CASES, needs_cases

TO_BT2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
PQ, HLG = 16, 18
JPEGS = {
    "baseline": {},
    "progressive": {"progressive": True},
    "restarts": {"restart_marker_rows": 1},
    "optimised": {"optimize": True, "subsampling": 0},
    "progressive with restarts": {"progressive": True, "restart_marker_blocks": 3},
}


@needs_cases
@pytest.mark.parametrize(
    ("file", "whole", "least"),
    [
        ("jpeg-no-end-marker/no_end.jpg", "whole.jpg", 100),
        ("hdr-pq/pq.png", "whole.png", 50),
        ("bmp-bitfields/masks.bmp", "whole.png", 100),
        ("apple-cgbi/xcode.png", "whole.png", 100),
    ],
)
def test_a_reported_file_gives_its_picture(file, whole, least):
    wanted = Image.open((CASES / file).with_name(whole)).convert("RGBA")
    assert decibels(rgba(read((CASES / file).read_bytes())), wanted) > least


@pytest.mark.parametrize("options", JPEGS.values(), ids=JPEGS)
def test_a_jpeg_with_no_end_marker_is_read_only_if_it_has_every_pixel(options):
    whole = saved(photo(), "JPEG", **options)
    for ending in (b"", b"\xff", bytes(3), bytes(4096)):
        assert distance(read(whole[:-2] + ending).rgb, read(whole).rgb) == 0
    for length in range(20, len(whole) - 6):
        with pytest.raises(CorruptImage):
            read(whole[:length] + bytes(4096 * (length % 7 == 0)))


TRAILERS = {
    "Samsung's": b"\0\0\x01\x0a\x0e\0\0\0Image_UTC_Data1500000000000" * 90 + b"\xff\xe1\xffSEFT",
    "a video": b"\0\0\0\x18ftypmp42" + bytes(range(255)) * 9 + b"\xff\xc0\0\x02" * 20_000,
    "a thumbnail": saved(noise(8, 8, 3), "JPEG"),
    "no marker": b"\x01\xff\x02" * 9,
    "a long segment": b"\xff\xe1\xff\xf0 panorama",
}


@pytest.mark.parametrize("trailer", TRAILERS.values(), ids=TRAILERS)
@pytest.mark.parametrize("options", JPEGS.values(), ids=JPEGS)
def test_a_trailer_may_stand_in_for_a_jpegs_end_marker_but_not_for_its_pixels(options, trailer):
    whole = saved(photo(), "JPEG", **options)
    assert distance(read(whole[:-2] + trailer).rgb, read(whole).rgb) == 0
    for length in range(whole.index(b"\xff\xda") + 20, len(whole) - 8, 13):
        with pytest.raises((CorruptImage, TooLarge)):
            read(whole[:length] + trailer)


@pytest.mark.parametrize("options", JPEGS.values(), ids=JPEGS)
def test_any_bytes_may_follow_a_jpegs_last_pixel(options):
    whole, random = saved(photo(), "JPEG", **options), np.random.default_rng(0)
    for length in random.integers(1, 5000, 60):
        assert distance(read(whole[:-2] + random.bytes(length)).rgb, read(whole).rgb) == 0


def test_a_jpeg_that_was_cut_and_then_closed_is_refused_and_a_grey_one_is_not():
    whole = saved(photo(), "JPEG")
    with pytest.raises(CorruptImage, match="cut short"):
        read(whole[:-300] + b"\xff\xd9")
    progressive = saved(photo(), "JPEG", progressive=True)
    with pytest.raises(CorruptImage, match="cut short"):
        read(progressive[: progressive.rindex(b"\xff\xda") - 60] + b"\xff\xd9")
    assert (read(saved(np.full((40, 40, 3), 128, np.uint8), "JPEG")).rgb == 128).all()


@pytest.mark.parametrize(("format", "ending"), [("PNG", 12), ("PNG", 3), ("GIF", 1)])
def test_other_formats_need_no_end_marker_either(format, ending):
    whole = saved(photo(), format)
    assert distance(read(whole[:-ending]).rgb, read(whole).rgb) == 0


def test_a_png_that_ends_between_two_chunks_of_pixels_is_refused():
    whole = saved(noise(200, 200, 3), "PNG")
    with pytest.raises(CorruptImage):
        read(whole[: whole.rindex(b"IDAT") - 4])


def as_hdr(pixels, curve, gain=1):
    """16-bit BT.2020 samples, with sRGB's white at `gain` times 203 nits."""
    coded = pixels / 255
    light = np.where(coded <= 0.04045, coded / 12.92, ((coded + 0.055) / 1.055) ** 2.4)
    nits = light @ np.transpose(TO_BT2020) * 203 * gain
    if curve == PQ:
        root = (nits / 10_000) ** 0.1593017578125
        signal = ((0.8359375 + 18.8515625 * root) / (1 + 18.6875 * root)) ** 78.84375
    else:
        luminance = np.maximum(nits @ [0.2627, 0.6780, 0.0593] / 1000, 1e-9)[..., None]
        scene = nits / 1000 * luminance ** (-0.2 / 1.2)
        upper = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)
    return np.rint(signal * 65535).astype(np.uint16)


def png_of(rows, size, depth, kind, before=b"", bare=False):
    stream = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", *size, depth, kind, 0, 0, 0))
    pixels = chunk(b"IDAT", stream[2:-4] if bare else stream)
    return b"\x89PNG\r\n\x1a\n" + before + header + pixels + chunk(b"IEND", b"")


def hdr_file(samples, curve, container, tmp_path):
    size = samples.shape[1::-1]
    png = png_of(samples.astype(">u2"), size, 16, 2)
    if container == "PNG":
        return with_chunks(png, cICP=bytes([9, curve, 0, 1]))
    if container == "ICC":
        profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
        profile[132:144] = struct.pack(">4sII", b"cicp", len(profile), 12)
        return with_profile(png, bytes(profile) + b"cicp" + bytes([0, 0, 0, 0, 9, curve, 0, 1]))
    if container == "AVIF":
        eight = (samples / 257).round().astype(np.uint8)
        data = saved(eight, "AVIF", quality=100, subsampling="4:4:4")
        start = data.index(b"colrnclx") + 8
        return data[:start] + struct.pack(">HH", 9, curve) + data[start + 4 :]
    colours = {"color_primaries": 9, "transfer_characteristics": curve, "matrix_coefficients": 9}
    options = {"quality": -1, "chroma": 444, "full_range_flag": 1, **colours}
    pillow_heif.from_bytes("RGB;16", size, samples.tobytes()).save(tmp_path / "a.heic", **options)
    return (tmp_path / "a.heic").read_bytes()


@pytest.mark.parametrize("curve", [PQ, HLG])
@pytest.mark.parametrize(
    ("container", "least"), [("PNG", 48), ("ICC", 48), ("HEIC", 40), ("AVIF", 33)]
)
def test_hdr_that_stays_below_white_gives_the_ordinary_picture(curve, container, least, tmp_path):
    picture = read(hdr_file(as_hdr(photo(64, 64), curve), curve, container, tmp_path))
    assert decibels(rgba(picture)[..., :3], photo(64, 64)) > least
    assert picture.notes["Profile"].startswith("tone-mapped")


@pytest.mark.parametrize("curve", [PQ, HLG])
def test_hdr_highlights_keep_their_order_and_shadows_their_level(curve, tmp_path):
    ramp = np.arange(256).repeat(3).reshape(1, 256, 3)
    got = read(hdr_file(as_hdr(ramp, curve, gain=4), curve, "PNG", tmp_path)).rgb[0, :, 1] / 257
    assert (np.diff(got) > 0).all() and got[-1] > 254
    four_times_the_light = 255 * ((64 / 255 + 0.055) * 4 ** (1 / 2.4) - 0.055)
    assert got[64] == pytest.approx(four_times_the_light, abs=0.5)


def test_a_png_from_xcode_gets_its_colours_and_straight_alpha_back():
    pixels, alpha = photo(), np.full((40, 56, 1), 200, np.uint8)
    stored = np.dstack([np.rint(pixels[..., ::-1] * (alpha / 255)).astype(np.uint8), alpha])
    data = png_of(stored, (56, 40), 8, 6, chunk(b"CgBI", b"\x50\0\x20\x06"), bare=True)
    assert distance(rgba(read(data)), np.dstack([pixels, alpha])) <= 1


def bmp_of(words, masks, compression=3, height=-1):
    rows = np.pad(words.view(np.uint8), ((0, 0), (0, -words[0].nbytes % 4)))
    size = words.shape[1], height * len(words)
    info = struct.pack("<IiiHHI20x4I", 56, *size, 1, 8 * words.itemsize, compression, *masks)
    return b"BM" + struct.pack("<I4xI", 70 + rows.nbytes, 70) + info + rows[::-height].tobytes()


@pytest.mark.parametrize("seed", range(20))
def test_a_bmp_may_have_its_channels_in_any_bits(seed):
    random = np.random.default_rng(seed)
    dtype = random.choice([np.uint16, np.uint32])
    cuts = np.sort(random.choice(8 * dtype().itemsize + 1, 5, replace=False))
    runs = random.permutation(np.stack([cuts[:-1], np.diff(cuts)], axis=1)).tolist()
    words = noise(6, 7, dtype=dtype)
    wanted = np.dstack([(words >> low) % 2**bits / (2**bits - 1) * 255 for low, bits in runs])
    data = bmp_of(words, [2**bits - 1 << low for low, bits in runs], height=(-1) ** seed)
    assert np.abs(rgba(read(data)) - wanted).max() <= 0.51


def test_a_variant_that_cannot_be_read_is_named():
    jpeg = saved(photo(), "JPEG")
    at = jpeg.index(b"\xff\xc0") + 4
    with pytest.raises(UnsupportedMedia, match="12 bits"):
        read(jpeg[:at] + b"\x0c" + jpeg[at + 1 :])
    with pytest.raises(UnsupportedMedia, match="PNG inside"):
        read(bmp_of(noise(2, 2, dtype=np.uint32), [0] * 4, compression=5))
