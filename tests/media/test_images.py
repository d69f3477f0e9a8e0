import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from edge_yolo.core.errors import InputError
from edge_yolo.media.images import image_size, plain_header, read_image, write_image
from tests.clips import colourful
from tests.damage import RANDOMS

PHOTO = Image.fromarray(colourful())


def difference(bgr, image):
    return np.abs(bgr[..., ::-1].astype(int) - np.asarray(image.convert("RGB"))).mean()


def encoded(kind, **options):
    buffer = io.BytesIO()
    PHOTO.save(buffer, kind, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_turn_is_applied_once(tmp_path, suffix, orientation):
    exif, path = Image.Exif(), tmp_path / f"a.{suffix}"
    exif[ExifTags.Base.Orientation] = orientation
    PHOTO.save(path, quality=98, exif=exif) if suffix != "tiff" else PHOTO.save(path, exif=exif)
    tagged = PHOTO.copy()
    tagged.info["exif"] = exif.tobytes()
    upright = ImageOps.exif_transpose(tagged)
    assert image_size(path) == upright.size[::-1]
    assert difference(read_image(path), upright) < 3


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("café 写真 [1].JPG", "RGB", {"quality": 98}),
        ("a.jpg", "RGB", {"quality": 98, "progressive": True}),
        ("a.jpg", "RGB", {"quality": 98, "comment": bytes(9000)}),
        ("a.jpg", "RGB", {"quality": 98, "exif": b"Exif\0\0nonsense"}),
        ("a.jpg", "CMYK", {"quality": 98}),
        ("a.jpg", "RGB", {"format": "PNG"}),
        *[("a.png", mode, {}) for mode in ("RGBA", "P", "L", "LA", "1")],
        ("a.bmp", "RGB", {}),
    ],
)
def test_other_kinds_of_file_give_the_same_picture(tmp_path, name, mode, options):
    path = tmp_path / name
    PHOTO.convert(mode).save(path, **options)
    path.write_bytes(path.read_bytes() + b"a phone's trailer")
    assert image_size(path) == (48, 64)
    assert difference(read_image(path), PHOTO.convert(mode)) < 3


@pytest.mark.parametrize("name", ["a.png", "a.tiff"])
def test_16_bits_are_scaled_and_not_clipped(tmp_path, name):
    grey = PHOTO.convert("L")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(tmp_path / name)
    assert difference(read_image(tmp_path / name), grey) < 1


def png_declaring(side):
    data = encoded("PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"<html>404</html>", "not an image.*<html>"),
        (b"\0\0\0\x18ftypheic\0\0\0\0", "HEIC"),
        (encoded("JPEG", quality=98)[:-300], "cut short"),
        (encoded("JPEG", quality=98, progressive=True)[:-300], "cut short"),
        (encoded("PNG")[:-200], "cut short"),
        (png_declaring(60000), "160 megapixels"),
        (png_declaring(13000), "13000x13000"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, cause):
    (tmp_path / "bad.jpg").write_bytes(content)
    with pytest.raises(InputError, match=f"bad.jpg: .*{cause}"):
        read_image(tmp_path / "bad.jpg")


def test_writing(tmp_path):
    write_image(tmp_path / "新" / "写真.png", colourful()[..., ::-1])
    assert np.array_equal(Image.open(tmp_path / "新" / "写真.png"), colourful())
    with pytest.raises(InputError, match="xyz"):
        write_image(tmp_path / "a.xyz", colourful())


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("byte_order", "<>")
def test_a_cameras_header_is_read_without_pillow(kind, byte_order):
    exif = Image.Exif()
    exif.endian = byte_order
    exif.update({ExifTags.Base.ImageDescription: "x" * 30_000, ExifTags.Base.Orientation: 6})
    content = encoded(kind, exif=exif, icc_profile=bytes(range(256)) * 400)
    assert plain_header(io.BytesIO(content)) == ((48, 64), 6)


@settings(max_examples=200)
@given(st.sampled_from(["JPEG", "PNG"]), RANDOMS)
def test_a_damaged_header_is_refused_or_gives_the_size_of_the_pixels(tmp_path_factory, kind, random):
    exif, path = Image.Exif(), tmp_path_factory.getbasetemp() / "damaged.jpg"
    exif[ExifTags.Base.Orientation] = 6
    content = bytearray(encoded(kind, exif=exif))
    content[random.randrange(220)] ^= 1 << random.randrange(8)
    path.write_bytes(content)
    try:
        pixels = read_image(path)
    except InputError as error:
        assert path.name in str(error)
    else:
        assert image_size(path) == pixels.shape[:2]
