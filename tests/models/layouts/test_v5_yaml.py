import pytest
import yaml

from edge_yolo.core.errors import InputError
from edge_yolo.models.layouts.v5_yaml import read_architecture

ANCHORS = [[10, 13, 16, 30, 33, 23], [30, 61, 62, 45, 59, 119], [116, 90, 156, 198, 373, 326]]


def stock(
    widths=(128, 256, 512, 1024), stem=("Conv", [64, 6, 2, 2]), block="C3", pooling=("SPPF", [1024, 5])
):
    """YOLOv5's layout: a stage for each width, then a path down the pyramid and back up."""
    rows = [[-1, 1, *stem]]
    for width, repeats in zip(widths, (3, 6, 9, 3, 3), strict=False):
        rows += [[-1, 1, "Conv", [width, 3, 2]], [-1, repeats, block, [width]]]
    rows.append([-1, 1, *pooling])
    backbone, laterals = len(rows), []
    for stage in range(len(widths) - 2, 0, -1):
        laterals.append(len(rows))
        rows += [[-1, 1, "Conv", [widths[stage], 1, 1]], [-1, 1, "nn.Upsample", ["None", 2, "nearest"]]]
        rows += [[[-1, 2 * stage + 2], 1, "Concat", [1]], [-1, 3, block, [widths[stage], False]]]
    outputs = [len(rows) - 1]
    for stage, lateral in enumerate(laterals[::-1], start=1):
        rows += [[-1, 1, "Conv", [widths[stage], 3, 2]], [[-1, lateral], 1, "Concat", [1]]]
        rows.append([-1, 3, block, [widths[stage + 1], False]])
        outputs.append(len(rows) - 1)
    rows.append([outputs, 1, "Detect", ["nc", "anchors"]])
    sizes = {"nc": 80, "depth_multiple": 0.33, "width_multiple": 0.5, "anchors": ANCHORS}
    return {**sizes, "backbone": rows[:backbone], "head": rows[backbone:]}


@pytest.fixture
def read(tmp_path):
    def saved_and_read(document, **changes):
        (tmp_path / "model.yaml").write_text(yaml.safe_dump({**document, **changes}))
        return read_architecture(tmp_path / "model.yaml")

    return saved_and_read


def test_yolov5s(read):
    architecture = read(stock())
    assert architecture.layers[-1].sources == (17, 20, 23)
    assert (architecture.strides, architecture.box_count((640, 640))) == ((8, 16, 32), 25_200)
    lines = architecture.describe((736, 1280)).splitlines()
    assert lines[13].split() == ["12", "11,", "6", "1", "Concat", "512x46x80", "1"]
    assert "stride 8: grid 92x160, anchors 10x13, 16x30, 33x23" in lines
    assert lines[-1] == "57,960 boxes at 736x1280, 80 classes"


@pytest.mark.parametrize(
    ("depth", "width", "repeats", "channels"),
    [
        (0.33, 0.25, [1, 2, 3, 1], [32, 64, 128, 256]),
        (0.67, 0.75, [2, 4, 6, 2], [96, 192, 384, 768]),
        (1.33, 1.25, [4, 8, 12, 4], [160, 320, 640, 1280]),
        (0.01, 0.1, [1, 1, 1, 1], [16, 32, 56, 104]),
    ],
)
def test_the_multiples(read, depth, width, repeats, channels):
    stages = read(stock(), depth_multiple=depth, width_multiple=width).layers[2:9:2]
    assert ([layer.repeats for layer in stages], [layer.channels for layer in stages]) == (repeats, channels)


def test_p6_with_anchors_left_to_training(read):
    architecture = read(stock((128, 256, 512, 768, 1024)), anchors=3)
    assert (architecture.strides, architecture.anchors) == ((8, 16, 32, 64), None)
    assert "102,000 boxes" in architecture.describe((1280, 1280))
    with pytest.raises(InputError, match="multiples of 64"):
        architecture.describe((736, 1280))


def test_the_first_releases(read):
    """Focus, BottleneckCSP and SPP; head convolutions as layers of their own; anchors listed coarse first."""
    old = stock(stem=("Focus", [64, 3]), block="BottleneckCSP", pooling=("SPP", [1024, [5, 9, 13]]))
    heads = [[source, 1, "nn.Conv2d", ["na * (nc + 5)", 1, 1]] for source in old["head"].pop()[0]]
    old["head"] += [*heads, [[], 1, "Detect", ["nc", "anchors"]]]
    architecture = read(old, anchors=ANCHORS[::-1])
    assert [layer.channels for layer in architecture.layers[-4:-1]] == [255] * 3
    assert (architecture.strides, architecture.anchors[0][0]) == ((8, 16, 32), (10, 13))


def test_modules_that_only_move_pixels(read):
    backbone = [
        [-1, 1, "Contract", [4]],
        [-1, 1, "nn.MaxPool2d", [2, 2, 0]],
        [-1, 1, "nn.ZeroPad2d", [[0, 1, 0, 1]]],
        [-1, 1, "nn.MaxPool2d", [2, 1, 0]],
        [-1, 1, "Expand", [2]],
        [-1, 1, "nn.ConvTranspose2d", [32, 4, 2, 1]],
    ]
    layers = read(stock(), backbone=backbone, head=[[[3], 1, "Detect", []]], anchors=3).layers[:-1]
    shapes = [(48, 4), (48, 8), (48, 8), (48, 8), (12, 4), (16, 2)]
    assert [(layer.channels, layer.stride) for layer in layers] == shapes


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"nc": 0}, "nc"),
        ({"backbone": [[-1, 1, "Conv"]]}, r"backbone\[0\]"),
        ({"backbone": [[-1, 1, "C2f", [64]]]}, "layer 0 .* C2f is not one of"),
        ({"backbone": [[-1, 1, "Conv", ["2**6"]]]}, "channel count"),
        ({"backbone": [[-1, 1, "Conv", []]]}, "channel count"),
        ({"backbone": [[-1, 1, "Conv", [64, 3, "two"]]]}, "must be a number"),
        ({"backbone": [[4, 1, "Conv", [64]]]}, "earlier layers"),
        ({"head": [[[4, 6], 1, "Concat", [1]]]}, "different strides"),
        ({"head": [[-1, 1, "Conv", [64]]]}, "must be Detect"),
        ({"anchors": ANCHORS[:2]}, "has 3 levels"),
    ],
)
def test_a_bad_file_is_refused(read, changes, cause):
    with pytest.raises(InputError, match=rf"model\.yaml.*{cause}"):
        read(stock(), **changes)
