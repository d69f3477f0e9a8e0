"""The one image loader, for detection, evaluation and calibration alike."""

import struct
import warnings
from pathlib import Path
from typing import IO, Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from edge_yolo.core.errors import InputError
from edge_yolo.core.files import PathLike, read_bytes, unreadable, write_whole
from edge_yolo.core.limits import MAX_PIXELS
from edge_yolo.core.spec import Size

_PIXEL_LIMIT = f"The limit is {MAX_PIXELS // 10**6} megapixels: scale it down or cut it up."

# HEIC is listed so that a phone's photos get a message instead of being passed over.
IMAGE_SUFFIXES = frozenset({
    ".avif", ".bmp", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg",
    ".mpo", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp",
})  # fmt: skip
_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "TIFF", "WEBP", "JPEG2000", "GIF", "AVIF")

# EXIF orientation: whether to swap rows and columns, and then cv2.flip's code.
_TURNS = {
    2: (False, 1),
    3: (False, -1),
    4: (False, 0),
    5: (True, None),
    6: (True, 1),
    7: (True, -1),
    8: (True, 0),
}


def read_image(path: PathLike) -> NDArray[np.uint8]:
    """Upright H x W x 3 BGR. 16-bit samples are scaled and alpha is dropped."""
    _, orientation = _read_header(path)  # first, so that a picture past the limit is never read
    content = read_bytes(path)
    # Pillow tells what is wrong with a file, but OpenCV decodes it in half the time.
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)
    if pixels is None:
        raise InputError(
            f"{path}: the picture is cut short or damaged, or uses an encoding that OpenCV lacks. "
            "Copy it again, or save it as JPEG or PNG."
        )
    swap, flip = _TURNS.get(orientation, (False, None))
    if swap:
        pixels = cv2.transpose(pixels)
    return cast("NDArray[np.uint8]", pixels if flip is None else cv2.flip(pixels, flip))


def image_size(path: PathLike) -> Size:
    """The height and width that `read_image` gives, from the header alone."""
    (height, width), orientation = _read_header(path)
    return (width, height) if _TURNS.get(orientation, (False,))[0] else (height, width)


def check_pixel_count(origin: object, height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise InputError(f"{origin}: it declares {width}x{height} pixels. {_PIXEL_LIMIT}")


def _read_header(path: PathLike) -> tuple[Size, Any]:
    """The stored size and the EXIF orientation."""
    try:
        with open(path, "rb", buffering=4096) as file:  # noqa: PTH123
            header = plain_header(file)
            if header is None or 0 in header[0]:
                file.seek(0)
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # about size and EXIF, both of which are dealt with here
                    header = _header_by_pillow(path, file)
    except OSError as error:
        raise unreadable(path, error) from None
    check_pixel_count(path, *header[0])
    return header


def _header_by_pillow(path: PathLike, file: IO[bytes]) -> tuple[Size, Any]:
    start = file.read(16)
    if not start:
        raise InputError(f"{path}: the file is empty. Copy it again.")
    Image.init()
    try:
        image = Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
    except Image.DecompressionBombError:
        raise InputError(f"{path}: it declares too many pixels. {_PIXEL_LIMIT}") from None
    except (OSError, ValueError):
        if start[4:10] in (b"ftyphe", b"ftypmi"):
            raise InputError(f"{path}: HEIC pictures cannot be read. Save it as JPEG or PNG.") from None
        raise InputError(
            f"{path}: not an image, or its header is damaged; it starts with {start!r}. "
            "Expected JPEG, PNG, WebP, BMP or TIFF."
        ) from None
    exif = Image.Exif()
    try:
        exif.load(image.info.get("exif", b""))
    except Exception:  # Pillow raises many types here; as in any viewer, unreadable EXIF means no turn
        return (image.height, image.width), None
    return (image.height, image.width), exif.get(ExifTags.Base.Orientation)


def encode_image(bgr: NDArray[np.uint8], suffix: str) -> bytes:
    try:
        done, encoded = cv2.imencode(suffix, bgr)
    except cv2.error:
        done = False
    if not done:
        raise InputError(f"A {bgr.shape[1]}x{bgr.shape[0]} picture cannot be saved as {suffix!r}. Use .png.")
    return encoded.tobytes()


def write_image(path: PathLike, bgr: NDArray[np.uint8]) -> None:
    """In the format that the suffix names, whole or not at all."""
    write_whole(Path(path), encode_image(bgr, Path(path).suffix))


Header = tuple[Size, int | None]  # the stored height and width, and the EXIF orientation

_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_CHUNK = struct.Struct(">I4s")
_SEGMENT = struct.Struct(">HHxHH")  # a JPEG marker and its length; then, in a frame header, the size
_FRAME_MARKERS, _EXIF_MARKER, _SCAN_MARKER = (0xFFC0, 0xFFC1, 0xFFC2), 0xFFE1, 0xFFDA
_EXIF_START = b"Exif\0\0"
_BYTE_ORDERS = {b"II*\0": "<", b"MM\0*": ">"}
_ORIENTATION_TAG, _SHORT = 0x0112, 3
_MOST_PARTS, _MOST_EXIF_BYTES = 256, 2**16


def plain_header(file: IO[bytes]) -> Header | None:
    """None leaves the file to Pillow: it is of another kind, or anything about it is unusual."""
    start = file.read(24)
    try:
        if start.startswith(b"\xff\xd8"):
            return _jpeg(file)
        if start.startswith(_PNG_START):
            width, height = struct.unpack_from(">II", start, len(_PNG_START))
            return _png(file, (height, width))
    except (struct.error, KeyError):
        pass
    return None


def _jpeg(file: IO[bytes]) -> Header | None:
    at, size, orientation = 2, None, None
    for _ in range(_MOST_PARTS):
        file.seek(at)
        marker, length, height, width = _SEGMENT.unpack(file.read(_SEGMENT.size))
        if marker == _SCAN_MARKER:
            return size and (size, orientation)
        if not 0xFFC0 <= marker < 0xFFFF or length < 2:
            break
        if marker in _FRAME_MARKERS:
            size = height, width
        elif marker == _EXIF_MARKER and orientation is None:
            file.seek(at + 4)
            if (content := file.read(length - 2)).startswith(_EXIF_START):
                orientation = _orientation(content)
        at += 2 + length
    return None


def _png(file: IO[bytes], size: Size) -> Header | None:
    at, orientation = 8, None
    for _ in range(_MOST_PARTS):
        file.seek(at)
        length, kind = _CHUNK.unpack(file.read(_CHUNK.size))
        if kind == b"IDAT":
            return size, orientation
        if kind == b"eXIf":
            orientation = _orientation(file.read(min(length, _MOST_EXIF_BYTES)))
        at += 12 + length
    return None


def _orientation(exif: bytes) -> int | None:
    """EXIF is a TIFF file, and the tag is in its first directory."""
    tiff = exif.removeprefix(_EXIF_START)
    order = _BYTE_ORDERS[tiff[:4]]
    (directory,) = struct.unpack_from(f"{order}I", tiff, 4)
    (count,) = struct.unpack_from(f"{order}H", tiff, directory)
    entries = tiff[directory + 2 : directory + 2 + 12 * count]
    for tag, kind, _, value in struct.iter_unpack(f"{order}HHIHxx", entries):
        if tag == _ORIENTATION_TAG:
            if kind != _SHORT:
                raise KeyError(kind)
            return int(value)
    return None
