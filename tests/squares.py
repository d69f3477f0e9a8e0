"""A detector whose right answers are known: it finds red, green and blue squares on a 16-pixel grid."""

import json

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from edge_yolo.core.head import BoxRule, Field, HeadSpec, Level, ScoreRule
from edge_yolo.core.spec import InputSpec, ModelSpec
from edge_yolo.models.model import INPUT_NAME, Model

HEIGHT, WIDTH, SIDE = 64, 96, 16
NAMES = ("red", "green", "blue")


def save_model(path, names=NAMES):
    """A square's score rises with its brightness: 0.12 at 128, 0.73 at 166 and 0.99 and more from 220."""
    weights = np.vstack([np.zeros((4, 3)), 40 * np.eye(3) - 20]).reshape(7, 3, 1, 1)
    constants = {"w": weights, "b": np.array([0.5, 0.5, 0, 0, -12, -12, -12])}
    rows, columns = HEIGHT // SIDE, WIDTH // SIDE
    graph = helper.make_graph(
        [
            helper.make_node(
                "AveragePool", [INPUT_NAME], ["mean"], kernel_shape=[SIDE] * 2, strides=[SIDE] * 2
            ),
            helper.make_node("Conv", ["mean", "w", "b"], ["head"]),
        ],
        "squares",
        [helper.make_tensor_value_info(INPUT_NAME, TensorProto.FLOAT, [1, 3, HEIGHT, WIDTH])],
        [helper.make_tensor_value_info("head", TensorProto.FLOAT, [1, 7, rows, columns])],
        [numpy_helper.from_array(values.astype(np.float32), name) for name, values in constants.items()],
    )
    box, classes = (Field.planar("head", rows * columns, first) for first in (0, 4))
    level = Level(rows, columns, (SIDE, SIDE), ((SIDE, SIDE),), box, classes)
    head = HeadSpec((level,), 3, BoxRule.CELL_EXP, ScoreRule.SIGMOID)
    proto = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    path.write_bytes(Model(proto, ModelSpec("squares", InputSpec(HEIGHT, WIDTH), head, names)).to_bytes())
    return path


def picture(*squares):
    """RGB, from (class id, column, row) or (class id, column, row, brightness)."""
    rgb = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    for class_id, column, row, *brightness in squares:
        square = rgb[row * SIDE : (row + 1) * SIDE, column * SIDE : (column + 1) * SIDE]
        square[..., class_id] = brightness[0] if brightness else 255
    return rgb


def save_picture(path, *squares):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(picture(*squares)).save(path, quality=100, subsampling=0)
    return path


def yolo_rows(*squares):
    width, height = SIDE / WIDTH, SIDE / HEIGHT
    return "".join(
        f"{class_id} {(column + 0.5) * width} {(row + 0.5) * height} {width} {height}\n"
        for class_id, column, row, *_ in squares
    )


def save_coco(folder, shown, labelled=None, categories=None):
    """One list of squares for each image. `categories` is (id, name) by class. Ids match no file name."""
    categories = categories or [(3, "red"), (8, "green"), (90, "blue")]
    for number, squares in enumerate(shown):
        save_picture(folder / "images" / f"{number}.png", *squares)
    document = {
        "images": [
            {"id": 50 - number, "file_name": f"{number}.png", "width": WIDTH, "height": HEIGHT}
            for number in range(len(shown))
        ],
        "categories": [{"id": given, "name": name} for given, name in categories],
        "annotations": [
            {
                "image_id": 50 - number,
                "category_id": categories[class_id][0],
                "bbox": [x * SIDE, y * SIDE, SIDE, SIDE],
            }
            for number, squares in enumerate(labelled or shown)
            for class_id, x, y, *_ in squares
        ],
    }
    (folder / "labels.json").write_text(json.dumps(document, indent=1))
    return folder / "labels.json"
