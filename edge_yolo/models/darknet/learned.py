"""The layers that have weights."""

import math
from collections.abc import Sequence

import numpy as np

from edge_yolo.models.darknet.layer import Layer, LayerShape
from edge_yolo.models.darknet.weights import Parameters
from edge_yolo.models.darknet.writer import Writer
from edge_yolo.ops.fields import Floats

# As both forks have it on a GPU, and so in training. pjreddie's CPU code divides by sqrt(variance) + 1e-6.
_VARIANCE_EPSILON = 1e-5


class _Filters(Layer):
    """A bias and a row of weights for each output channel, and perhaps batch normalisation."""

    def expect_filters(self, row_length: int) -> None:
        self.read_activation("logistic")
        self.normalised = self.section.flag("batch_normalize")
        self.statistics_count = 3 * self.shape.channels * self.normalised
        self.parameter_count = self.shape.channels * (1 + row_length) + self.statistics_count

    def folded(self, rows: Floats, bias: Floats, statistics: Floats) -> tuple[Floats, Floats]:
        """The rows and bias with batch normalisation multiplied in."""
        if not self.normalised:
            return rows, bias
        scale, mean, variance = statistics.reshape(3, -1).astype(np.float64)
        if variance.min() <= -_VARIANCE_EPSILON:
            raise self.section.error(
                "gets a negative variance from the weights file, so that file is laid out for other layers. "
                "Use the cfg that it was trained with."
            )
        gain = scale / np.sqrt(variance + _VARIANCE_EPSILON)
        return rows * gain.astype(np.float32)[:, None], (bias - mean * gain).astype(np.float32)


class Convolutional(_Filters):
    def configure(self, earlier: Sequence[Layer]) -> None:
        section, inputs = self.section, self.shape.channels
        filters, self.groups = section.count("filters", 1), section.count("groups", 1)
        self.size, self.step = section.count("size", 1), section.count("stride", 1)
        self.padding = section.count("padding", 0, least=0)
        if section.flag("pad"):
            self.padding = self.size // 2
        if inputs % self.groups or filters % self.groups:
            raise section.error(
                f"has groups={self.groups}, which must divide its {inputs} inputs and {filters} filters.",
                "groups",
            )
        self.slide(filters, self.size, self.step, 2 * self.padding)
        self.expect_filters(inputs // self.groups * self.size**2)

    def write(self, graph: Writer, inputs: list[str], parameters: Parameters) -> str:
        filters = self.shape.channels
        bias, statistics, rows = np.split(parameters.values, [filters, filters + self.statistics_count])
        rows, bias = self.folded(rows.reshape(filters, -1), bias, statistics)
        return graph.node(
            "Conv",
            inputs[0],
            graph.floats(rows.reshape(filters, -1, self.size, self.size)),
            graph.floats(bias),
            group=self.groups,
            kernel_shape=[self.size] * 2,
            strides=[self.step] * 2,
            pads=[self.padding] * 4,
        )


class Connected(_Filters):
    rigid = "has a weight for every position of its input"

    def configure(self, earlier: Sequence[Layer]) -> None:
        inputs, self.shape = math.prod(self.shape), LayerShape(self.section.count("output", 1), 1, 1)
        self.expect_filters(inputs)

    def write(self, graph: Writer, inputs: list[str], parameters: Parameters) -> str:
        outputs = self.shape.channels
        bias, rows, statistics = np.split(
            parameters.values, [outputs, self.parameter_count - self.statistics_count]
        )
        rows = rows.reshape(-1, outputs).T if parameters.transposed else rows.reshape(outputs, -1)
        rows, bias = self.folded(rows, bias, statistics)
        flat = graph.node("Flatten", inputs[0])
        product = graph.node("Gemm", flat, graph.floats(rows), graph.floats(bias), transB=1)
        return graph.reshape(product, 0, *self.shape)


class Local(Layer):
    """A convolution with other kernels at each position: one batched product of gathered patches."""

    rigid = "has kernels for every position of its input"

    def configure(self, earlier: Sequence[Layer]) -> None:
        section, source = self.section, self.shape
        self.size, self.step = section.count("size", 1), section.count("stride", 1)
        self.padding = section.count("pad", 0, least=0)  # in pixels, unlike a convolution's
        if self.padding and 2 * self.padding != self.size - 1:
            raise section.error("works in Darknet only with pad=0 or pad=(size-1)/2. Correct it.", "pad")
        self.read_activation("logistic")
        self.slide(section.count("filters", 1), self.size, self.step, 2 * self.padding)
        self.parameter_count = math.prod(self.shape) * (1 + source.channels * self.size**2)

    def write(self, graph: Writer, inputs: list[str], parameters: Parameters) -> str:
        (filters, rows, columns), source = self.shape, self.sources[0].shape
        bias, kernels = np.split(parameters.values, [math.prod(self.shape)])
        pitch = source.width + 2 * self.padding
        corners = np.add.outer(np.arange(rows) * pitch, np.arange(columns)).ravel() * self.step
        window = np.add.outer(np.arange(self.size) * pitch, np.arange(self.size)).ravel()

        padded = graph.node("Pad", inputs[0], graph.integers([0, 0, self.padding, self.padding] * 2))
        taps = graph.integers(np.add.outer(corners, window))
        patches = graph.node("Gather", graph.reshape(padded, 0, 0, -1), taps, axis=2)
        by_position = graph.reshape(graph.node("Transpose", patches, perm=[2, 0, 1, 3]), 0, 0, -1)
        matrices = graph.floats(kernels.reshape(rows * columns, filters, -1).swapaxes(1, 2))
        product = graph.node("Transpose", graph.node("MatMul", by_position, matrices), perm=[1, 2, 0])
        return graph.node(
            "Add", graph.reshape(product, 0, *self.shape), graph.floats(bias.reshape(1, *self.shape))
        )
