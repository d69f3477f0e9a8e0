import json
import re
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import ExifTags, Image

import edge_yolo
from edge_yolo.accuracy.scoring import Predictions, ThresholdSweep, mean_precision, score
from edge_yolo.core.errors import InputError
from edge_yolo.datasets.dataset import DataSet
from tests import squares
from tests.real_data import real
from tests.squares import NAMES, save_coco, save_model, save_picture, yolo_rows

ONE_OF_EACH = [[(0, 0, 0), (1, 2, 1)], [(2, 5, 3)]]


@pytest.fixture
def evaluate(tmp_path):
    def run(data, model_names=NAMES, **keywords):
        return edge_yolo.evaluate(
            save_model(tmp_path / "m.onnx", model_names), data, backend="cpu", **keywords
        )

    return run


@pytest.fixture
def worked(tmp_path):
    """Red, best first: right, false (in a background image), right, right, false; and one is never found."""
    shown = [[(0, 0, 0, 220), (0, 2, 0, 180), (0, 4, 0, 166), (1, 0, 2)], [(0, 1, 1, 200), (0, 3, 3, 128)]]
    return shown, [[*shown[0], (0, 5, 3)], []]


@pytest.mark.parametrize("form", ["coco", "yolo"])
def test_a_worked_example(tmp_path, evaluate, worked, form):
    data = save_coco(tmp_path, *worked)
    if form == "yolo":
        for number, labelled in enumerate(worked[1]):
            (tmp_path / "images" / f"{number}.txt").write_text(yolo_rows(*labelled))
        data = tmp_path / "images"
    figures = evaluate(data).to_dict()
    red_ap = (26 * 1 + 50 * 0.75) / 101  # precision is 1 up to recall 0.25, and 3/4 up to 0.75
    assert [figures[key] for key in ("map", "map50", "map_small")] == pytest.approx([(red_ap + 1) / 2] * 3)
    assert (figures["images"], figures["labels"], figures["map_large"]) == (2, 5, None)
    assert (figures["precision"], figures["recall"]) == (0.8, 0.8)
    assert figures["best_conf"] == pytest.approx((0.735 + 0.124) / 2, abs=0.001)
    red, green = figures["per_class"]
    assert [red[key] for key in ("name", "labels", "precision", "recall")] == ["red", 4, 0.75, 0.75]
    assert (red["ap"], green["ap"]) == pytest.approx((red_ap, 1))


def test_no_threshold_parts_equal_scores():
    sweep = ThresholdSweep.over(np.array([0.9, 0.5, 0.5, 0.5]), np.array([True, True, False, False]), 2, 0.1)
    assert (sweep.conf.tolist(), sweep.precision.tolist()) == ([0.7, 0.3], [1, 0.5])


def test_more_than_a_hundred_objects_of_a_class_can_all_be_found():
    zeros, xywh = np.zeros(150, np.int64), np.array([(10.0 * i, 0, 8, 8) for i in range(150)])
    dataset = DataSet(
        None, ("a",), ["a"], np.array([(8, 1500)]), zeros, zeros, xywh, zeros + 64.0, zeros > 0, [], 0
    )
    scores = score(dataset, zeros == 0, Predictions(zeros, zeros, xywh, np.linspace(0.9, 0.5, 150)), 1)
    assert mean_precision(scores.precision) == pytest.approx(1)
    assert scores.correct.all()


def test_a_detection_in_a_crowd_is_no_false_alarm(tmp_path, evaluate):
    data = save_coco(tmp_path, [[(0, 0, 0, 200), (0, 3, 3)]])
    document = json.loads(data.read_text())
    document["annotations"][1] |= {"iscrowd": 1, "bbox": [32, 32, 64, 32]}
    data.write_text(json.dumps(document))
    figures = evaluate(data).to_dict()
    assert [figures[key] for key in ("map", "precision", "labels")] == pytest.approx([1, 1, 1])


def test_categories_are_paired_by_name_in_any_spelling(tmp_path, evaluate):
    data = save_coco(tmp_path, ONE_OF_EACH, categories=[(72, "tv"), (5, "Airplane"), (64, "potted plant")])
    result = evaluate(data, ("tvmonitor", "aeroplane", "pottedplant"))
    assert (result.map, len(result.per_class)) == (pytest.approx(1), 3)


def test_a_category_that_the_model_lacks_is_listed_and_not_scored(tmp_path, evaluate, caplog):
    figures = evaluate(save_coco(tmp_path, ONE_OF_EACH), ("red", "lime", "blue")).to_dict()
    assert (figures["map"], figures["unmatched_categories"]) == (pytest.approx(1), ["green"])
    assert "'green'" in caplog.text


@pytest.mark.parametrize("names", [None, ("class0", "class1", "class2")])
def test_a_model_with_no_names_is_paired_by_order_with_a_warning(tmp_path, evaluate, caplog, names):
    assert evaluate(save_coco(tmp_path, ONE_OF_EACH), names).map == pytest.approx(1)
    assert "in order" in caplog.text


@pytest.mark.parametrize(
    ("names", "categories", "cause"),
    [
        (("a", "b", "c"), None, "No labelled category"),
        (None, [(1, "r"), (2, "g"), (3, "b"), (4, "x")], "cannot be paired"),
        (None, [(2, "r"), (3, "g"), (1, "b")], "classes disagree"),
    ],
)
def test_a_mix_up_is_refused_instead_of_scoring_zero(tmp_path, evaluate, names, categories, cause):
    with pytest.raises(InputError, match=cause):
        evaluate(save_coco(tmp_path, ONE_OF_EACH, categories=categories), names)


def test_a_true_zero_is_explained(tmp_path, evaluate, caplog):
    result = evaluate(save_coco(tmp_path, [[]], [[(0, 0, 0)]]))
    assert result.map == 0
    assert "almost nothing matched" in caplog.text
    assert "1 missed" in result.to_html()


def test_chosen_classes_alone_are_scored(tmp_path, evaluate):
    result = evaluate(save_coco(tmp_path, ONE_OF_EACH), classes="blue")
    assert (result.map, [found.name for found in result.per_class]) == (pytest.approx(1), ["blue"])


def test_numpys_numbers_serve_as_thresholds(tmp_path, evaluate):
    given = {"conf": np.float64(0.5), "iou": np.float32(0.25), "max_det": np.int64(9), "agnostic": np.True_}
    figures = evaluate(save_coco(tmp_path, ONE_OF_EACH), **given).to_dict()
    assert given.items() <= json.loads(json.dumps(figures))["settings"].items()


def test_a_turned_photo_is_scored_upright(tmp_path, evaluate):
    data, photo, exif = save_coco(tmp_path, ONE_OF_EACH), tmp_path / "images" / "0.png", Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(photo).transpose(Image.Transpose.ROTATE_90).save(photo, exif=exif)
    assert evaluate(data).map == pytest.approx(1)


def test_an_image_of_another_size_than_its_labels_is_refused(tmp_path, evaluate):
    data = save_coco(tmp_path, ONE_OF_EACH)
    data.write_text(data.read_text().replace('"width": 96', '"width": 192', 1))
    with pytest.raises(InputError, match=r"0.png: it is 96x64, but its labels are for 192x64"):
        evaluate(data)


def test_the_report_stands_alone_and_names_stay_text(tmp_path, evaluate, worked):
    name, file = '<img src=x>{{ 1 }} "人"', "<b>&.png"
    data = save_coco(tmp_path, *worked, categories=[(1, name), (2, "green"), (3, "blue")])
    save_picture(tmp_path / "images" / file, *worked[0][1])
    data.write_text(data.read_text().replace("1.png", file))
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda *tag: tags.append(tag)
    parser.handle_data = lambda text: texts.append(text.strip())
    parser.feed(evaluate(data, (name, "green", "blue")).to_html())
    assert {name, file} <= set(texts)
    assert not {"img", "b", "script", "link"} & {tag for tag, _ in tags}
    links = [value for _, attributes in tags for key, value in attributes if key in ("href", "src")]
    assert [link[:16] for link in links if link[0] != "#"] == ["data:image/jpeg;"] * 2
    assert re.findall(r"(\d) missed, (\d) false,\s+(\d) found", " ".join(texts)) == [
        ("1", "0", "4"),
        ("0", "1", "0"),
    ]


def test_the_best_threshold_does_not_depend_on_conf(tmp_path, evaluate, worked):
    data = save_coco(tmp_path, *worked)
    usual, raised = evaluate(data).to_dict(), evaluate(data, conf=0.99).to_dict()
    for key in ("best_conf", "precision", "recall"):
        assert raised[key] == usual[key]
    assert raised["map"] == pytest.approx((26 / 101 + 1) / 2)  # one red square of the four is left
    assert (usual["caveats"], "above conf 0.99" in raised["caveats"][0]) == ([], True)


@pytest.mark.parametrize("names", [None, NAMES])
def test_a_parent_category_is_no_class(tmp_path, evaluate, names):
    data = save_coco(tmp_path, ONE_OF_EACH)
    document = json.loads(data.read_text())
    children = [category | {"supercategory": "squares"} for category in document["categories"]]
    document["categories"] = [{"id": 0, "name": "squares", "supercategory": "none"}, *children]
    data.write_text(json.dumps(document))
    result = evaluate(data, names)
    assert (result.map, tuple(found.name for found in result.per_class)) == (pytest.approx(1), NAMES)


def test_a_crowded_image_is_not_cut_short_by_the_default_limit(tmp_path, evaluate, monkeypatch):
    monkeypatch.setattr(squares, "HEIGHT", 256)
    monkeypatch.setattr(squares, "WIDTH", 320)
    data = save_coco(tmp_path, [[(0, column, row) for column in range(20) for row in range(16)]])
    assert evaluate(data).map == pytest.approx(1)
    assert "320 labels, but max_det allows only 300" in evaluate(data, max_det=300).caveats()[0]


def test_yolox_nano_scores_what_its_makers_pipeline_scores():
    makers = json.loads(real("expected/yolox_nano.json").read_text())["coco_eval"][0]
    model, data = real("models/yolox_nano.onnx"), real("coco/annotations.json")
    result = edge_yolo.evaluate(model, data, names="coco", iou=makers["iou"], backend="cpu")
    assert result.images == 206
    assert (result.map, result.map50) == pytest.approx((makers["mAP50-95"], makers["mAP50"]), abs=0.003)
