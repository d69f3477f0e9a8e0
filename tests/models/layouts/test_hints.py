import pytest

from edge_yolo import InputError
from edge_yolo.core.names import load_names
from edge_yolo.core.options import Options
from edge_yolo.core.spec import parse_size
from edge_yolo.models.layouts.hints import gather_hints


def hints_from(tmp_path, content):
    (tmp_path / "spec.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return gather_hints(Options(spec=tmp_path / "spec.yaml"))


def test_a_spec_saved_on_windows_reads_like_a_clean_one(tmp_path):
    clean = "nc: 2\nanchors:\n  - [10, 13, 16, 30]  # P3/8\nnames: [cat, 狗]\n"
    hints = hints_from(tmp_path, clean)
    assert (hints.family, hints.classes, hints.anchors) == ("yolov5", 2, (((10, 13), (16, 30)),))
    assert hints_from(tmp_path, "\ufeff" + clean.replace("\n", " \r\n\r\n")) == hints


def test_an_input_as_people_write_it(tmp_path):
    clean = hints_from(
        tmp_path, f"family: yolov8\nchannels: gray\nscale: {1 / 255}\nmean: [0.5, 0.4]\nstd: [2]"
    )
    assert (
        hints_from(tmp_path, "family: YOLOv8\nchannels: Grey\nscale: 1/255\nmean: (0.5, 0.4)\nstd: 2")
        == clean
    )


def test_names_that_yaml_would_read_as_other_things_stay_as_written(tmp_path):
    hints = hints_from(tmp_path, "names: [no, on, 010, 1.50, null]")
    assert hints.names == ("no", "on", "010", "1.50", "null")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("anchor: yolov5", "'anchor' is not a key"),
        ("family: yolov55", "'yolov55'; use one of"),
        ("nc: 3\nchanels: bgr", "'chanels' is not a key of a spec. Did you mean 'channels'"),
        ("std: [0.2, 0, 0.2]", "std"),
        ("mean: []", "mean"),
        ("anchors: yolov55", "one of yolov2"),
        ("nc: 3\nanchors: 3", "one list of widths and heights"),
        ("anchors: [[10, 13, 16]]", "one list of widths and heights"),
        ("anchors: [[10, .nan]]", "one list of widths and heights"),
        ("anchors: [[10, .inf]]", "one list of widths and heights"),
        ("imgsz: big", "'big' is not a size"),
        ("classes: many", "classes"),
        ("family: yolov5\n\tclasses: 3", "line 2"),
        ("- 1", "key: value"),
        ("version: 2", "newer edge-yolo"),
        ("family: x\nnames: [café]".encode("cp1252"), "line 2: this is not UTF-8"),
    ],
)
def test_a_bad_spec_is_named_with_its_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=rf"spec\.yaml.*{message}"):
        hints_from(tmp_path, content)


def test_sizes():
    assert parse_size(640) == (640, 640)
    assert {parse_size(size) for size in ("384x640", " 384 X 640", [384, 640])} == {(384, 640)}
    for bad in ("", "0", "-32", "1x2x3", "big", 640.5, "99999"):
        with pytest.raises(InputError, match="is not a size"):
            parse_size(bad)


def test_names_files_as_people_save_them(tmp_path):
    (tmp_path / "a.names").write_bytes("\ufefftraffic light \r\n人\r\n\r\n".encode())
    assert load_names(tmp_path / "a.names") == ("traffic light", "人")
    (tmp_path / "data.yaml").write_text("names:\n  1: dog\n  0: cat\n")
    assert load_names(tmp_path / "data.yaml") == ("cat", "dog")
    coco, voc = load_names("coco"), load_names("voc")
    assert (len(coco), coco[9], len(voc)) == (80, "traffic light", 20)
