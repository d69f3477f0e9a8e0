"""`edge-yolo build` with no GPU. Engines come from the real TensorRT-RTX."""

import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import edge_yolo
from edge_yolo.backends.gpu.engine import bindings
from edge_yolo.building.check.images import built_in_frames
from edge_yolo.media.images import write_image
from tests.backends.backends import picture
from tests.building.builds import assert_real_engine, manifest_of, run
from tests.exports import save_export
from tests.matching import rows_of, unmatched
from tests.models.darknet import models as darknet
from tests.real_data import real

SCRIPT = Path(__file__).parents[2] / "scripts" / "build_engine.py"


@pytest.mark.parametrize(
    "name",
    [
        *("yolov5n", "yolov8n", "yolo11n", "yolo26n", "yolox_nano"),
        *("yolo11n_nms", "untrained_yolov7tiny_nms", "untrained_yolov7tiny_trtnms"),
    ],
)
def test_real_models_build_with_no_flags(rtx, name, tmp_path):
    assert_real_engine(edge_yolo.build(real(f"models/{name}.onnx"), tmp_path), "fp16")


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("yolov5", {"ending": "nms"}),
        ("yolov5", {"ending": "efficient_nms"}),
        ("yolox", {}),
        ("yolov8", {"attention": "whole"}),
        ("yolo26", {"ending": "top_k"}),
    ],
)
def test_each_kind_of_export_builds(rtx, family, options, tmp_path):
    assert_real_engine(edge_yolo.build(save_export(tmp_path / "m.onnx", family, **options), batch=2), "fp16")


@pytest.mark.parametrize("name", darknet.MODELS)
def test_each_darknet_head_builds(rtx, name, tmp_path):
    assert_real_engine(edge_yolo.build(darknet.write(name, tmp_path)), "fp16")


def test_tensorrt_takes_the_layers_that_the_model_of_each_head_lacks(rtx, tmp_path):
    layers = [
        ("crop", {"crop_height": 12, "crop_width": 16}),
        darknet.conv(6, activation="ramp"),
        darknet.conv(2, stride=2, activation="relu6"),
        darknet.conv(4, activation="tanh"),
        ("shortcut", {"from": (-2, -3), "activation": "relu"}),  # one narrower; one wider and larger
        ("local", {"filters": 3, "size": 2, "stride": 2, "activation": "logistic"}),
        ("connected", {"output": 9, "batch_normalize": 1, "activation": "leaky"}),
        *darknet.detection(softmax=1),
    ]
    engine = edge_yolo.build(darknet.write("model", tmp_path, layers, (16, 20), channels=1), batch=2)
    assert_real_engine(engine, "fp16")


@pytest.mark.parametrize(
    ("flags", "batch", "smallest", "largest"),
    [
        ([], 1, [32, 32], [96, 128]),
        (["--no-fit"], 1, [96, 128], [96, 128]),
        (["--imgsz", "256", "--fit", "1920x1080"], 1, [160, 256], [160, 256]),
        (["--imgsz", "256", "--fit", "1080x1920", "--batch", "4"], 4, [256, 160], [256, 160]),
    ],
)
def test_flags_choose_the_shapes(rtx, model, capsys, flags, batch, smallest, largest):
    assert run("build", model, "--precision", "fp32", *flags) == 0
    engine = model.with_suffix(".engine")
    assert capsys.readouterr().out == f"{engine}\n"
    assert_real_engine(engine, "fp32")
    profile = manifest_of(engine)["profile"]
    assert (profile["batch"], profile["smallest"], profile["largest"]) == (batch, smallest, largest)
    frames, sides = 1 if batch == 1 else -1, largest if smallest == largest else [-1, -1]
    assert manifest_of(engine)["inputs"] == [
        {"name": "images", "dtype": "float32", "shape": [frames, 3, *sides]}
    ]
    finest = [side // 8 for side in sides]
    assert [frames, 3, *finest] in [output["shape"] for output in manifest_of(engine)["outputs"]]


def test_the_script_is_the_command(rtx, model, tmp_path):
    engine = tmp_path / "new folder" / "模型.engine"
    done = subprocess.run([sys.executable, SCRIPT, model, "-o", engine], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, f"{engine}\n")
    assert "checked when it is first loaded" in done.stderr
    assert_real_engine(engine, "fp16")


def test_a_manifest_holds_none_of_the_users_pixels(rtx, model, tmp_path):
    checks = []
    for seed in (1, 2):
        write_image(tmp_path / "private.png", picture(seed=seed).planes[0])
        checks.append(manifest_of(edge_yolo.build(model, check=tmp_path / "private.png")))
    assert checks[0].pop("check") != checks[1].pop("check")  # a dozen figures, which come from the pictures
    for manifest in checks:
        del manifest["plan_sha256"]  # TensorRT's builds differ from run to run
    assert checks[0] == checks[1]


def test_a_real_plan_is_known_as_ours_without_its_manifest(rtx, model, capsys):
    engine = edge_yolo.build(model, precision="fp32")
    engine.with_name("model.engine.json").unlink()
    assert run("detect", engine, "demo://") == 2
    assert "without model.engine.json" in capsys.readouterr().err


def test_a_model_whose_name_is_not_utf_8_builds(rtx, model, tmp_path, caplog):
    caplog.set_level("ERROR", "edge_yolo")  # xdist cannot send a log that holds this name
    engine = edge_yolo.build(model.rename(tmp_path / "mod\udce8le.onnx"), precision="fp32")
    assert manifest_of(engine)["source"] == "mod?le.onnx"


def test_what_tensorrt_refuses_is_one_message(rtx, tmp_path, capsys):
    path = save_export(tmp_path / "m.onnx")
    proto = onnx.load(path)
    first = proto.graph.node[0]
    unknown = onnx.helper.make_node("QuickGelu", ["raw"], first.output, domain="com.microsoft")
    proto.graph.node.insert(1, unknown)  # ONNX Runtime has this operator, and TensorRT does not
    first.output[0] = "raw"
    proto.opset_import.add(domain="com.microsoft", version=1)
    onnx.save(proto, path)
    assert run("build", path, "--precision", "fp32") == 2
    assert f"{path}: TensorRT could not read the network" in capsys.readouterr().err
    assert not list(tmp_path.glob("*engine*"))


@pytest.mark.parametrize(("flags", "shape"), [([], [0, 3, 0, 0]), (["--fit", "1280x640"], [1, 3, 64, 128])])
def test_onnx_only_needs_no_tensorrt_and_gives_a_model(model, monkeypatch, flags, shape):
    monkeypatch.setattr(bindings, "MODULES", ())
    assert run("build", model, "--onnx-only", "--precision", "fp32", *flags) == 0
    written = model.with_suffix(".fp32.onnx")
    assert [dim.dim_value for dim in onnx.load(written).graph.input[0].type.tensor_type.shape.dim] == shape
    picture = next(built_in_frames()).planes[0][:320]
    with (
        edge_yolo.Detector(written, backend="cpu") as built,
        edge_yolo.Detector(model, backend="cpu") as original,
    ):
        assert len(original(picture))
        assert built(picture).labels == original(picture).labels
        assert unmatched(rows_of(built(picture)), rows_of(original(picture)), 0.01, 1e-5) == ([], [])


def test_with_no_gpu_and_no_rtx_it_says_what_can_be_done(rtx, model, monkeypatch, capsys):
    monkeypatch.setattr(bindings, "MODULES", ())
    assert run("build", model) == 2
    assert "no NVIDIA GPU" in (message := capsys.readouterr().err)
    assert "--onnx-only" in message


@pytest.mark.parametrize("spelling", ["model.onnx", "./sub/../model.onnx", "link.onnx", "hard.onnx"])
def test_an_output_never_overwrites_the_model(model, tmp_path, monkeypatch, capsys, spelling):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sub").mkdir()
    (tmp_path / "link.onnx").symlink_to(model)
    (tmp_path / "hard.onnx").hardlink_to(model)
    before = model.read_bytes()
    assert run("build", model, "--onnx-only", "-o", spelling) == 2
    assert "one of the inputs" in capsys.readouterr().err
    assert model.read_bytes() == before


@pytest.mark.parametrize("name", ["model.engine", "model.engine.json", "model.fp32.onnx"])
def test_another_tools_file_is_replaced_only_by_force(rtx, model, capsys, name):
    theirs = model.with_name(name)
    theirs.write_text("an afternoon's work")
    command = ["build", model, "--precision", "fp32", *["--onnx-only"] * name.endswith("onnx")]
    assert run(*command) == 2
    assert "--force" in capsys.readouterr().err
    assert theirs.read_text() == "an afternoon's work"
    assert (run(*command, "--force"), run(*command)) == (0, 0)


def test_a_copy_of_our_own_engine_is_replaced_with_no_force(rtx, model, tmp_path):
    engine = edge_yolo.build(model, precision="fp32")
    for ending in ("", ".json"):
        shutil.copyfile(f"{engine}{ending}", tmp_path / f"copy.engine{ending}")
    assert manifest_of(edge_yolo.build(model, tmp_path / "copy.engine"))["precision"] == "fp16"


def test_a_manifest_never_overwrites_an_input(model, tmp_path, capsys):
    spec = tmp_path / "model.engine.json"
    spec.write_text('{"conf": 0.3}')
    assert run("build", model, "--spec", spec) == 2
    assert "one of the inputs" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-o", "out.onnx"], "add --onnx-only"),
        (["-o", "model.onnx/out.engine"], "cannot be written"),
        (["--onnx-only", "-o", "out.engine"], "must end in .onnx"),
        (["--fit", "wide"], "fit is 'wide'; it must be"),
        (["--fit", "640x480", "--no-fit"], "contradict"),
        (["--imgsz", "100"], "multiples of 32"),
        (["--batch", "100000"], "from 1 to 256"),
        (["--calib", "."], "--calib is for --precision int8"),
        (["--onnx-only", "--precision", "int8"], "--calib FOLDER_OR_VIDEO"),
        (["--onnx-only", "--check", "nowhere"], "nowhere"),
        (["--onnx-only", "--post", "plugin"], "cannot go with --onnx-only"),
    ],
)
def test_bad_options_are_named_and_nothing_is_written(model, tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    assert run("build", model, *flags) == 2
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [model]


def test_an_engine_is_no_model_to_build_from(model, capsys):
    assert run("build", shutil.copy(model, model.with_suffix(".engine"))) == 2
    assert "an engine already" in capsys.readouterr().err
