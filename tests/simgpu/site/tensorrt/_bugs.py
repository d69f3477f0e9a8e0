"""The ways in which TensorRT has been seen to fail. A test puts functions of a Build in `active`."""

import functools

import numpy as np

active = []


class Refusal(Exception):
    pass


class Build:
    """What TensorRT was asked for. A bug looks at it, and may then refuse it or miscompile it."""

    def __init__(self, network, config):
        import onnx

        self.proto = onnx.load_from_string(network._onnx)
        self.weakly_typed = not network._strongly_typed
        self.flags = {flag.name for flag in config._flags}
        self.level = config.builder_optimization_level
        self.has_timing_cache = config._timings is not None
        self.workspace_limit = next(iter(config._pool_limits.values()), None)

    def nodes(self, op_type):
        return [node for node in self.proto.graph.node if node.op_type == op_type]

    def is_half(self, tensor):
        import onnx

        return self._types[tensor] == onnx.TensorProto.FLOAT16

    @functools.cached_property
    def _types(self):
        import onnx

        graph = onnx.shape_inference.infer_shapes(self.proto, strict_mode=True, check_type=True).graph
        values = (*graph.value_info, *graph.input, *graph.output)
        types = {value.name: value.type.tensor_type.elem_type for value in values}
        return types | {tensor.name: tensor.data_type for tensor in graph.initializer}

    def refuse(self):
        raise Refusal("Error Code 10: Internal Error (Could not find any implementation for node)")

    def miscompile(self, node=None, axis=1):
        """The result of a node, by default the first convolution, comes out reversed along one axis."""
        from onnx import helper, numpy_helper

        graph, node = self.proto.graph, node or self.nodes("Conv")[0]
        result = node.output[0]
        node.output[0] = f"{result} as it should be"
        bounds = {f"{result} {at}": value for at, value in enumerate((-1, -(2**62), axis, -1))}
        graph.initializer.extend(numpy_helper.from_array(np.array([v]), name) for name, v in bounds.items())
        reverse = helper.make_node("Slice", [node.output[0], *bounds], [result])
        graph.node.insert(list(graph.node).index(node) + 1, reverse)


def compiled(network, config):
    """The ONNX file that the engine will really run."""
    if not active:
        return network._onnx
    build = Build(network, config)
    for bug in active:
        bug(build)
    return build.proto.SerializeToString()
