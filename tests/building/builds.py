"""What the tests of building share."""

import hashlib
import json

import pytest

from edge_yolo.backends.gpu.engine.bindings import logger
from edge_yolo.cli.main import main


def run(*arguments):
    """The exit status of the command line."""
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code


def trtexec(tensorrt, model, prefix=None, shapes=None):
    """The export as it stands, as other tools build it."""
    builder = tensorrt.Builder(logger())
    network, config = builder.create_network(), builder.create_builder_config()
    assert tensorrt.OnnxParser(network, logger()).parse(model.read_bytes())
    if shapes:
        profile = builder.create_optimization_profile()
        profile.set_shape(network.get_input(0).name, *shapes)
        config.add_optimization_profile(profile)
    text = json.dumps(prefix).encode()
    header = len(text).to_bytes(4, "little") + text if prefix else b""
    model.with_suffix(".engine").write_bytes(
        header + bytes(builder.build_serialized_network(network, config))
    )
    return model.with_suffix(".engine")


def manifest_of(engine):
    return json.loads(engine.with_name(f"{engine.name}.json").read_text())


def assert_real_engine(path, precision):
    plan, manifest = path.read_bytes(), manifest_of(path)
    assert plan[:4] == b"vtrt"
    assert int.from_bytes(plan[16:24], "little") == len(plan)  # TensorRT's own count: nothing is added or cut
    assert manifest["plan_sha256"] == hashlib.sha256(plan).hexdigest()
    assert (manifest["version"], manifest["precision"], manifest["target"]["gpu"]) == (2, precision, None)
    assert manifest["target"]["tensorrt"].startswith("TensorRT-RTX 1.")
    assert manifest["check"]["subject"] == "onnx"
    assert manifest["check"]["matched"] > 0
    assert manifest["first_load_check"]["jpegs"]
    assert manifest["fallback"] is None


def edit_manifest(engine, **changes):
    engine.with_name(f"{engine.name}.json").write_text(json.dumps(manifest_of(engine) | changes))


def pair(engine):
    return engine.read_bytes(), manifest_of(engine)
