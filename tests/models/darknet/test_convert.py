"""The command, the files beside a cfg, and the defaults that a cfg implies."""

import shutil
import struct
import subprocess
import sys

import numpy as np
import pytest

from edge_yolo import Detector
from edge_yolo.core.errors import InputError
from edge_yolo.models.darknet.convert import convert
from edge_yolo.models.darknet.files import companion_files
from edge_yolo.models.layouts.hints import Hints
from edge_yolo.models.prepare import prepare
from tests.matching import rows_of
from tests.models.darknet import models


def converted(cfg, tree_map=None, **hints):
    return convert(cfg, companion_files(cfg)[0], Hints(**hints), tree_map)


def test_the_written_file_describes_itself(tmp_path, edge_yolo):
    cfg, out = models.write("v4", tmp_path), tmp_path / "elsewhere" / "model.onnx"
    (tmp_path / "parts.txt").write_text("nut\nbolt\ngear\n")
    options = "--names", tmp_path / "parts.txt", "--imgsz", 96
    outcome = edge_yolo("convert", cfg, cfg.with_suffix(".weights"), "-o", out, *options)
    assert outcome.status == 0
    assert "yolov4, 3 classes, input 96x96 or any multiple of 16, stretch" in outcome.out
    assert "Resize: stretch, because activation=mish" in outcome.err
    assert "nms_kind=greedynms" in outcome.err

    frame = np.random.default_rng(0).integers(0, 256, (70, 130, 3), np.uint8)
    with Detector(out, backend="cpu") as written, Detector(cfg, backend="cpu", imgsz=96) as direct:
        assert set(written(frame).labels) == {"nut", "bolt", "gear"}
        np.testing.assert_array_equal(rows_of(written(frame)), rows_of(direct(frame)))


def test_a_failed_conversion_changes_no_file(tmp_path, edge_yolo):
    cfg, out = models.write("v3", tmp_path), tmp_path / "out.onnx"
    weights = cfg.with_suffix(".weights")
    content = weights.read_bytes()
    out.write_text("earlier")
    for arguments, cause in (
        ((cfg, weights, "-o", weights), "must end in .onnx"),
        ((weights, cfg, "-o", out), "the .cfg first"),
        ((cfg, cfg, "-o", out, "--force"), "too short"),
    ):
        outcome = edge_yolo("convert", *arguments)
        assert outcome.status == 2
        assert cause in outcome.err
    assert (weights.read_bytes(), out.read_text()) == (content, "earlier")


def test_the_resize_rule_is_stated_also_when_the_conversion_is_cached(tmp_path, caplog):
    cfg = models.write("v3", tmp_path)
    for _ in range(2):
        Detector(cfg, backend="cpu").close()
    assert caplog.text.count("Resize: letterbox") == 2


@pytest.mark.parametrize(
    ("name", "net", "asked", "rule"),
    [
        ("v1", {"letter_box": 1}, None, "stretch"),
        ("v2", {}, None, "letterbox"),
        ("v3", {}, None, "letterbox"),
        ("v3", {"mosaic": 1}, None, "stretch"),
        ("v3", {"letter_box": 0}, None, "stretch"),
        ("v4", {}, None, "stretch"),
        ("v4", {"letter_box": 1}, None, "letterbox"),
        ("v4", {}, "letterbox", "letterbox"),
        ("v2", {}, "stretch", "stretch"),
    ],
)
def test_the_resize_rule(name, net, asked, rule, tmp_path):
    spec = converted(models.write(name, tmp_path, **net), resize=asked).spec
    assert (spec.input.resize, spec.input.pad, spec.input.round_down) == (rule, 127.5, True)
    assert any(line.startswith(f"Resize: {rule}") for line in spec.evidence)


def test_a_cfg_as_editors_save_it(tmp_path):
    cfg = models.write("v3", tmp_path)
    clean = converted(cfg).to_bytes()
    text = cfg.read_text().replace("[convolutional]", "; a note\n  [conv]  # größer").replace(",", ",  ")
    text = (
        text.replace("width=96", "width=96 # was 416\nwidth=416")
        .replace("50\n", "50,\n")
        .replace("=", " =\t")
    )
    cfg.write_bytes(text.replace("pad =", "xnor=0\npad =").replace("\n", " \r\n").encode("utf-8-sig"))
    assert converted(cfg).to_bytes() == clean


def test_a_darknet_checkout(tmp_path):
    """cfg/NAME.cfg, with NAME.weights and data/ one folder up."""
    (tmp_path / "cfg").mkdir()
    cfg = models.write("tree", tmp_path).rename(tmp_path / "cfg" / "tree.cfg")
    assert converted(cfg).spec.names == tuple(models.TREE)
    (tmp_path / "data" / "small.names").write_text("\n".join(models.TREE).upper())
    assert companion_files(cfg) == [
        tmp_path / name for name in ("tree.weights", "data/small.names", "data/small.tree")
    ]
    assert converted(cfg).spec.names[2] == "DOG"


def test_a_tree_beside_a_cfg_from_windows(tmp_path):
    cfg = models.write("tree", tmp_path)
    shutil.move(tmp_path / "data" / "small.tree", tmp_path)
    cfg.write_text(cfg.read_text().replace("data/", "C:\\my darknet\\data\\"))
    assert converted(cfg).spec.head.tree.parents == tuple(models.TREE.values())


def test_a_map_takes_the_names_of_its_nodes(tmp_path):
    cfg, nodes = models.write("tree", tmp_path), tmp_path / "some.map"
    nodes.write_text("5\n2\n")
    assert converted(cfg, nodes).spec.names == ("car", "dog")
    assert converted(cfg, nodes, names=("auto", "hound")).spec.names == ("auto", "hound")
    assert converted(cfg, nodes, names=tuple("abcdefghi")).spec.names == ("f", "c")


def test_names_beside_the_cfg(tmp_path):
    cfg = models.write("v3", tmp_path)
    (tmp_path / "pets.names").write_text("cat\ndog\n")
    assert converted(cfg).spec.names is None
    (tmp_path / "obj.names").write_text("nut\nhex bolt\ngear\n")
    assert converted(cfg).spec.names == ("nut", "hex bolt", "gear")
    (tmp_path / "fruit.names").write_text("fig\nplum\npear\n")
    assert converted(cfg).spec.names is None
    (tmp_path / "v3.names").write_text("a\nb\nc\n")
    assert converted(cfg).spec.names == ("a", "b", "c")
    (tmp_path / "v3.names").write_text("a\nb\n")
    with pytest.raises(InputError, match=r"v3\.names has 2 names"):
        converted(cfg)
    assert converted(cfg, names=("x", "y", "z")).spec.names == ("x", "y", "z")


def test_a_renamed_names_file_is_not_hidden_by_the_cache(tmp_path):
    cfg = models.write("v3", tmp_path)
    (tmp_path / "fruit.names").write_text("fig\nplum\npear\n")
    (tmp_path / "obj.names").write_text("nut\nbolt\ngear\n")
    assert prepare(cfg, Hints()).spec.names is None
    (tmp_path / "fruit.names").rename(tmp_path / "v3.names")
    assert prepare(cfg, Hints()).spec.names == ("fig", "plum", "pear")


def test_missing_weights_name_the_way_out(tmp_path):
    cfg = models.write("v3", tmp_path)
    cfg.with_suffix(".weights").rename(tmp_path / "v3_best.weights")
    with pytest.raises(InputError, match=r"no v3\.weights beside it.*edge-yolo convert"):
        Detector(cfg, backend="cpu")


def test_finding_the_files_imports_no_onnx():
    code = "import sys; from edge_yolo.models.darknet import cfg, files; sys.exit('onnx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_stock_cfg_whose_weights_alexeyabs_darknet_saved_is_stretched(tmp_path):
    cfg = models.write("v3", tmp_path)
    weights = cfg.with_suffix(".weights")
    assert convert(cfg, weights, Hints()).spec.input.resize == "letterbox"
    weights.write_bytes(struct.pack("<3i", 0, 2, 5) + weights.read_bytes()[12:])
    assert convert(cfg, weights, Hints()).spec.input.resize == "stretch"
