import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from edge_yolo.core.errors import InputError
from edge_yolo.datasets.reader import read_dataset
from tests.squares import save_coco, save_picture

ROWS = "0 0.25 0.5 0.125 0.25\n1 0.5 0.25 0.5 0.5\n"
BOXES = [[18, 24, 12, 16], [24, 0, 48, 32]]
NAMES = "names: [cat, traffic light]\n"


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(files):
    for name, text in files.items():
        path = Path("set", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        save_picture(path) if text is None else path.write_bytes(text.encode())


def usual(rows=ROWS, yaml=""):
    make({"data.yaml": f"{NAMES}val: images\n{yaml}", "images/a.b.jpg": None, "labels/a.b.txt": rows})
    return read_dataset("set")


SPLIT = {
    "images/val/a.png": None,
    "labels/val/a.txt": ROWS,
    "images/train/t.png": None,
    "labels/train/t.txt": ROWS + ROWS.replace("0.25", "0.3"),
}


@pytest.mark.parametrize(
    ("files", "arguments"),
    [
        ({**SPLIT, "data.yaml": f"{NAMES}train: images/train\nval: images/val"}, ["set/data.yaml"]),
        ({**SPLIT, "pets.yml": f"{NAMES}path: C:\\sets\\pets\nval: [images\\val]"}, ["set"]),
        (
            {
                **SPLIT,
                "cfg/d.yaml": "names: {1: traffic light, 0: cat}\npath: ..\nval: v.txt",
                "v.txt": "./images/val/a.png\r\n\r\n",
            },
            ["set/cfg/d.yaml"],
        ),
        (
            {
                "data.yaml": f"{NAMES}val: ../valid/images",
                "valid/images/a.png": None,
                "valid/labels/a.txt": ROWS,
            },
            ["set"],
        ),
        ({**SPLIT, "classes.txt": "\ufeffcat\r\ntraffic light \r\n"}, ["set"]),
        (
            {
                "a.png": None,
                "a.txt": ROWS,
                "._a.png": "",
                "obj.names": "cat\ntraffic light",
                "notes.json": "{}",
            },
            ["set"],
        ),
        (
            {"images/a.png": None, "labels/a.txt": ROWS, "labels/classes.txt": "cat\ntraffic light"},
            ["set/labels"],
        ),
        (
            {"photos/a.png": None, "rows/a.txt": ROWS, "rows/classes.txt": "cat\ntraffic light"},
            ["set/rows", "set/photos"],
        ),
    ],
)
def test_each_layout_gives_the_same_data_set(files, arguments, caplog):
    make(files)
    dataset = read_dataset(*arguments)
    assert (dataset.names, dataset.xywh.tolist(), dataset.class_id.tolist()) == (
        ("cat", "traffic light"),
        BOXES,
        [0, 1],
    )
    assert [Path(path).name for path in dataset.paths] == ["a.png"]
    assert not caplog.messages


def test_pictures_outside_the_images_folder_are_no_part_of_the_set():
    make({"images/a.png": None, "labels/a.txt": ROWS, "runs/curve.png": None})
    assert read_dataset("set").paths == ["set/images/a.png"]


def test_splits():
    make(SPLIT)
    assert (
        len(read_dataset("set", usual_split="train").xywh)
        == len(read_dataset("set", split="train").xywh)
        == 4
    )
    with pytest.raises(InputError, match="no split named 'test'"):
        read_dataset("set", split="test")


@pytest.mark.parametrize(
    ("rows", "yaml"),
    [
        ("\ufeff\r\n0\t0.25  .5 1.25e-1 0.25 \r\n\r\n1.0 0.5 0.25 0.5 0.5", ""),
        ("0 0.1875 0.375 0.3125 0.5 0.25 0.625\n1 0.25 -0.01 0.75 0 0.75 0.5 0.25 0.5\n", ""),
        (ROWS.replace("\n", " 0.9 0.9 0.1 0.1\n"), "kpt_shape: [2, 2]"),
    ],
)
def test_rows_as_saved_polygons_and_keypoints(rows, yaml):
    assert usual(rows, yaml).xywh.tolist() == BOXES


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("0,0.5,0.5,0.1,0.1", "commas"),
        ("cat 0.5 0.5 0.1 0.1", "class id"),
        ("0 0.5 0.5 0.1", "4 values"),
        ("0 0.5 0.5 0.1 0.1 0.9", "6 values"),
        ("2 0.5 0.5 0.1 0.1", "0 to 1"),
        ("0.5 0.5 0.5 0.1 0.1", "whole number"),
        *[
            (f"0 {box}", "fractions")
            for box in ("48 32 10 10", "nan 0.5 0.1 0.1", "0.5 0.5 -0.1 0.1", "1 1 9 9 1 9")
        ],
    ],
)
def test_a_bad_row_is_named(row, cause):
    with pytest.raises(InputError, match=rf"a.b.txt, line 4: .*{cause}"):
        usual(f"{ROWS}\n{row}\n")


def test_empty_missing_and_orphaned_label_files(caplog):
    make(
        {
            "images/empty.png": None,
            "labels/empty.txt": "",
            "images/missing.png": None,
            "labels/orphan.txt": ROWS,
        }
    )
    dataset = usual()
    assert len(dataset.paths) == 3
    assert dataset.unlabelled == ("set/images/missing.png",)
    assert [Path(message).name for message in caplog.messages] == ["orphan.txt.", "missing.png."]


def test_labels_are_scaled_by_the_upright_size():
    usual()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (64, 96)).save("set/images/a.b.jpg", exif=exif)
    assert read_dataset("set").xywh.tolist() == BOXES


@pytest.fixture
def coco():
    path = save_coco(Path("set"), [[(2, 1, 0)], [(0, 0, 1)]])
    return path, json.loads(path.read_text())


def test_coco_as_other_tools_write_it(coco):
    path, document = coco
    document["categories"] = [{"id": 0, "name": "red"}, *document["categories"][::-1]]
    document["images"] = [
        {"id": str(i["id"]), "file_name": f"D:\\shots\\{i['file_name']}"} for i in document["images"]
    ]
    document["annotations"][0] |= {"bbox": ["16", "0", "16.0", 16], "iscrowd": 1, "area": 99}
    path.write_text("\ufeff" + json.dumps(document), "utf-8")
    dataset = read_dataset("set")
    assert (dataset.names, dataset.class_id.tolist()) == (("red", "green", "blue"), [2, 0])
    assert dataset.paths == ["set/images/0.png", "set/images/1.png"]
    assert np.array_equal(dataset.sizes, [(64, 96)] * 2)
    assert dataset.xywh.tolist() == [[16, 0, 16, 16], [0, 16, 16, 16]]
    assert (dataset.crowd.tolist(), dataset.area.tolist()) == ([True, False], [99, 256])


@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        ("annotations", {"image_id": 7}, r"annotations\[1\] has image_id 7"),
        ("annotations", {"category_id": 1}, r"annotations\[1\] has category_id 1"),
        ("annotations", {"bbox": [1, 2, 3]}, r"annotations\[1\].bbox"),
        ("annotations", {"bbox": [9, 9, -3, 3]}, r"annotations\[1\] has the bbox"),
        ("images", {"file_name": "0.png"}, "2 images have the file name 0.png"),
        ("images", {"id": 50}, "more than one image has the id 50"),
    ],
)
def test_bad_coco_is_named(coco, part, change, cause):
    path, document = coco
    document[part][1] |= change
    path.write_text(json.dumps(document))
    with pytest.raises(InputError, match=f"labels.json: .*{cause}"):
        read_dataset(path)


# From Python 3.13, a trailing comma is reported on its own line, not on the brace's.
@pytest.mark.parametrize(("last", "line"), [("}", "[23]"), ('"a": NaN}', "3")])
def test_broken_json_is_named_with_its_line(coco, last, line):
    coco[0].write_text('{\n"images": [],\n' + last)
    with pytest.raises(InputError, match=f"line {line}: not valid JSON"):
        read_dataset(coco[0])


def test_a_crowd_flag_that_went_through_a_table(coco):
    path, document = coco
    for annotation, flag in zip(document["annotations"], (1.0, 0.0), strict=True):
        annotation["iscrowd"] = flag
    path.write_text(json.dumps(document))
    assert read_dataset(path).crowd.tolist() == [True, False]


@pytest.mark.parametrize("more", [ROWS, "1 1.26 0.5 0.1 0.1\n", "0 0.5 -0.2 0.1 0.1\n", "0 0.5 0.5 0 0.1\n"])
def test_labels_that_no_detector_could_match_are_left_out(more):
    dataset = usual(ROWS + more)
    assert dataset.xywh.tolist() == BOXES
    assert dataset.repeated_labels + dataset.invisible_labels == more.count("\n")


def test_the_same_holds_for_coco(coco):
    path, document = coco
    first = document["annotations"][0]
    document["annotations"] += [first | {"id": 9}, first | {"bbox": [96, 0, 9, 9]}]
    path.write_text(json.dumps(document))
    assert read_dataset(path).xywh.tolist() == [[16, 0, 16, 16], [0, 16, 16, 16]]


def test_a_label_is_clipped_to_the_picture_as_detections_are():
    dataset = usual("0 1 0.5 0.5 0.5")
    assert (dataset.xywh.tolist(), dataset.area.tolist()) == ([[72, 16, 24, 32]], [24 * 32])


def test_many_labels_off_the_picture_are_refused():
    with pytest.raises(InputError, match="6 of its 8 labels lie wholly outside"):
        usual(ROWS + "".join(f"0 1.3 0.{n} 0.1 0.1\n" for n in range(1, 7)))


def test_two_outlines_in_one_box_are_two_objects_and_keep_their_masks():
    upper, lower = "0 0.25 0.25 0.5 0.25 0.5 0.5\n", "0 0.25 0.25 0.25 0.5 0.5 0.5\n"
    masks = [label.segmentation for label in usual(upper + upper + lower).read_masks_and_keypoints()]
    assert masks == [[[24, 16, 48, 16, 48, 32]], [[24, 16, 24, 32, 48, 32]]]


@pytest.mark.parametrize(
    ("columns", "repeats"),
    [("0.9 1", 1), ("0.9 0", 1), ("0.9 7", 1), ("0.9 0.8", 5), ("0.3 0.4 1 0.5 0.3 1", 5)],
)
def test_a_box_with_more_columns_is_no_polygon(columns, repeats):
    with pytest.raises(InputError, match=r"a\.b\.txt.*confidence or track id"):
        usual(ROWS.replace("\n", f" {columns}\n") * repeats)


def test_a_triangle_on_the_bottom_edge_is_one_among_other_polygons():
    assert len(usual("0 0.25 0.5 0.5 0.5 0.5 1\n1 0.1 0.1 0.2 0.1 0.2 0.2 0.1 0.2").xywh) == 2


@pytest.mark.parametrize("entry", ["path: {0}\nval: images/val", "val: {0}/images/val", "val: list.txt"])
def test_a_copied_set_is_read_and_not_its_original(entry):
    original = Path("set").absolute()
    make({**SPLIT, "data.yaml": NAMES + entry.format(original), "list.txt": f"{original}/images/val/a.png"})
    shutil.copytree("set", "copy")
    Path("copy/labels/val/a.txt").write_text(ROWS.splitlines()[0])
    assert (read_dataset("copy").xywh.tolist(), read_dataset("set").xywh.tolist()) == (BOXES[:1], BOXES)


def test_a_path_to_other_images_than_those_beside_it_is_refused():
    make({**SPLIT, "data.yaml": f"{NAMES}path: {Path('old').absolute()}\nval: images/val"})
    shutil.copytree("set", "old", ignore=shutil.ignore_patterns("*.yaml"))
    with pytest.raises(InputError, match=r"old/images/val or those at set/images/val"):
        read_dataset("set")
    assert read_dataset("set", "old/images/val").paths == ["old/images/val/a.png"]


def test_training_images_are_scored_only_when_asked_for():
    make({**SPLIT, "data.yaml": f"{NAMES}train: images/train"})
    with pytest.raises(InputError, match="--split train"):
        read_dataset("set")
    assert read_dataset("set", split="train").paths == ["set/images/train/t.png"]
