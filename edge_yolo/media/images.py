"""The one image loader, for detection, evaluation and calibration alike."""

import io
import itertools
import struct
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from edge_yolo.core.errors import InputError
from edge_yolo.core.files import PathLike, read_bytes, unreadable, write_whole
from edge_yolo.core.limits import MAX_FILE_BYTES, PIXEL_ADVICE, check_pixel_count
from edge_yolo.core.log import log
from edge_yolo.core.spec import Size

# HEIC is listed so that a phone's photos get a message instead of being passed over.
IMAGE_SUFFIXES = frozenset({
    ".avif", ".bmp", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg",
    ".mpo", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp",
})  # fmt: skip
_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "TIFF", "WEBP", "JPEG2000", "GIF", "AVIF")
_AS_STORED = cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0")
_FLOAT, _THUMBNAIL_OR_MASK = 3, 0b101  # in TIFF's SampleFormat and NewSubfileType
_LOG_LUV = 34676  # the compression in which OpenCV 4 saves colour floats, which it stores as integers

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
    """Upright H x W x 3 BGR, of the first page. Deeper samples are scaled and alpha is dropped."""
    _, orientation = _read_header(path)  # first, so that a picture past the limit is never read
    return _decode(path, read_bytes(path), orientation)


def read_pages(path: PathLike) -> Iterator[NDArray[np.uint8]]:
    """As `read_image`, and then a TIFF's later pages, less its thumbnails and masks."""
    _, orientation = _read_header(path)
    content = read_bytes(path)
    yield _decode(path, content, orientation)
    if content.startswith(b"GIF8") or content[30:34] == b"ANIM" or b"\0\0\0\x08acTL" in content[:256]:
        log.warning(
            "%s may be an animation; only its first picture is read. For all, save it as a video.", path
        )
    for page in _later_pages(path, content):
        yield _decode(path, content, None, page)


def decode_image(origin: str, content: bytes) -> NDArray[np.uint8]:
    """As `read_image`, of a picture that is in memory."""
    return _decode(origin, content, _header_of(origin, io.BytesIO(content))[1])


def _later_pages(path: PathLike, content: bytes) -> Iterator[int]:
    for page, tags in enumerate(_tiff_pages(content) if content.startswith(_TIFF_STARTS) else ()):
        if page and not tags.get(ExifTags.Base.NewSubfileType, 0) & _THUMBNAIL_OR_MASK:
            check_pixel_count(path, *_tiff_size(tags))
            yield page


def _tiff_pages(content: bytes) -> Iterator[Any]:
    """Each page's tags. Pillow reads those even where it cannot read the samples, such as RGB floats."""
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    file, visited = io.BytesIO(content), {0}
    tags = ImageFileDirectory_v2(content[: 16 if b"+" in content[2:4] else 8])
    while tags.next not in visited:
        visited.add(tags.next)
        file.seek(min(tags.next, len(content)))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a damaged page is reported when it is decoded
            tags.load(file)
        yield tags


def _tiff_size(tags: Any) -> Size:
    height, width = (tags.get(tag) for tag in (ExifTags.Base.ImageLength, ExifTags.Base.ImageWidth))
    return (height, width) if isinstance(height, int) and isinstance(width, int) else (0, 0)


def _tiff_pixels(content: bytes, page: int) -> Any:
    """OpenCV gives no 8-bit picture of floats, so those are read as they are and scaled here."""
    tags: Any = next(itertools.islice(_tiff_pages(content), page, None), {})
    packed = tags.get(ExifTags.Base.Compression) == _LOG_LUV
    floats = packed or _FLOAT in tags.get(ExifTags.Base.SampleFormat, ())
    flags = cv2.IMREAD_UNCHANGED if floats else _AS_STORED
    done, pages = cv2.imdecodemulti(np.frombuffer(content, np.uint8), flags, None, (page, page + 1))
    if not done or not floats:
        return pages[0] if done else None
    samples = np.nan_to_num(np.atleast_3d(pages[0])[..., :3], posinf=0, neginf=0).clip(min=0)
    # Floats run to 1 by custom, with highlights a little over; else to 255, or to whatever they measure.
    top = float(samples.max())
    white = 1 if top <= 2 else max(top, 255)
    pixels = cv2.convertScaleAbs(samples, alpha=255 / white)
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2BGR) if pixels.ndim == 2 else pixels


def _brightened(content: bytes, black: Any) -> Any:
    """Industrial cameras store 10 or 12 bits in 16-bit samples, which then read as black."""
    deep = cv2.imdecode(np.frombuffer(content, np.uint8), _AS_STORED | cv2.IMREAD_ANYDEPTH)
    if deep is None or deep.dtype != np.uint16 or (top := int(deep.max())) >= 2**12:
        return black
    return cv2.convertScaleAbs(deep, alpha=255 / (2**12 - 1 if top >= 2**10 else 2**10 - 1))


def _decode(path: PathLike, content: bytes, orientation: Any, page: int = 0) -> NDArray[np.uint8]:
    # Pillow tells what is wrong with a file, but OpenCV decodes it in half the time.
    try:
        if content.startswith(_TIFF_STARTS):
            pixels = _tiff_pixels(content, page)
        else:
            pixels = cv2.imdecode(np.frombuffer(content, np.uint8), _AS_STORED)
    except cv2.error:
        pixels = None
    if pixels is None:
        raise InputError(
            f"{path}: {f'page {page + 1}' if page else 'the picture'} is cut short or damaged, or uses an "
            "encoding that OpenCV lacks. Copy it again, or save it as JPEG or PNG."
        )
    if not page and pixels[::32, ::32].max() <= 16 and not content.startswith(b"\xff\xd8"):
        pixels = _brightened(content, pixels)
    swap, flip = _TURNS.get(orientation, (False, None))
    if swap:
        pixels = cv2.transpose(pixels)
    return cast("NDArray[np.uint8]", pixels if flip is None else cv2.flip(pixels, flip))


def image_size(path: PathLike) -> Size:
    """The height and width that `read_image` gives, from the header alone."""
    (height, width), orientation = _read_header(path)
    return (width, height) if _TURNS.get(orientation, (False,))[0] else (height, width)


def _read_header(path: PathLike) -> tuple[Size, Any]:
    """The stored size and the EXIF orientation."""
    try:
        with open(path, "rb", buffering=4096) as file:  # noqa: PTH123
            return _header_of(path, file)
    except OSError as error:
        raise unreadable(path, error) from None


def _header_of(path: PathLike, file: IO[bytes]) -> tuple[Size, Any]:
    header = plain_header(file)
    if header is None or 0 in header[0]:
        file.seek(0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about size and EXIF, both of which are dealt with here
            header = _header_by_pillow(path, file)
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
        raise InputError(f"{path}: it declares too many pixels. {PIXEL_ADVICE}") from None
    except (OSError, ValueError):
        if start.startswith(_TIFF_STARTS) and len(start) == 16:
            file.seek(0)
            if all(size := _tiff_size(next(_tiff_pages(file.read(MAX_FILE_BYTES)), {}))):
                return size, None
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


def small_jpeg(bgr: NDArray[np.uint8], longest_side: int = 1280, quality: int = 82) -> bytes:
    picture: Any = bgr
    if (scale := longest_side / max(bgr.shape)) < 1:
        picture = cv2.resize(bgr, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    return cv2.imencode(".jpg", picture, (cv2.IMWRITE_JPEG_QUALITY, quality))[1].tobytes()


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
