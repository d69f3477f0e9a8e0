import io
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from edge_yolo.core.errors import InputError
from edge_yolo.media.sources import expand, frames
from tests.clips import colourful, save_clip
from tests.squares import save_picture


@pytest.fixture
def shots(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("b.PNG", "a [1].png", "a 1.png", "._b.png", "more/c.png"):
        save_picture(Path("shots [1]", name))
    Path("shots [1]/a.txt").write_text("0 0.5 0.5 0.1 0.1")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("shots [1]", ["a 1.png", "a [1].png", "b.PNG"]),
        ("shots [1]/a [1].png", ["a [1].png"]),
        ("shots [1]/a*", ["a 1.png", "a [1].png"]),
        ("shots [1]/**", ["a 1.png", "a [1].png", "b.PNG", "c.png"]),
        ("*/*/c.png", ["c.png"]),
    ],
)
def test_folders_and_globs(shots, given, expected):
    assert [Path(frame.source).name for frame in frames(given)] == expected


def test_an_image_with_no_suffix_is_no_camera(shots):
    Path("shots [1]/b.PNG").rename("0")
    assert [source.kind for source in expand("0")] == ["image"]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("nowhere.jpg", "No such file"),
        ("x" * 300, "too long"),
        ("*.jpg", "no image or video"),
        (".", "subfolders"),
        ("", "empty"),
        *[(live, "cameras") for live in (0, "7", "/dev/video63", "csi://0", "gst://videotestsrc")],
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_source_raises_or_is_reported_while_the_rest_are_read(shots, given, cause):
    with pytest.raises(InputError, match=cause):
        list(frames(given))
    errors = []
    assert len(list(frames([given, "shots [1]"], errors.append))) == 3
    assert len(errors) == 1


def test_a_password_is_not_repeated():
    with pytest.raises(InputError, match="cameras") as refusal:
        expand("rtsp://admin:hunter2@camera.invalid/1")
    assert "hunter2" not in str(refusal.value)


def test_the_demo_lasts_as_long_as_asked():
    assert [frame.index for frame in frames("demo://", duration_s=0.1)] == [0, 1, 2]


def test_every_page_of_a_tiff_is_a_frame_and_a_thumbnail_is_not(tmp_path):
    with TiffImagePlugin.AppendingTiffWriter(content := io.BytesIO()) as file:
        for level, kind in ((10, 0), (20, 1), (30, 2), (40, 2)):
            Image.new("RGB", (level, 8), (level, 0, 0)).save(file, "TIFF", tiffinfo={254: kind})
            file.newFrame()
    (tmp_path / "scan.tif").write_bytes(content.getvalue())
    found = [(frame.index, frame.size, frame.planes[0][0, 0, 2]) for frame in frames(tmp_path)]
    assert found == [(0, (8, 10), 10), (1, (8, 30), 30), (2, (8, 40), 40)]


@pytest.mark.parametrize("white", [1, 255])
@pytest.mark.parametrize("grey", [False, True])
def test_a_tiff_of_floats_is_scaled(tmp_path, white, grey):
    picture = colourful()[..., :1].repeat(3, axis=2) if grey else colourful()
    floats = (picture[..., 0] if grey else picture).astype("f4") * white / 255
    cv2.imwrite(str(tmp_path / "a.tif"), floats, [cv2.IMWRITE_TIFF_COMPRESSION, 1])
    (frame,) = frames(tmp_path)
    assert np.abs(frame.planes[0] - picture.astype(int)).max() <= 2


def test_a_tiff_of_floats_as_opencv_4_saves_it(tmp_path):
    """That is in LogLuv, which keeps colour to about 2%."""
    log_luv = [cv2.IMWRITE_TIFF_COMPRESSION, cv2.IMWRITE_TIFF_COMPRESSION_SGILOG]
    cv2.imwrite(str(tmp_path / "a.tif"), colourful().astype("f4") / 255, log_luv)
    (frame,) = frames(tmp_path)
    assert np.abs(frame.planes[0] - colourful().astype(int)).max() <= 6


def test_a_recorders_dav_file_in_a_folder_is_read(tmp_path):
    """Many recorders write plain H.264 under this suffix; FFmpeg goes by the content."""
    save_clip(tmp_path / "a.h264", colourful()).rename(tmp_path / "a.dav")
    assert len(list(frames(tmp_path))) == 10


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("bits", [10, 12, 16])
def test_fewer_bits_than_the_samples_hold_do_not_read_as_black(tmp_path, name, bits):
    cv2.imwrite(str(tmp_path / name), (colourful() / 255 * (2**bits - 1)).round().astype("u2"))
    assert np.abs(next(frames(tmp_path)).planes[0] - colourful().astype(int)).max() <= 1


def test_what_a_folder_holds_and_is_not_read_is_named(shots, caplog):
    list(frames("shots [1]"))
    assert not caplog.text
    Path("shots [1]/raw.cr2").touch()
    pictures = [Image.new("RGB", (8, 8), colour) for colour in ("red", "blue")]
    for name in ("moving.png", "moving.webp"):
        pictures[0].save(f"shots [1]/{name}", save_all=True, append_images=pictures[1:])
    list(frames("shots [1]", on_error=lambda error: None))
    assert all(name in caplog.text for name in ("raw.cr2", "moving.png", "moving.webp"))
