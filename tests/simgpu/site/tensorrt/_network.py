"""An ONNX file on ONNX Runtime, with the questions that an engine can answer."""

import functools

import numpy as np


@functools.lru_cache(maxsize=2)
def _session(onnx):
    import onnxruntime

    if b"QuantizeLinear" in onnx:
        from edge_yolo.models.onnx.int8_workarounds import with_half_rounding_fixed, without_saturation

        onnx = without_saturation(with_half_rounding_fixed(onnx))
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1  # tests run side by side
    return onnxruntime.InferenceSession(onnx, options, ["CPUExecutionProvider"])


def _described(values):
    def dtype(value):
        name = value.type.removeprefix("tensor(").removesuffix(")")
        return "float32" if name == "float" else name

    return {
        value.name: (tuple(side if isinstance(side, int) else -1 for side in value.shape), dtype(value))
        for value in values
    }


class Network:
    def __init__(self, onnx):
        self.onnx, self._session = onnx, _session(onnx)
        self.inputs = _described(self._session.get_inputs())
        self.outputs = _described(self._session.get_outputs())
        self._shapes = {}

    def run(self, inputs):
        return dict(zip(self.outputs, self._session.run(None, inputs), strict=True))

    def output_shapes(self, input_shapes):
        """Found by running on a black picture. A side that comes out empty must depend on the data."""
        key = tuple(input_shapes.items())
        if key not in self._shapes:
            shapes = {name: shape for name, (shape, _) in self.outputs.items()}
            if any(-1 in shape for shape in shapes.values()):
                shapes = self._measured(input_shapes)
            self._shapes[key] = shapes
        return self._shapes[key]

    def _measured(self, input_shapes):
        black = self.run(
            {name: np.zeros(shape, self.inputs[name][1]) for name, shape in input_shapes.items()}
        )
        return {name: tuple(side or -1 for side in values.shape) for name, values in black.items()}
