"""A model file is data. Whatever is wrong with it, the user gets a message that names it."""

import json
import os

import numpy as np
import onnx
import pytest
from hypothesis import given
from onnx import numpy_helper

from edge_yolo import Detector
from edge_yolo.core.errors import InputError, ModelError
from edge_yolo.media.images import write_image
from edge_yolo.models.layouts.hints import Hints
from edge_yolo.models.prepare import prepare
from tests.damage import RANDOMS, with_a_value_changed
from tests.exports import save_export
from tests.models.darknet import models
from tests.task_exports import save_task_export

PICTURE = np.random.default_rng(0).integers(0, 256, (50, 90, 3), np.uint8)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged")


@pytest.fixture(scope="module")
def export(folder):
    return save_export(folder / "export.onnx", metadata={"names": "['a', 'b', 'c']"})


@pytest.fixture(scope="module")
def prepared(folder, export):
    sources = [export, save_task_export(folder / "masks.onnx", "seg8"), models.write("tree", folder)]
    return [prepare(source, Hints()).onnx for source in sources]


def runs_or_is_named(path):
    try:
        with Detector(path, backend="cpu", conf=0.001, max_det=5) as detector:
            found = detector(PICTURE)
    except InputError as error:
        assert str(path) in str(error)
    else:
        assert len(found.labels) == len(found.xyxy) <= 5


@given(RANDOMS)
def test_any_changed_byte_of_the_graph(folder, export, random):
    content = bytearray(export.read_bytes())
    graph_ends = content.find(onnx.load(export).graph.initializer[0].SerializeToString())
    content[random.randrange(-100, graph_ends)] ^= random.choice([0x80, 1 << random.randrange(7)])
    (folder / "bad.onnx").write_bytes(content)
    runs_or_is_named(folder / "bad.onnx")


@given(RANDOMS)
def test_any_changed_value_of_a_stored_spec(folder, prepared, random):
    proto = onnx.load_model_from_string(random.choice(prepared))
    proto.metadata_props[0].value = with_a_value_changed(proto.metadata_props[0].value, random)
    onnx.save(proto, folder / "bad.onnx")
    runs_or_is_named(folder / "bad.onnx")


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda spec: spec["names"].pop(), "the value of names"),
        (lambda spec: spec["head"]["levels"][1].update(rows=0), r"head\.levels\[1\]\.rows"),
        (lambda spec: spec["head"]["levels"][0]["box"].update(offset=10**6), "no output 'head0' of"),
        (lambda spec: spec["input"].update(height=2**20), "input.height"),
    ],
)
def test_a_stored_spec_says_what_is_wrong(edit, cause, folder, prepared):
    proto = onnx.load_model_from_string(prepared[0])
    edit(spec := json.loads(proto.metadata_props[0].value))
    proto.metadata_props[0].value = json.dumps(spec)
    onnx.save(proto, folder / "bad.onnx")
    with pytest.raises(ModelError, match=rf"bad\.onnx: its stored spec is damaged .*{cause}"):
        prepare(folder / "bad.onnx", Hints())


def test_a_name_that_is_not_text(folder, prepared):
    (folder / "bad.onnx").write_bytes(prepared[0].replace(b"width", b"wi\x99th", 1))
    with pytest.raises(ModelError, match="not text"):
        Detector(folder / "bad.onnx", backend="cpu")


def test_nan_weights_are_refused_instead_of_finding_nothing(export, tmp_path):
    proto = onnx.load(export)
    weights = next(tensor for tensor in proto.graph.initializer if len(tensor.dims) == 4)
    weights.CopyFrom(numpy_helper.from_array(np.full(weights.dims, np.nan, np.float32), weights.name))
    onnx.save(proto, tmp_path / "nan.onnx")
    with pytest.raises(ModelError, match="include NaN"):
        prepare(tmp_path / "nan.onnx", Hints())


def test_metadata_is_never_run(tmp_path):
    code = f"[open({str(tmp_path / 'ran')!r}, 'w').name, 'b', 'c']"
    model = save_export(
        tmp_path / "m.onnx", metadata={"names": code, "imgsz": "(" * 10_000, "task": "detect"}
    )
    assert prepare(model, Hints()).spec.names is None
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def split(export, tmp_path):
    """A model whose weights are in weights.bin beside it."""
    path = tmp_path / "model" / "m.onnx"
    path.parent.mkdir()
    onnx.save(onnx.load(export), path, save_as_external_data=True, location="weights.bin")
    return path


def test_external_weights_give_the_same_model_and_are_read_afresh(export, split):
    assert prepare(split, Hints()).digest == prepare(export, Hints()).digest
    weights = split.with_name("weights.bin")
    os.truncate(weights, 100)
    with pytest.raises(ModelError, match="cut short"):
        prepare(split, Hints())
    weights.unlink()
    with pytest.raises(ModelError, match=r"weights\.bin, which cannot be read"):
        prepare(split, Hints())


@pytest.mark.parametrize("location", ["../weights.bin", "{outside}", "link.bin", "up/weights.bin"])
def test_external_weights_stay_inside_the_models_folder(location, split, tmp_path):
    outside = split.with_name("weights.bin").rename(tmp_path / "weights.bin")
    split.with_name("link.bin").symlink_to(outside)
    split.with_name("up").symlink_to(tmp_path)
    proto = onnx.load(split, load_external_data=False)
    for entry in (entry for tensor in proto.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = location.format(outside=outside)
    split.write_bytes(proto.SerializeToString())
    with pytest.raises(ModelError, match="outside its folder"):
        prepare(split, Hints())


def test_external_weights_count_towards_the_size_limit(split):
    os.truncate(split.with_name("weights.bin"), 2**31)  # sparse
    proto = onnx.load(split, load_external_data=False)
    del next(tensor for tensor in proto.graph.initializer if tensor.external_data).external_data[1:]
    split.write_bytes(proto.SerializeToString())
    with pytest.raises(ModelError, match="with its external weights"):
        prepare(split, Hints())


@pytest.mark.parametrize("command", ["detect {model} {picture} --json", "build {model} --onnx-only -o"])
def test_no_output_replaces_external_weights(export, tmp_path, edge_yolo, command):
    model, weights, picture = tmp_path / "m.onnx", tmp_path / "weights.onnx", tmp_path / "p.png"
    onnx.save(onnx.load(export), model, save_as_external_data=True, location=weights.name)
    write_image(picture, PICTURE)
    before = weights.read_bytes()
    outcome = edge_yolo(*(word.format(model=model, picture=picture) for word in command.split()), weights)
    assert weights.read_bytes() == before
    assert outcome.status == 2
    assert "one of the inputs" in outcome.err


@pytest.mark.parametrize("damage", [b"weights\0bin", b"weights\x99bin", None], ids=["NUL", "no text", "cut"])
def test_a_damaged_name_of_external_weights_is_one_message(split, edge_yolo, damage):
    content = split.read_bytes()
    split.write_bytes(content.replace(b"weights.bin", damage) if damage else content[:-9])
    outcome = edge_yolo("build", split, "--onnx-only")
    assert outcome.status == 2
    assert str(split) in outcome.err
