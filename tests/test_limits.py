"""Past a limit, an input is refused before its size is spent in memory."""

import os
import threading
import tracemalloc
from pathlib import Path

import onnx
import pytest
from PIL import Image

from edge_yolo.core import limits
from edge_yolo.core.errors import InputError
from edge_yolo.core.files import read_bytes
from edge_yolo.core.names import load_names
from edge_yolo.datasets.reader import read_dataset
from edge_yolo.media.images import read_image
from edge_yolo.models.darknet.cfg import read_cfg
from edge_yolo.models.darknet.convert import convert
from edge_yolo.models.darknet.files import read_tree
from edge_yolo.models.layouts.hints import Hints
from edge_yolo.models.layouts.v5_yaml import read_architecture
from edge_yolo.models.prepare import prepare
from tests.exports import save_export
from tests.models.darknet import models

ROOT = Path(__file__).parents[1]


def refusal(read, *arguments):
    tracemalloc.start()
    try:
        with pytest.raises(InputError) as caught:
            read(*arguments)
        assert tracemalloc.get_traced_memory()[1] < 40 * 2**20
    finally:
        tracemalloc.stop()
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("a.onnx", lambda path: prepare(path, Hints())),
        ("a.json", read_dataset),
        ("a.yaml", read_dataset),
        ("a.names", load_names),
        ("a.cfg", read_cfg),
        ("a.tree", read_tree),
    ],
)
def test_a_huge_file_is_not_read(name, read, tmp_path):
    (tmp_path / name).touch()
    os.truncate(tmp_path / name, 2**32)  # sparse
    assert f"{name}: it is past the limit" in refusal(read, tmp_path / name)


@pytest.mark.parametrize("limit", [70_000, 69_999])
def test_a_pipe_is_read_up_to_the_limit(limit, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=pipe.write_bytes, args=[bytes(70_000)])
    writer.start()
    if limit == 70_000:
        assert read_bytes(pipe, limit) == bytes(70_000)
    else:
        assert "past the limit" in refusal(read_bytes, pipe, limit)
    writer.join()


def test_a_huge_picture_is_not_read(tmp_path):
    Image.new("RGB", (1, 1)).save(path := tmp_path / "a.png")
    content = path.read_bytes()
    path.write_bytes(content[:16] + (13000).to_bytes(4, "big") * 2 + content[24:])
    os.truncate(path, 3 * 13000**2 + 20)
    assert "13000x13000" in refusal(read_image, path)


def test_cfg_layers(tmp_path):
    cfg = tmp_path / "a.cfg"
    cfg.write_text("[net]\n" + "[dropout]\n" * limits.MAX_LAYERS)
    assert len(read_cfg(cfg)) == limits.MAX_LAYERS + 1
    cfg.write_text(cfg.read_text() + "[dropout]\n")
    assert "line 2002: [dropout] is past the limit of 2,000 layers" in refusal(read_cfg, cfg)


def test_repeats_in_a_model_yaml(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "nc: 1\ndepth_multiple: 999999\nwidth_multiple: 1\nanchors: 3\n"
        "backbone: [[-1, 999999, Conv, [8, 3, 2]]]\nhead: [[[0], 1, Detect, []]]"
    )
    assert "2,000 layers" in refusal(read_architecture, tmp_path / "a.yaml")


def test_tree_nodes(tmp_path):
    (tmp_path / "a.tree").write_text("n -1\n" * (limits.MAX_CLASSES + 1))
    with pytest.raises(InputError, match=r"line 100001: .* 100,000 nodes"):
        read_tree(tmp_path / "a.tree")


def test_the_networks_input(tmp_path):
    assert "67 megapixels" in refusal(prepare, "demo", Hints(imgsz=(16384, 16384)))
    cfg = tmp_path / "a.cfg"
    cfg.write_text(models.cfg_text(models.MODELS["v3"], (64000, 64)))
    assert "a.cfg, line 4: the network's input is 64000x64" in refusal(convert, cfg, cfg, Hints())
    proto = onnx.load(model := save_export(tmp_path / "a.onnx"))
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 10**6
    onnx.save(proto, model)
    assert "1,000,000 frames of 96x128" in refusal(prepare, model, Hints())


def test_the_manual_gives_each_limit():
    page = (ROOT / "docs" / "limits.md").read_text("utf-8")
    for name, value in vars(limits).items():
        if name.startswith("MAX_"):
            assert f"| {value:,} " in page, name
