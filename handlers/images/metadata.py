"""Reads a photo's EXIF, XMP and DPI for `metadata=keep`, without what a model makes untrue.

A result is upright, is sRGB and may have another size. So the orientation, the size, colour spaces,
thumbnails, depth and gain maps, and the places of things in the picture are all left behind.
"""

from __future__ import annotations

import io
import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any
from xml.dom import minidom

from PIL import Image
from PIL.ExifTags import IFD, Base

from ..blobs import sniff
from .decode import npy
from .decode.pillow import allowing
from .picture import Metadata

_LARGEST_BLOCK = 65_000
"""What one JPEG segment holds, so that every format keeps the same."""
_NOTHING: tuple[Mapping[Any, Any], Callable[[], Any]] = ({}, Image.Exif)
_SIZE_TAGS = (Base.ExifImageWidth, Base.ExifImageHeight)
# In a TIFF file this directory also says how the pixels are stored, so it is copied by name.
_KEPT_TAGS = {
    Base[name]
    for name in (
        *("ImageDescription", "DocumentName", "Make", "Model", "Software", "HostComputer"),
        *("DateTime", "Artist", "Copyright", "Rating", "RatingPercent", "ResolutionUnit"),
        *("XResolution", "YResolution", "XPTitle", "XPComment", "XPAuthor", "XPKeywords"),
        "XPSubject",
    )
}
_STALE_NAMES = {
    *("Orientation", "ImageWidth", "ImageLength", "PixelXDimension", "PixelYDimension"),
    *("ExifImageWidth", "ExifImageHeight", "ExifInteroperabilityOffset", "SubjectArea"),
    *("SubjectLocation", "FocalPlaneXResolution", "FocalPlaneYResolution", "Regions", "RegionInfo"),
    *("FocalPlaneResolutionUnit", "ColorSpace", "ColorMode", "ICCProfile", "Gamma", "WhitePoint"),
    *("PrimaryChromaticities", "BitsPerSample", "CompressedBitsPerPixel", "SamplesPerPixel"),
    *("ComponentsConfiguration", "PhotometricInterpretation", "Thumbnails", "HasExtendedXMP"),
    "MakerNote",  # it holds previews, and offsets that a copy would break
}
_STALE_NAMESPACES = (
    *("ns.google.com/photos/", "ns.adobe.com/hdr-gain-map/", "ns.adobe.com/camera-raw-settings/"),
    *("ns.apple.com/HDRGainMap/", "ns.adobe.com/xap/1.0/g/img/"),
)


def read(image: bytes | bytearray | Image.Image) -> tuple[Metadata, dict[str, str]]:
    """Takes a file that has been decoded already. The notes name what had to be dropped."""
    dropped = []

    def attempt(name: str, reader: Callable[[], Any]) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                found = reader()
        except Exception:  # parsers raise nearly every built-in type on bad bytes
            dropped.append(f"{name} is damaged")
            return None
        if isinstance(found, bytes) and len(found) > _LARGEST_BLOCK:
            dropped.append(f"{name} is over {_LARGEST_BLOCK:,} bytes")
            return None
        return found

    info, tags = attempt("The metadata", lambda: _opened(image)) or _NOTHING
    kept = Metadata(
        attempt("EXIF", lambda: _fresh_exif(tags())) or b"",
        attempt("XMP", lambda: _fresh_xmp(info.get("xmp") or b"")) or b"",
        attempt("DPI", lambda: _dpi(info)),
    )
    return kept, {"Metadata": f"{' and '.join(dropped)}, and was dropped"} if dropped else {}


def resized(metadata: Metadata, width: int, height: int) -> Metadata:
    """With a result's size in its EXIF."""
    if not metadata.exif:
        return metadata
    exif = Image.Exif()
    exif.load(metadata.exif)
    exif.get_ifd(IFD.Exif).update(zip(_SIZE_TAGS, (width, height), strict=True))
    return replace(metadata, exif=exif.tobytes())


def _opened(image: bytes | bytearray | Image.Image) -> tuple[Mapping[Any, Any], Callable[[], Any]]:
    if isinstance(image, Image.Image):
        return image.info, image.getexif
    if sniff.image_format(bytes(image[:4096])) == "npy":
        image = npy.unwrap_file(bytes(image))
    kind = sniff.image_format(bytes(image[:4096])) or "npy"
    if kind == "npy":
        return _NOTHING
    if kind == "heic":
        import pillow_heif

        opened = Image.Image()
        opened.info = pillow_heif.open_heif(io.BytesIO(image)).info
        return opened.info, opened.getexif
    with allowing(sys.maxsize):
        opened = Image.open(io.BytesIO(image), formats=[kind.upper()])
    if kind == "png":  # its metadata may follow the pixels, and Pillow gets there only by decoding
        after = image.find(b"IDAT")
        if any(image.find(name, after) > 0 for name in (b"eXIf", b"XML:com.adobe.xmp")):
            opened.load()
        return opened.info, lambda: Image.Image.getexif(opened)
    return opened.info, opened.getexif


def _fresh_exif(old: Image.Exif) -> bytes:
    if not old:
        return b""
    stale = {tag for tag in Base if tag.name in _STALE_NAMES}
    new = Image.Exif()
    new.update({tag: old[tag] for tag in _KEPT_TAGS if tag in old} | {Base.Orientation: 1})
    new[IFD.Exif] = {tag: v for tag, v in old.get_ifd(IFD.Exif).items() if tag not in stale}
    new[IFD.Exif][Base.ColorSpace] = 1  # sRGB
    if place := old.get_ifd(IFD.GPSInfo):
        new[IFD.GPSInfo] = place
    content = new.tobytes()
    resized(Metadata(content), 1, 1)  # so that a block that cannot be rewritten fails here
    return content


def _fresh_xmp(packet: bytes | str) -> bytes:
    packet = (packet.encode() if isinstance(packet, str) else packet).strip(b"\0 \t\r\n")
    if not packet or len(packet) > 16 * _LARGEST_BLOCK:
        return packet
    if b"<!DOCTYPE" in packet or b"\0" in packet:  # entities could blow a small packet up
        raise ValueError
    document = minidom.parseString(packet)
    for element in document.getElementsByTagName("*"):
        for attribute in filter(_is_stale, list(element.attributes.values())):
            element.removeAttributeNode(attribute)
        if _is_stale(element) and element.parentNode:
            element.parentNode.removeChild(element)
    return "".join(node.toxml() for node in document.childNodes).encode()


def _is_stale(node: Any) -> bool:
    home = node.namespaceURI or ""
    if node.prefix == "xmlns":
        return False
    return node.localName in _STALE_NAMES or any(part in home for part in _STALE_NAMESPACES)


def _dpi(info: Mapping[Any, Any]) -> tuple[float, float] | None:
    across, down = map(float, info.get("dpi") or (0, 0))
    return (across, down) if 1 < across < 2**16 and 1 < down < 2**16 else None
