"""The ways in which converted models are known to go wrong. Each takes a Model and gives a broken one."""

import numpy as np
from msgspec.structs import replace
from onnx import TensorProto, helper, numpy_helper

from edge_yolo.models.model import Model


def swapped_channels(model):
    other = {"rgb": "bgr", "bgr": "rgb"}[model.spec.input.channels]
    return Model(model.proto, replace(model.spec, input=replace(model.spec.input, channels=other)))


def missing_scale(model):
    scale = 1.0 if model.spec.input.scale < 1 else 1 / 255
    return Model(model.proto, replace(model.spec, input=replace(model.spec.input, scale=scale)))


def wrong_anchors(model):
    """Anchors from another training run, a fifth larger."""
    levels = tuple(
        replace(level, anchors_px=tuple((width * 1.2, height * 1.2) for width, height in level.anchors_px))
        for level in model.spec.head.levels
    )
    return Model(model.proto, replace(model.spec, head=replace(model.spec.head, levels=levels)))


def quantised_tail(model):
    """The outputs are rounded to one INT8 scale that is wide enough for pixel coordinates."""
    proto = model.copy_proto()
    proto.graph.initializer.append(numpy_helper.from_array(np.array(640 / 127, np.float32), "tail scale"))
    proto.graph.initializer.append(numpy_helper.from_array(np.array(0, np.int8), "tail zero"))
    for output in proto.graph.output:
        exact, wide, small, rounded = (f"{output.name} {step}" for step in range(4))
        for node in proto.graph.node:
            for names in (node.input, node.output):
                names[:] = [exact if name == output.name else name for name in names]
        proto.graph.node.extend(
            [
                helper.make_node("Cast", [exact], [wide], to=TensorProto.FLOAT),
                helper.make_node("QuantizeLinear", [wide, "tail scale", "tail zero"], [small]),
                helper.make_node("DequantizeLinear", [small, "tail scale", "tail zero"], [rounded]),
                helper.make_node("Cast", [rounded], [output.name], to=output.type.tensor_type.elem_type),
            ]
        )
    return Model(proto, model.spec)


def overflowing_layer(model):
    """The first layer's result is multiplied by 2 ** 30 and divided again, which is exact in FP32."""
    proto = model.copy_proto()
    index, first = next(
        (index, node) for index, node in enumerate(proto.graph.node) if node.op_type == "Conv"
    )
    dtype = helper.tensor_dtype_to_np_dtype(proto.graph.input[0].type.tensor_type.elem_type)
    proto.graph.initializer.append(numpy_helper.from_array(np.array(2**15, dtype), "gain"))
    names = ["before", "large", "huge", "large again", first.output[0]]
    first.output[0] = names[0]
    for step, operator in enumerate(["Mul", "Mul", "Div", "Div"]):
        proto.graph.node.insert(
            index + 1 + step, helper.make_node(operator, [names[step], "gain"], [names[step + 1]])
        )
    return Model(proto, model.spec)
