"""Small Darknet models with seeded, untrained weights: one for each type of head.

`write(name, folder)` gives the .cfg, with its weights (and tree) beside it. Each finds boxes in any picture.
"""

import struct

import numpy as np

from tests.reference import darknet, families

SIZE = (64, 96)  # height, width
CLASSES = 3
TREE = {
    "animal": -1, "vehicle": -1, "dog": 0, "cat": 0, "bird": 0, "car": 1, "bus": 1,
    "terrier": 2, "spaniel": 2,
}  # fmt: skip
_ANCHORS = (10, 14, 23, 27, 30, 18, 37, 50)
_ANCHORS_IN_CELLS = (0.9, 1.3, 2.2, 1.6)


def conv(filters, size=3, stride=1, activation="leaky", **options):
    shape = {"filters": filters, "size": size, "stride": stride, "pad": 1}
    return "convolutional", {"batch_normalize": 1, **shape, "activation": activation, **options}


def pool(size=2, stride=2):
    return "maxpool", {"size": size, "stride": stride}


def route(*layers, **options):
    return "route", {"layers": layers, **options}


def detection(**options):
    head = {"classes": CLASSES, "coords": 4, "side": 3, "num": 2, "sqrt": 1, **options}
    outputs = head["side"] ** 2 * (5 * head["num"] + head["classes"])
    return [("connected", {"output": outputs, "activation": "linear"}), ("detection", head)]


def region(classes=CLASSES, **options):
    head = {"anchors": _ANCHORS_IN_CELLS, "classes": classes, "num": 2, "softmax": 1, **options}
    return [conv(2 * (5 + classes), 1, activation="linear", batch_normalize=0), ("region", head)]


def yolo(*mask, **options):
    last = "logistic" if options.get("new_coords") else "linear"
    head = {"mask": mask, "anchors": _ANCHORS, "classes": CLASSES, "num": 4, **options}
    return [conv(len(mask) * (5 + CLASSES), 1, activation=last, batch_normalize=0), ("yolo", head)]


def _two_levels(activation, split, coarse, fine):
    return [
        conv(8, stride=2, activation=activation), pool(),
        conv(8, activation=activation), route(-1, **split),
        conv(8, stride=2, activation=activation),
        conv(8, groups=4, activation=activation), ("shortcut", {"from": (-2,), "activation": "linear"}),
        conv(12, stride=2, activation=activation), pool(2, 1), pool(3, 1), route(-1, -2, -3),
        *yolo(2, 3, **coarse),
        route(7), ("upsample", {"stride": 2}), route(-1, 6),
        *yolo(0, 1, **fine),
    ]  # fmt: skip


_STEM = [conv(8, stride=2), pool(), conv(8, stride=2)]
_LOCAL = "local", {"size": 3, "stride": 1, "pad": 1, "filters": 4, "activation": "leaky"}
_SECOND_HALF = {"groups": 2, "group_id": 1}
_NEW_COORDS = {"new_coords": 1, "scale_x_y": 2.0}

MODELS = {
    "v1": [*_STEM, pool(), _LOCAL, ("dropout", {"probability": 0.5}), *detection()],
    "v2": [*_STEM, pool(), conv(8), route(2), ("reorg", {"stride": 2}), route(-1, -3), *region()],
    "tree": [*_STEM, pool(), *region(len(TREE), tree="data/small.tree")],
    "v3": _two_levels("leaky", {}, {}, {}),
    "v4": _two_levels("mish", _SECOND_HALF, {"scale_x_y": 1.05, "nms_kind": "greedynms"}, {"scale_x_y": 1.2}),
    "new_coords": _two_levels("swish", _SECOND_HALF, _NEW_COORDS, _NEW_COORDS),
}


def cfg_text(layers, size=SIZE, **net):
    sections = [("net", {"batch": 64, "height": size[0], "width": size[1], "channels": 3, **net}), *layers]
    return "\n".join(
        f"[{kind}]\n"
        + "".join(f"{key}={','.join(map(str, np.ravel(value)))}\n" for key, value in options.items())
        for kind, options in sections
    )


def run_reference(layers, image):
    """Every layer's output for an RGB channels x rows x columns image, and the weights made up for them."""
    rng, taken = np.random.default_rng(0), []
    ranges = {"bias": (-0.6, 0.4), "scale": (0.8, 1.2), "mean": (-0.2, 0.2), "variance": (0.5, 1.5)}

    def take(count, role):
        low, high = ranges.get(role) or (-((4 / role) ** 0.5), (4 / role) ** 0.5)
        taken.append(rng.uniform(low, high, count).astype("<f4"))
        return taken[-1]

    return darknet.forward(layers, image, take), np.concatenate(taken)


def write(name, folder, layers=None, size=SIZE, **net):
    """NAME.cfg and NAME.weights: one of MODELS, or the given layers."""
    layers = layers or MODELS[name]
    _, values = run_reference(layers, np.zeros((net.get("channels", 3), *size)))
    kind, head = layers[-1]
    header = struct.pack("<3iq", 0, 2, 0, 1000) if kind == "yolo" else struct.pack("<4i", 0, 1, 0, 1000)
    (folder / f"{name}.weights").write_bytes(header + values.tobytes())
    if "tree" in head:
        (folder / "data").mkdir(exist_ok=True)
        (folder / head["tree"]).write_text("".join(f"{label} {parent}\n" for label, parent in TREE.items()))
    cfg = folder / f"{name}.cfg"
    cfg.write_text(cfg_text(layers, size, **net))
    return cfg


def reference_boxes(layers, picture_bgr, hier=0.5):
    """What tests.reference decodes from a picture that is already of the network's size."""
    size = picture_bgr.shape[:2]
    outputs, _ = run_reference(layers, picture_bgr[..., ::-1].transpose(2, 0, 1) / 255)
    for (kind, head), output in zip(layers, outputs, strict=True):
        if kind == "detection":
            yield from families.v1_blocks(
                output, size, head["side"], head["num"], head["classes"], head["sqrt"]
            )
        elif kind in ("region", "yolo"):
            stride, anchors = size[0] // output.shape[1], np.reshape(head["anchors"], (-1, 2))
            if "tree" in head:
                yield from families.tree_walk(output, stride, anchors, list(TREE.values()), hier)
            elif kind == "region":
                yield from families.v2(output, stride, anchors)
            else:
                decode = families.new_coords if head.get("new_coords") else families.v3
                yield from decode(output, stride, anchors[list(head["mask"])], head.get("scale_x_y", 1))
