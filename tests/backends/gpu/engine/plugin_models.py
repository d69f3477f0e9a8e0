"""For every kind of head, a tiny model whose outputs are random values shifted by the picture's brightness.

As a command, this builds each with the plugin in the TensorRT that is installed, against the given headers.
"""

import sys
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from edge_yolo.backends.gpu.engine import plugin
from edge_yolo.backends.gpu.engine.builder import build_plan
from edge_yolo.backends.gpu.engine.shape_profile import Profile
from edge_yolo.building.tensorrt_graph import with_plugin
from edge_yolo.core.settings import Settings
from edge_yolo.core.spec import InputSpec, ModelSpec
from edge_yolo.models.model import Model
from tests.backends.gpu.cuda.heads import KINDS, random_head

SIZE = 320, 320


def head_model(kind, half=False):
    head, outputs = random_head(kind)
    element = TensorProto.FLOAT16 if half else TensorProto.FLOAT
    nodes = [helper.make_node("ReduceMean", ["images"], ["brightness"], axes=[1, 2, 3])]
    for name in outputs:
        nodes.append(helper.make_node("Add", [f"{name}.values", "brightness"], [f"{name}.sum"]))
        nodes.append(helper.make_node("Cast", [f"{name}.sum"], [name], to=element))
    graph = helper.make_graph(
        nodes,
        kind,
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, ["batch", 3, *SIZE])],
        [helper.make_tensor_value_info(name, element, None) for name in outputs],
        [
            numpy_helper.from_array(np.array(values[None]), f"{name}.values")
            for name, values in outputs.items()
        ],
    )
    proto = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    return Model(proto, ModelSpec(kind, InputSpec(*SIZE, pad=0, scale=1 / 2048, batchable=True), head))


if __name__ == "__main__":
    plugin.find_headers = lambda: Path(sys.argv[1])
    plugin.load_plugin(None)
    plugin.ready_parser()
    for number, kind in enumerate(KINDS):
        model = with_plugin(head_model(kind, half=number % 2), SIZE, Settings())
        plan = build_plan(model.to_bytes(), Profile(3, SIZE, SIZE, SIZE), "fp32", None).plan
        print(kind, len(plan))
