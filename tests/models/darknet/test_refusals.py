"""What cannot be converted is refused with its file, line and cause."""

import re

import numpy as np
import pytest

from edge_yolo.core.errors import InputError
from edge_yolo.models.darknet.convert import convert
from edge_yolo.models.layouts.hints import Hints
from tests.models.darknet import models


def refusal(cfg, tree_map=None, **hints):
    with pytest.raises(InputError) as caught:
        convert(cfg, cfg.with_suffix(".weights"), Hints(**hints), tree_map)
    return str(caught.value)


def blamed_line(message, path):
    number = int(re.search(rf"{re.escape(str(path))}, line (\d+)", message)[1])
    return path.read_text().splitlines()[number - 1]


# The model, an edit to its cfg, the line that is blamed, and the cause.
BAD_EDITS = [
    ("v3", "[upsample]", "[sam]", "[sam]", "not a layer"),
    ("v3", "groups=4", "xnor=1", "xnor=1", "changes the arithmetic"),
    ("v3", "groups=4", "dilation=2", "dilation=2", "changes the arithmetic"),
    (
        "v3",
        "from=-2",
        "from=-2\nweights_type=per_channel",
        "weights_type=per_channel",
        "changes the arithmetic",
    ),
    ("v3", "groups=4", "gruops=4", "gruops=4", "does not know"),
    ("v3", "groups=4", "groups=3", "groups=3", "must divide"),
    ("v4", "group_id=1", "group_id=2", "groups=2", "cannot take group 2"),
    ("v3", "=leaky", "=gelu", "activation=gelu", "converts linear"),
    ("v3", "classes=3", "classes=4", "filters=16", "2 anchors x (5 + 4 classes) = 18"),
    ("v2", "classes=3", "classes=2", "filters=16", "2 anchors x (5 + 2 classes) = 14"),
    ("v1", "side=3", "side=4", "output=117", "= 208"),
    ("v3", "mask=2,3", "mask=2,4", "mask=2,4", "from 0 to 3"),
    ("v3", ",37,50", "", "anchors=10,14,23,27,30,18", "needs 8 anchor numbers"),
    ("v3", "anchors=", "#anchors=", "[yolo]", "needs a line 'anchors='"),
    ("v3", "layers=7", "layers=70", "layers=70", "not an earlier layer"),
    ("v3", "layers=7", "layers=-1", "[route]", "reads the output of the head"),
    ("v3", "layers=7", "layers=7.5", "layers=7.5", "whole numbers"),
    ("v3", "from=-2", "from=-2\n[upsample]\n[shortcut]\nfrom=-2 ", "from=-2 ", "cannot add"),
    ("v3", "width=96", "width=100", "layers=-1,6", "different sizes"),
    ("v3", "width=96", "width=wide", "width=wide", "needs numbers"),
    ("v3", "stride=2", "stride=0", "stride=0", "from 1 up"),
    ("v3", "stride=2", "stride 2", "stride 2", "expected key=value"),
    ("v3", "channels=3", "channels=4", "channels=4", "colour or grey"),
    ("v3", "num=4", "num=4\nnew_coords=1", "new_coords=1", "activation=logistic"),
    ("v4", "scale_x_y=1.05", "scale_x_y=1,05", "scale_x_y=1,05", "one number"),
    ("new_coords", "new_coords=1", "new_coords=0", "[yolo]", "does not go with"),
    ("v2", "width=96", "width=88", "[reorg]", "cannot regroup"),
    ("v2", "softmax=1", "coords=5", "coords=5", "changes the arithmetic"),
    ("v1", "pad=1\nfilters=4", "pad=2\nfilters=4", "pad=2", "only with pad=0"),
    ("v1", "[maxpool]", "[crop]\ncrop_height=99\ncrop_width=9\n[maxpool]", "[crop]", "cannot cut"),
    ("v1", "size=2", "size=2\npadding=4", "padding=4", "windows are empty"),
    ("v1", "size=2", "size=99\npadding=0", "[maxpool]", "empty output"),
    ("v1", "filters=8", "filters=99999999", "[convolutional]", "2 GiB"),
    ("tree", "small.tree", "other.tree", "tree=data/other.tree", "missing"),
]


@pytest.mark.parametrize(
    ("name", "old", "new", "line", "cause"), BAD_EDITS, ids=[edit[4] for edit in BAD_EDITS]
)
def test_a_bad_cfg(name, old, new, line, cause, tmp_path):
    cfg = tmp_path / "model.cfg"  # with no weights: the cfg is checked first
    cfg.write_text(models.cfg_text(models.MODELS[name]).replace(old, new, 1))
    message = refusal(cfg)
    assert cause in message
    assert blamed_line(message, cfg) == line


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has a [net] section"),
        ("<!DOCTYPE html>", "line 1: expected [net]"),
        (models.cfg_text([models.conv(4)]), "not a detector"),
    ],
)
def test_a_file_that_is_no_detectors_cfg(text, cause, tmp_path):
    (tmp_path / "model.cfg").write_text(text)
    assert cause in refusal(tmp_path / "model.cfg")


def with_value(index, value):
    return lambda content: content[: 20 + 4 * index] + np.float32(value).tobytes() + content[24 + 4 * index :]


@pytest.mark.parametrize(
    ("damage", "cause", "line"),
    [
        (lambda content: content[:-1], "too short", "[convolutional]"),
        (lambda content: b"", "too short", "[net]"),
        (lambda content: content + bytes(4), "too long", "[yolo]"),
        (with_value(50, np.nan), "NaN", "[convolutional]"),
        (with_value(24, -1), "negative variance", "[convolutional]"),
    ],
)
def test_damaged_weights(damage, cause, line, tmp_path):
    cfg = models.write("v3", tmp_path)
    weights = cfg.with_suffix(".weights")
    weights.write_bytes(damage(weights.read_bytes()))
    message = refusal(cfg)
    assert cause in message
    assert blamed_line(message, cfg) == line
    assert message.startswith(str(cfg if "variance" in cause else weights))


def test_a_pointer_in_place_of_weights(tmp_path):
    cfg = models.write("v3", tmp_path)
    cfg.with_suffix(".weights").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "Git LFS pointer" in refusal(cfg)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("cat 7", "not an earlier node"),
        ("cat -2", "not an earlier node"),
        ("cat -1", "adjacent"),
        ("cat", "label"),
    ],
)
def test_a_broken_tree(line, cause, tmp_path):
    cfg, tree = models.write("tree", tmp_path), tmp_path / "data" / "small.tree"
    tree.write_text(tree.read_text().replace("cat 0", line))
    message = refusal(cfg)
    assert cause in message
    assert blamed_line(message, tree) == line


def test_a_tree_that_is_cut_short(tmp_path):
    cfg, tree = models.write("tree", tmp_path), tmp_path / "data" / "small.tree"
    tree.write_text(tree.read_text().replace("spaniel 2\n", ""))
    message = refusal(cfg)
    assert f"{tree} has 8 nodes" in message
    assert blamed_line(message, cfg) == "classes=9"


def test_a_bad_map(tmp_path):
    cfg, nodes = models.write("tree", tmp_path), tmp_path / "some.map"
    nodes.write_text("2\n9\n")
    assert blamed_line(refusal(cfg, nodes), nodes) == "9"
    assert "no tree to map" in refusal(models.write("v2", tmp_path), nodes)
    nodes.write_text("\n")
    assert "empty" in refusal(cfg, nodes)


def test_v1_keeps_its_size(tmp_path):
    cfg = models.write("v1", tmp_path)
    message = refusal(cfg, imgsz=(128, 128))
    assert "kernels for every position of its input, so this model runs only at 64x96" in message
    assert blamed_line(message, cfg) == "[local]"


def test_a_size_must_suit_the_strides(tmp_path):
    assert "multiples of 16" in refusal(models.write("v3", tmp_path), imgsz=(72, 96))
