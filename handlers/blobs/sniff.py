"""Tells what a file really is from its first bytes. A few hundred are enough."""

from __future__ import annotations

import codecs
import re

_HEAD_BYTES = 1024

_IMAGE_SIGNATURES = {
    "png": rb"\x89PNG\r\n\x1a\n",
    "jpeg": rb"\xff\xd8\xff",
    "webp": rb"RIFF....WEBP",
    "gif": rb"GIF8[79]a",
    "bmp": rb"BM.{12}[\x0c\x10\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "tiff": rb"(II[*+]\0|MM\0[*+])(?!....CR\x02)",
    "npy": rb"\x93NUMPY",
}
_AVIF_BRANDS = {b"avif", b"avis"}
_HEIC_BRANDS = {b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1"}
_IMAGE_NAMES = {
    "png": "a PNG image",
    "jpeg": "a JPEG image",
    "webp": "a WebP image",
    "avif": "an AVIF image",
    "gif": "a GIF image",
    "bmp": "a BMP image",
    "tiff": "a TIFF image",
    "heic": "a HEIC image",
    "npy": "a NumPy array",
}
_VIDEO_SIGNATURES = {
    "mov": rb"....(ftyp(?!crx |M4A )|moov)|\0...(wide|mdat)",
    "matroska": rb"\x1a\x45\xdf\xa3",
    "avi": rb"RIFF....AVI ",
    "asf": rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",
    "flv": rb"FLV\x01",
    "mxf": rb"\x06\x0e\x2b\x34\x02\x05",
    "dv": rb"\x1f\x07\0[\x3f\xbf]",
    "ogg": rb"OggS.*(\x80theora|\x01video\0)",
    "rm": rb"\.RMF\0",
    "yuv4mpegpipe": rb"YUV4MPEG2 ",
    "mpeg": rb"\0{2,}\x01\xba|RIFF....CDXA",
    "mpegvideo": rb"\0{2,}\x01\xb3",
    # A recording may start within a packet. Each begins with a G, and never with two.
    "mpegts": rb"(?=.*\0).{0,203}?((G[^G].{186}){4}|(G[^G].{190}){4}|(G[^G].{202}){4})",
}
"""By the name of FFmpeg's demuxer. None of these follows a reference to another file."""

_EXPORT = "Export it as PNG or JPEG."
_AS_A_CLIP = "Only a model that makes pictures can run it, and only as a clip. Or export one frame."
_UNPACK = "Unpack it and use the file inside."
_RECOPY = "Copy or download it again, in binary mode."

# Signature, description, advice. The first match wins.
_BINARY_KINDS = (
    (rb".PNG[\r\n\x1a]|\x89PNG|\x89(.NG|P.G|PN.)\r\n", "a PNG with a damaged signature", _RECOPY),
    (
        rb"\xef\xbf\xbd(PNG|\xef\xbf\xbd)|\xc2\x89PNG|\xc3\xbf\xc3\x98",
        "an image damaged by being read as text",
        _RECOPY,
    ),
    (rb"%PDF-", "a PDF document", "Export the page as PNG or JPEG."),
    (rb"%!PS|\xc5\xd0\xd3\xc6", "a PostScript document", _EXPORT),
    (rb"PK\x03\x04.{26}[^\0]{0,200}data\.pkl", "a PyTorch checkpoint", ""),
    (rb"PK(\x03\x04|\x05\x06)", "a zip archive", _UNPACK),
    (rb"\x1f\x8b", "a gzip archive", _UNPACK),
    (rb".{257}ustar", "a tar archive", _UNPACK),
    (
        rb"7z\xbc\xaf|Rar!\x1a|\xfd7zXZ|BZh\d1AY|\x28\xb5\x2f\xfd",
        "a compressed archive",
        _UNPACK,
    ),
    (rb"II\*\0....CR|IIR[OS]|IIU\0|FUJIFILMCCD|....ftypcrx ", "a camera RAW", _EXPORT),
    (rb"ID3[\x02-\x04]|fLaC|OggS|RIFF....WAVE|....ftypM4A ", "a sound recording", ""),
    (rb"\0\0\0\x01[\x09\x27\x40\x46\x67]", "a video with no container", "Export it as MP4."),
    (rb"8BPS", "a Photoshop document", _EXPORT),
    (rb"\xff\x0a|\0\0\0\x0cJXL ", "a JPEG XL image", _EXPORT),
    (rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ", "a JPEG 2000 image", _EXPORT),
    (rb"\x76\x2f\x31\x01", "an OpenEXR image", _EXPORT),
    (rb"\0\0\x01\0[^\0]\0", "a Windows icon", _EXPORT),
    (rb"P[1-7]\s+[#\d]", "a Netpbm image", _EXPORT),
    (rb".{128}DICM", "a DICOM image", _EXPORT),
    (rb"\x89HDF", "an HDF5 file", ""),
    (rb"....TFL3", "a TensorFlow Lite model", ""),
    (rb'....\0\0\0\0\{"', "a safetensors file", ""),
    (rb"\x80[\x02-\x05]", "a Python pickle", ""),
    (rb"\x7fELF|MZ\x90\0", "a program", ""),
)
_TEXT_KINDS = (
    (
        rb"version https://git-lfs",
        "a Git LFS pointer",
        "Run `git lfs pull` in its repository to fetch the real file.",
    ),
    (
        rb"(\.\./)*(\.git)?/annex/objects/",
        "a git-annex pointer",
        "Run `git annex get` in its repository to fetch the real file.",
    ),
    (
        rb"(?i)(?=<).*?<(!doctype html|html|head|body)\b",
        "an HTML web page",
        "Download the raw file, not the page that shows it.",
    ),
    (rb"(?i)(?=<).*?<(!doctype )?svg\b", "an SVG drawing", _EXPORT),
    (rb"<\?xml", "an XML document", "If it was downloaded, it may hold the server's error."),
    (rb"https?://\S+\s*$", "a URL", "Download the file and use its contents."),
    (rb'\{\s*["}]|\[\s*[-\[\]{"\d]', "JSON", ""),
    (rb"iVBORw0KGgo|/9j/|data:image/", "base64 text", "Decode it and use the bytes."),
)


def image_format(head: bytes) -> str | None:
    """One of png, jpeg, webp, avif, gif, bmp, tiff, heic and npy, or None."""
    head = bytes(head[:_HEAD_BYTES])
    if head[4:8] == b"ftyp":
        end = min(int.from_bytes(head[:4], "big"), len(head))
        brands = {head[start : start + 4] for start in (8, *range(16, end, 4))}
        return "avif" if brands & _AVIF_BRANDS else "heic" if brands & _HEIC_BRANDS else None
    for name, signature in _IMAGE_SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return name
    return None


def video_demuxer(head: bytes) -> str | None:
    head = bytes(head[:_HEAD_BYTES])
    found = (name for name, start in _VIDEO_SIGNATURES.items() if re.match(start, head, re.DOTALL))
    return None if image_format(head) else next(found, None)


def video_format(head: bytes) -> str | None:
    """That in which a video comes back: its own if it is mov, webm or mkv, and else mp4."""
    if (demuxer := video_demuxer(head)) == "matroska":
        return "webm" if b"webm" in bytes(head[:64]) else "mkv"
    is_quicktime = demuxer == "mov" and (head[4:8] != b"ftyp" or head[8:12] == b"qt  ")
    return "mov" if is_quicktime else demuxer and "mp4"


def media_format(head: bytes) -> str | None:
    return image_format(head) or video_format(head)


def describe(head: bytes) -> str:
    """Completes "The file is …", without quoting the file."""
    return _identify(head)[0]


def advice(head: bytes) -> str:
    """The usual fix when this kind of file turns up in place of another, or ""."""
    return _identify(head)[1]


def _identify(head: bytes) -> tuple[str, str]:
    head = bytes(head[:_HEAD_BYTES])
    if not head:
        return "empty", "Check that the upload or download finished."
    if name := image_format(head):
        return _IMAGE_NAMES[name], ""
    if video_demuxer(head):
        return "a video", _AS_A_CLIP
    text = head.removeprefix(codecs.BOM_UTF8).lstrip()
    for subject, kinds in ((head, _BINARY_KINDS), (text, _TEXT_KINDS)):
        for signature, description, fix in kinds:
            if re.match(signature, subject, re.DOTALL):
                return description, fix
    return "plain text" if _is_text(head) else "of an unknown kind", ""


def _is_text(head: bytes) -> bool:
    try:
        # Incremental, because the head may end inside a character.
        text = codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return False
    return bool(text) and not re.search(r"[\0-\x08\x0e-\x1a]", text)
