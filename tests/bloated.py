"""Inputs that hold far more parts than pixels. The tests and a benchmark share them."""

import struct

from tests.codec.files import chunk, noise, saved

PIXELS = noise(24, 32, 3)


def jpeg_with(segments):
    whole = saved(PIXELS, "JPEG")
    return whole[:2] + segments + whole[2:]


def jpeg_scans(count, pixels=PIXELS):
    whole = saved(pixels, "JPEG", progressive=True)
    last = whole[whole.rindex(b"\xff\xda") : -2]
    return whole[:-2] + last * (count - whole.count(b"\xff\xda")) + whole[-2:]


def jpeg_comments(count):
    return jpeg_with(b"\xff\xfe\0\2" * count)


def jpeg_tables(count):
    return jpeg_with(
        (b"\xff\xdb" + struct.pack(">H", 65_002) + (b"\0" + b"\1" * 64) * 1000) * count
    )


def png_with(chunks):
    whole = saved(PIXELS, "PNG")
    return whole[:33] + chunks + whole[33:]


def png_chunks(count, name=b"IDAT"):
    return png_with(chunk(name, b"") * count)


def gif_with(blocks):
    whole = saved(PIXELS, "GIF")
    start = 13 + (6 << (whole[10] & 7))
    return whole[:start] + blocks + whole[start:]


def gif_comments(count):
    return gif_with(b"!\xfe\0" * count)


def gif_comment_blocks(count):
    return gif_with(b"!\xfe" + b"\1a" * count + b"\0")


def webp_chunks(count):
    body = saved(PIXELS, "WEBP", lossless=True, exif=b"x")[8:] + b"JUNK\0\0\0\0" * count
    return b"RIFF" + struct.pack("<I", len(body)) + body


def avif_boxes(count):
    return saved(PIXELS, "AVIF") + b"\0\0\0\x08free" * count


def bmp_empty_runs(count):
    runs = b"\0\0" * count + b"\x04\1\0\1"
    info = struct.pack("<IiiHHI12xI4x", 40, 4, 1, 1, 8, 1, 2) + bytes(4) + b"\1\2\3\0"
    return b"BM" + struct.pack("<I4xI", 62 + len(runs), 62) + info + runs


def tiff_with(entries, extra=b""):
    """An 8×8 grey picture. An entry is a tag, a type, a count, and a value or an offset."""
    plain = {256: 8, 257: 8, 258: 8, 259: 1, 262: 1, 273: 8, 279: 64}
    merged = {tag: (tag, 4, 1, value) for tag, value in plain.items()} | {e[0]: e for e in entries}
    table = b"".join(struct.pack("<HHII", *merged[tag]) for tag in sorted(merged))
    start = b"II*\0" + struct.pack("<I", 72 + len(extra)) + bytes(range(64)) + extra
    return start + struct.pack("<H", len(merged)) + table + bytes(4)


def tiff_strips(count):
    extra = struct.pack("<I", 8) * count + struct.pack("<I", 64) * count
    return tiff_with([(273, 4, count, 72), (279, 4, count, 72 + 4 * count)], extra)


def tiff_tags(count):
    return tiff_with([(40_000 + n, 4, 1, 0) for n in range(count)])


def tiff_overlapping_tags(count):
    return tiff_with([(40_000 + n, 7, 2**20, 72) for n in range(count)], bytes(2**20))


# What makes the file, a count within the limit, one past it, and the word for what is counted.
FILES = [
    (jpeg_scans, 100, 101, "scans"),
    (jpeg_comments, 9_900, 10_001, "segments"),
    (jpeg_tables, 10, 17, "bytes of tables"),
    (png_chunks, 99_000, 100_001, "chunks"),
    (gif_comments, 49_000, 50_001, "blocks"),
    (gif_comment_blocks, 490_000, 500_001, "sub-blocks"),
    (webp_chunks, 49_000, 50_001, "chunks"),
    (avif_boxes, 9_900, 10_001, "boxes"),
    (bmp_empty_runs, 1000, 600_000, "bytes for so few pixels"),
    (tiff_strips, 2, 3, "strips or tiles"),
    (tiff_tags, 100, 4097, "tags"),
    (tiff_overlapping_tags, 1, 3, "bytes of tags"),
]


def form(parts, head=b'Content-Disposition: form-data; name="a"'):
    """A multipart body whose boundary is x."""
    return (b"--x\r\n" + head + b"\r\n\r\nv\r\n") * parts + b"--x--\r\n"
