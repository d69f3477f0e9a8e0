"""What a file takes is read from its graph and its weights. Each answer is a plain file's, run whole."""

import cv2
import numpy as np
import onnx
import pytest
from onnx import TensorProto

from edge_yolo import Detector, InputError
from edge_yolo.core.options import Options
from edge_yolo.inspection import describe, describe_as_yaml
from edge_yolo.models.layouts.hints import Hints, gather_hints
from edge_yolo.models.prepare import prepare
from tests.export_forms import FRAME, MEAN, SIZE, STD, assert_finds, reworked, v8_pairs, with_first_layer
from tests.exports import save_export

RGB = FRAME[..., ::-1] / 255
NHWC, BYTES = {"takes": [1, *SIZE, 3]}, {"dtype": TensorProto.UINT8}


@pytest.fixture
def plain(tmp_path):
    return save_export(tmp_path / "plain.onnx")


def spec_file(tmp_path, text):
    (tmp_path / "spec.yaml").write_text(text)
    return tmp_path / "spec.yaml"


def swap(g, x):
    return g.op("Gather", x, [2, 1, 0], axis=1)


def widen(g, x):
    return g.op("Div", g.op("Cast", x, to=TensorProto.FLOAT), 255.0)


def standardise(g, x, order=slice(None)):
    return g.op("Div", g.op("Sub", x, 255 * MEAN[order, None, None]), 255 * STD[order, None, None])


@pytest.mark.parametrize(
    ("before", "options", "channels", "pixels"),
    [
        (lambda g, x: g.op("Mul", swap(g, x), 1 / 255), {}, "bgr", RGB),
        (lambda g, x: g.op("Conv", x, np.eye(3)[::-1, :, None, None] / 255), {}, "bgr", RGB),
        (widen, BYTES, "rgb", RGB),
        (lambda g, x: g.turn(widen(g, x), 0, 3, 1, 2), BYTES | NHWC, "rgb", RGB),
        (
            lambda g, x: g.op("Unsqueeze", g.turn(widen(g, x), 2, 0, 1), [0]),
            BYTES | {"takes": [*SIZE, 3]},
            "rgb",
            RGB,
        ),
        (standardise, {}, "rgb", (RGB - MEAN) / STD),
        (lambda g, x: standardise(g, x, slice(None, None, -1)), {}, "bgr", ((RGB - MEAN) / STD)[..., ::-1]),
        (lambda g, x: g.op("Sub", g.op("Div", x, 127.5), 1.0), {}, "rgb", RGB * 2 - 1),
    ],
    ids=["swap", "convolution", "uint8", "nhwc", "no batch", "mean", "mean in bgr", "signed"],
)
def test_preprocessing_in_the_graph_is_read_and_cut(tmp_path, plain, before, options, channels, pixels):
    path = reworked(plain, tmp_path / "m.onnx", before, **options)
    with Detector(path, backend="cpu") as detector:
        assert_finds(detector, v8_pairs(plain, pixels))
    taken = detector.spec.input
    assert (taken.channels, taken.scale, taken.multiple) == (channels, 1, 32)
    steps = [node.op_type for node in prepare(path, Hints()).model().proto.graph.node]
    assert steps[: steps.index("Conv") + 2] in (["Conv", "Sigmoid"], ["Add", "Conv", "Sigmoid"])


def test_a_step_that_cannot_be_cut_stays_and_its_scale_is_still_read(tmp_path, plain):
    def mirrored(g, x):
        return g.op("Div", g.op("Slice", x, [-1], [-9999], [3], [-1]), 255.0)

    with Detector(reworked(plain, tmp_path / "m.onnx", mirrored), backend="cpu", fit=False) as detector:
        assert_finds(detector, v8_pairs(plain, RGB[:, ::-1]))


@pytest.mark.parametrize("takes", [[1, 3, "height", "width"], [1, 3, 200, 200]], ids=str)
def test_a_resize_in_the_graph_sets_the_size_and_the_rule(tmp_path, plain, takes):
    def before(g, x):
        return g.op("Div", g.op("Resize", x, "", "", [1, 3, *SIZE]), 255.0)

    tall = cv2.resize(FRAME, None, fx=1, fy=3, interpolation=cv2.INTER_NEAREST)
    with Detector(reworked(plain, tmp_path / "m.onnx", before, takes=takes), backend="cpu") as detector:
        assert_finds(detector, v8_pairs(plain, RGB) * (1, 3, 1, 3, 1, 1), tall, px=0.06)


def test_a_letterbox_in_the_graph(tmp_path, plain):
    def before(g, x):
        padded = g.op("Pad", g.op("Resize", x, "", "", [1, 3, 64, 128]), [0, 0, 0, 0, 0, 0, 32, 0], 20.0)
        return g.op("Div", padded, 255.0)

    taken = prepare(reworked(plain, tmp_path / "m.onnx", before, takes=[1, 3, 128, 256]), Hints()).spec.input
    assert (taken.size, taken.resize, taken.centred, taken.pad) == (SIZE, "letterbox", False, 20)


def test_one_channel(tmp_path, plain):
    path = with_first_layer(plain, tmp_path / "m.onnx", lambda filters, biases: (filters[:, :1] * 2, biases))
    with Detector(path, backend="cpu") as detector:
        assert_finds(detector, v8_pairs(path, cv2.cvtColor(FRAME.astype("f4"), cv2.COLOR_BGR2GRAY) / 255))
    assert detector.spec.input.channels == "gray"


@pytest.mark.parametrize(
    ("text", "pixels"),
    [
        (f"mean: {MEAN.tolist()}\nstd: {STD.tolist()}", lambda rgb: (rgb - MEAN) / STD),
        ("mean: [103.53, 116.28, 123.675]\nstd: 60", lambda rgb: (rgb - MEAN)[..., ::-1] * 255 / 60),
        (
            "channels: gray\nmean: 0.5\nstd: 0.25",
            lambda rgb: (rgb @ [0.299, 0.587, 0.114])[..., None].repeat(3, 2) * 4 - 2,
        ),
    ],
    ids=["scaled", "in bytes and bgr", "gray"],
)
def test_a_specs_mean_and_std_hold_for_the_padding_too(tmp_path, plain, text, pixels):
    padded = np.pad(FRAME[16:-16], [(16, 16), (0, 0), (0, 0)], constant_values=114)
    expected = v8_pairs(plain, pixels(padded[..., ::-1] / 255))
    expected[:, 1:4:2] = (expected[:, 1:4:2] - 16).clip(0, 64)
    with Detector(plain, backend="cpu", fit=False, spec=spec_file(tmp_path, text)) as detector:
        assert_finds(detector, expected, FRAME[16:-16])


def trained_on(mean, std):
    """A first layer as batch norm leaves it, for an input of this mean and spread."""

    def change(filters, biases):
        filters = np.random.default_rng(1).normal(0, 0.2 / std, filters.shape)
        return filters, -mean * filters.sum(axis=(1, 2, 3))

    return change


@pytest.mark.parametrize(
    ("mean", "std", "pixels"),
    [(0.45, 0.25, RGB), (115, 60, RGB * 255), (-0.1, 1, (RGB - MEAN) / STD)],
    ids=list("abc"),
)
def test_the_weights_tell_the_range(tmp_path, plain, caplog, mean, std, pixels):
    path = with_first_layer(plain, tmp_path / "m.onnx", trained_on(mean, std))
    with Detector(path, backend="cpu") as detector:
        assert_finds(detector, v8_pairs(path, pixels))
    assert ("the weights call for" in caplog.text) == (mean != 0.45)


def test_weights_that_leave_the_range_open_are_refused_until_a_spec_settles_it(tmp_path):
    path = with_first_layer(
        save_export(tmp_path / "x.onnx", "yolox"), tmp_path / "m.onnx", trained_on(0.45, 0.25)
    )
    with pytest.raises(InputError, match=r"expected to take pixels from 0 to 255.*'scale: 0\.00392157'"):
        prepare(path, Hints())
    assert prepare(path, Hints(scale=0.00392157)).spec.input.scale == 0.00392157


def test_inspect_tells_proven_from_assumed_and_reads_back(tmp_path, plain):
    path = reworked(plain, tmp_path / "m.onnx", lambda g, x: swap(g, widen(g, x)), **BYTES)
    facts = describe(path, Hints())
    assert facts["evidence"][-2:] == [
        "Input, proven by the graph: red and blue are exchanged inside; uint8 pixels from 0 to 255.",
        "Input, assumed: BGR order; letterbox.",
    ]
    assert describe(path, gather_hints(Options(spec=spec_file(tmp_path, describe_as_yaml(facts))))) == facts
    with pytest.raises(InputError, match="takes uint8 pixels"):
        prepare(path, Hints(scale=1 / 255))


def test_a_prepared_file_takes_the_mean_that_it_has_and_no_other(tmp_path, plain):
    hints = Hints(mean=(0.5,), std=(0.25,))
    (stored := tmp_path / "stored.onnx").write_bytes(prepare(plain, hints).onnx)
    assert prepare(stored, hints).onnx == stored.read_bytes()
    for other in (Hints(mean=(0.4,)), Hints(channels="gray")):
        with pytest.raises(InputError, match="made without it"):
            prepare(stored, other)


def test_a_second_input_that_is_no_size_is_refused(tmp_path, plain):
    model = onnx.load(plain)
    model.graph.input.append(onnx.helper.make_tensor_value_info("words", TensorProto.FLOAT, [1, 3, 512]))
    onnx.save(model, plain)
    with pytest.raises(InputError, match=r"it takes .*words"):
        prepare(plain, Hints())


@pytest.mark.parametrize(
    ("pickled", "command"),
    [
        (b"cultralytics.nn.tasks\nDetectionModel\n", "yolo export model='.*my best.pt' format=onnx"),
        (b"cmodels.yolo\nModel\n", "python export.py --weights '.*my best.pt' --include onnx"),
    ],
)
def test_a_checkpoint_gets_its_trainers_export_command(tmp_path, pickled, command):
    (tmp_path / "my best.pt").write_bytes(b"PK\x03\x04" + pickled)
    with pytest.raises(InputError, match=f"{command}$"):
        prepare(tmp_path / "my best.pt", Hints())
