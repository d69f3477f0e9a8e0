"""DETRs, and inputs that the graph normalises, as engines."""

import numpy as np
import onnx
import pytest
from msgspec.structs import replace

import edge_yolo
from edge_yolo import CheckError, Detector, InputError
from edge_yolo.backends.gpu.engine.manifest import CheckReport
from edge_yolo.backends.gpu.engine.shape_profile import Profile
from edge_yolo.building.check.compare import faults_in
from edge_yolo.building.check.images import check_frames
from edge_yolo.building.check.verdict import SelfCheck
from edge_yolo.building.precision.ranges import element_types
from edge_yolo.models.layouts.hints import Hints
from edge_yolo.models.model import Model
from edge_yolo.models.onnx.network import Network
from edge_yolo.models.prepare import prepare
from tests.building.breakages import swapped_channels
from tests.building.builds import trtexec
from tests.export_forms import FRAME, assert_finds, detr_pairs, save_detr
from tests.exports import save_export
from tests.matching import rows_of


@pytest.mark.parametrize("ending", ["sized", "logits"])
def test_a_detr_on_the_gpu(tmp_path, gpu, ending):
    with Detector(save_detr(tmp_path / "m.onnx", ending), backend="tensorrt", precision="fp32") as detector:
        assert_finds(detector, detr_pairs(tmp_path))


@pytest.mark.parametrize("spec", ["mean: [0.5, 0.4, 0.3]\nstd: [0.5, 0.6, 0.7]", "channels: gray\nmean: 0.4"])
def test_a_mean_and_grey_on_the_gpu(tmp_path, gpu, spec):
    (tmp_path / "spec.yaml").write_text(spec)
    path, given = save_export(tmp_path / "m.onnx"), {"spec": tmp_path / "spec.yaml", "fit": False}
    with Detector(path, backend="cpu", conf=0.2, iou=1.0, multi_label=True, max_det=30000, **given) as cpu:
        expected = rows_of(cpu(FRAME[16:]))
    with Detector(path, backend="tensorrt", precision="fp32", **given) as detector:
        assert_finds(detector, expected, FRAME[16:])


def test_fp16_leaves_a_detrs_ranking_norms_and_decoder_alone(tmp_path):
    path = edge_yolo.build(save_detr(tmp_path / "m.onnx", "sized"), onnx_only=True)
    network = Network(onnx.load(path))
    kinds = element_types(network)
    halves = [node for node in network.nodes if kinds[node.output[0]] == onnx.TensorProto.FLOAT16]
    layers = [node.op_type for node in halves if node.op_type != "Cast"]
    assert layers.count("Conv") == sum(node.op_type == "Conv" for node in network.nodes)
    assert layers.count("MatMul") == 2  # the encoder's, and not the one that ranks
    assert not {"Sub", "Div", "Relu", "Gather"} & set(layers)


def test_a_detr_builds_with_tensorrt_rtx(tmp_path, rtx):
    assert edge_yolo.build(save_detr(tmp_path / "m.onnx", "sized")).stat().st_size


def test_the_check_passes_queries_in_another_order_and_fails_a_broken_build(tmp_path):
    prepared = prepare(save_detr(tmp_path / "m.onnx", "table"), Hints())
    model, spec = prepared.model(), prepared.spec
    profile = Profile.choose(spec.input, True, 1)
    check = SelfCheck.of(prepared.onnx, spec, profile, check_frames(None, spec.input), "m.onnx")
    proto = model.copy_proto()
    proto.graph.node[-1].output[0] = "in order"
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.arange(40)[::-1].copy(), "backwards"))
    proto.graph.node.append(
        onnx.helper.make_node("Gather", ["in order", "backwards"], spec.head.tensors, axis=1)
    )
    assert check.check_onnx(Model(proto, spec), "fp16").lost == 0
    level = replace(spec.head.levels[0], anchors_px=((96.0, 128.0),))
    for broken in (
        swapped_channels(model),
        Model(model.proto, replace(spec, head=replace(spec.head, levels=(level,)))),
    ):
        with pytest.raises(CheckError):
            check.check_onnx(broken, "fp16")


def test_another_tools_detr_engine_is_tried_against_its_spec(tmp_path, gpu):
    engine = trtexec(gpu.tensorrt, save_detr(tmp_path / "m.onnx", "rows"))
    (spec := tmp_path / "spec.yaml").write_text("layout: rows\nclasses: 5")
    with pytest.raises(InputError, match="inside out"):
        Detector(engine, spec=spec)
    spec.write_text("family: rt-detr\nclasses: 5")
    with Detector(engine, spec=spec) as detector:
        expected = detr_pairs(tmp_path)
        assert_finds(detector, expected[np.argsort(-expected[:, 4])[:40]])


def test_an_unsteady_original_widens_the_limits_but_only_so_far():
    def report(lost):
        figures = {"images": 4, "found": 20, "threshold": 0.25, "new": 0, "score_shift": 0.0, "overlap": 1.0}
        return CheckReport(subject="onnx", matched=20 - lost, lost=lost, head_error=None, **figures)

    assert faults_in(report(6), "fp16", noise=report(0))
    assert not faults_in(report(6), "fp16", noise=report(4))
    assert faults_in(report(16), "fp16", noise=report(19))
