"""The GPU's PNG writer against libpng and the CPU's writer, on a GPU or in the interpreter."""

import zlib

import imagecodecs
import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from pixserve.handlers.images.encode import deflate, encode, gpu_png, rows
from pixserve.handlers.images.frames import Frames
from pixserve.handlers.images.picture import Metadata, Picture
from tests.core.running import needs_triton
from tests.signatures.networks import blob
from tests.support import noise, photo

pytestmark = needs_triton
ON_A_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_A_GPU else "cpu")


@pytest.fixture(scope="module")
def write():
    writer = gpu_png.Writer(DEVICE)
    return lambda picture: writer(Frames.of(picture).to(DEVICE), None)(2, lambda: None)


def picture_of(samples, **more):
    return Picture(samples[..., :3], samples[..., 3] if samples.shape[2] == 4 else None, **more)


def chunks(file):
    position = 8
    while position < len(file):
        end = position + 8 + int.from_bytes(file[position : position + 4], "big")
        assert zlib.crc32(file[position + 4 : end]).to_bytes(4, "big") == file[end : end + 4]
        yield file[position + 4 : position + 8], file[position + 8 : end]
        position = end + 4


def assert_holds(file, samples):
    decoded = imagecodecs.png_decode(file)
    assert decoded.dtype == samples.dtype and np.array_equal(decoded, samples)
    # libpng overlooks a wrong Adler sum.
    stream = b"".join(body for name, body in chunks(file) if name == b"IDAT")
    assert len(zlib.decompress(stream)) == samples.nbytes + len(samples)


@settings(derandomize=True, deadline=None, max_examples=1000 if ON_A_GPU else 25, database=None)
@given(
    st.tuples(st.integers(1, 40), st.integers(1, 70), st.sampled_from([3, 4])),
    st.sampled_from("BH"),
    st.sampled_from([1, 0.99, 0.6, 0.05, 1e-5]),
    st.sampled_from([1, 3, 200]),
    st.integers(0, 99),
)
@example((1, 1, 3), "B", 1, 1, 0)
@example((2, 1365, 3), "B", 1, 1, 0)  # each row is exactly a tile
@example((1, 1, 4), "H", 1e-5, 1, 0)
def test_any_picture_comes_back_from_the_gpus_own_pieces(write, shape, kind, odds, run, seed):
    levels = np.random.default_rng(seed).geometric(odds, shape).astype(kind)
    samples = levels.repeat(run, 1)[:, : shape[1]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deflate, "piece", lambda *_: deflate.Piece(bytes(2**20), 0, 0))
        assert_holds(write(picture_of(samples)), samples)


def test_no_code_is_longer_than_deflate_allows(write):
    counts = [1, 2]
    while sum(counts) < 40_000:  # Huffman's own code for these would have 21 bits
        counts.append(counts[-1] + counts[-2])
    steps = np.random.default_rng(0).permutation(np.arange(len(counts))[::-1].repeat(counts))
    samples = np.cumsum(steps[: len(steps) // 3 * 3].reshape(1, -1, 3), 1).astype(np.uint8)
    assert_holds(write(picture_of(samples)), samples)


def test_blocks_and_bands_join_and_metadata_is_kept(write, monkeypatch):
    monkeypatch.setattr(rows, "_BLOCK_BYTES", 5000)
    monkeypatch.setattr(gpu_png, "_BAND_BLOCKS", 2)
    monkeypatch.setattr(gpu_png, "_LEAST_BYTES", 0)
    samples = np.dstack([photo(33, 90), blob(33, 90)]) * np.uint16(251)
    picture = picture_of(samples, metadata=Metadata(b"Exif\0\0II*\0", b"<x/>", (300, 300)))
    assert_holds(file := write(picture), samples)
    ours, cpus = (
        [(name, name == b"IDAT" or body) for name, body in chunks(each)]
        for each in (file, encode(picture, "png"))
    )
    assert ours == cpus and len(ours) == 12


def kinds(height, width):
    """Each kind's samples, and whether the GPU's code is enough for it."""
    pixels, mask = photo(height, width), blob(height, width)
    few = Image.fromarray(pixels).quantize(16, dither=Image.Dither.NONE).convert("RGB")
    page = Image.new("RGB", (width, height), "ivory")
    for top in range(0, height, 12):
        ImageDraw.Draw(page).text((0, top), f"{top} the lazy dog, the lazy cat " * 99, "navy")
    return {
        "photo": (pixels, True),
        "noise": (noise(height, width), True),
        "cut-out": (
            np.dstack([np.where(mask[..., None], pixels, np.uint8([0, 99, 0])), mask]),
            True,
        ),
        "flat": (pixels * 0 + np.uint8([9, 200, 30]), False),
        "pixel art": (np.asarray(few)[::8, ::8].repeat(8, 0).repeat(8, 1), False),
        "grey": (pixels[..., [1, 1, 1]], False),
        "tinted": (pixels[..., 1:2] // 2 + np.uint8([0, 9, 40]), False),
        "mask": (np.dstack([mask] * 3), False),
        "text": (np.asarray(page), False),
        "pattern": (np.tile(photo(16, 16), (height // 16, width // 16, 1)), False),
        "widened": (pixels * np.uint16(257), False),
    }


KINDS = kinds(*(1024, 1024) if ON_A_GPU else (96, 256))


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_is_at_most_a_tenth_larger_than_the_cpus(write, kind, monkeypatch):
    samples, is_enough = KINDS[kind]
    most = 1.1 * len(encode(picture_of(samples), "png"))
    if is_enough and not ON_A_GPU:  # there the photo is much enlarged, and repeats itself
        monkeypatch.delattr(deflate, "piece")
    assert_holds(file := write(picture_of(samples)), samples)
    assert len(file) <= most


@pytest.mark.skipif(not ON_A_GPU, reason="no CUDA GPU")
def test_a_picture_of_over_two_to_the_31_bytes(write):
    samples = np.tile(noise(100, 30_000) // 32, (240, 1, 1))
    samples[-1] = 7
    assert_holds(write(picture_of(samples)), samples)
