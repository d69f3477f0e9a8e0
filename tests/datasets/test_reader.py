import json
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
    "labels/train/t.txt": ROWS * 2,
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
        ("images", {"id": 50}, "more than one image has the id 50"),
    ],
)
def test_bad_coco_is_named(coco, part, change, cause):
    path, document = coco
    document[part][1] |= change
    path.write_text(json.dumps(document))
    with pytest.raises(InputError, match=f"labels.json: .*{cause}"):
        read_dataset(path)


def test_broken_json_is_named_with_its_line(coco):
    coco[0].write_text('{\n"images": [],\n}')
    with pytest.raises(InputError, match="line 3: not valid JSON"):
        read_dataset(coco[0])


def test_a_crowd_flag_that_went_through_a_table(coco):
    path, document = coco
    for annotation, flag in zip(document["annotations"], (1.0, 0.0), strict=True):
        annotation["iscrowd"] = flag
    path.write_text(json.dumps(document))
    assert read_dataset(path).crowd.tolist() == [True, False]
