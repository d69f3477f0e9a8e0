"""The layers without weights, which pick, join and rearrange values."""

from collections.abc import Sequence

from edge_yolo.models.darknet.layer import Layer, LayerShape
from edge_yolo.models.darknet.weights import Parameters
from edge_yolo.models.darknet.writer import Writer
from edge_yolo.models.model import INPUT_NAME

_LUMA_FROM_RGB = (0.299, 0.587, 0.114)


class Input(Layer):
    """[net]. Frames always arrive in colour, so a grey network gets their luma."""

    def configure(self, earlier: Sequence[Layer]) -> None:
        self.shape = LayerShape(*map(self.section.count, ("channels", "height", "width")))
        if self.shape.channels not in (1, 3):
            raise self.section.error("must have channels=3 or 1: edge-yolo feeds colour or grey.", "channels")

    def write(self, graph: Writer, inputs: list[str], parameters: Parameters) -> str:
        if self.shape.channels == 3:
            return INPUT_NAME
        return graph.node("Conv", INPUT_NAME, graph.floats([[[[weight]] for weight in _LUMA_FROM_RGB]]))


class Crop(Layer):
    """Outside training it takes the middle, and maps 0..1 to -1..1 unless `noadjust` is set."""

    rigid = "cuts its input to a fixed size"

    def configure(self, earlier: Sequence[Layer]) -> None:
        source = self.shape
        self.shape = LayerShape(source.channels, *map(self.section.count, ("crop_height", "crop_width")))
        self.adjusts = not self.section.flag("noadjust")
        if self.shape.height > source.height or self.shape.width > source.width:
            raise self.section.error(f"cannot cut {self.shape} out of {source}. Make the crop smaller.")

    def write(self, graph: Writer, inputs: list[str], parameters: Parameters) -> str:
        tensor = inputs[0]
        for axis, whole, kept in zip((2, 3), self.sources[0].shape[1:], self.shape[1:], strict=True):
            if kept < whole:
                tensor = graph.slice(tensor, axis, (whole - kept) // 2, (whole - kept) // 2 + kept)
        if self.adjusts:
            tensor = graph.node("Sub", graph.node("Mul", tensor, graph.floats(2)), graph.floats(1))
        return tensor


class MaxPool(Layer):
    def configure(self, earlier: Sequence[Layer]) -> None:
        self.step = self.section.count("stride", 1)
        self.size = self.section.count("size", self.step)
        total = self.section.count("padding", self.size - 1, least=0)
        self.padding = (total // 2, total - total // 2)  # before and after
        if self.padding[1] >= self.size:
            raise self.section.error("has so much padding that some windows are empty. Lower it.", "padding")
        if (self.size, self.step, total) == (2, 2, 1) and not (self.shape.height % 2 or self.shape.width % 2):
            self.padding = (0, 0)  # no window reaches it, and unpadded pooling is faster
        self.slide(self.shape.channels, self.size, self.step, total)

    def write(self, graph: Writer, inputs: list[str], parameters: Parameters) -> str:
        before, after = self.padding
        pads = [before, before, after, after]
        return graph.node(
            "MaxPool", inputs[0], kernel_shape=[self.size] * 2, strides=[self.step] * 2, pads=pads
        )


class Upsample(Layer):
    def configure(self, earlier: Sequence[Layer]) -> None:
        self.factor = self.section.count("stride", 2)
        channels, height, width = self.shape
        self.shape = LayerShape(channels, height * self.factor, width * self.factor)
        self.stride /= self.factor

    def write(self, graph: Writer, inputs: list[str], parameters: Parameters) -> str:
        scales = graph.floats([1, 1, self.factor, self.factor])
        return graph.node(
            "Resize", inputs[0], "", scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
        )


class Reorg(Layer):
    """YOLOv2's passthrough. Darknet reads the input as if it had the shape C/s^2 x Hs x Ws.

    That is not SpaceToDepth, and trained weights depend on the difference.
    """

    def configure(self, earlier: Sequence[Layer]) -> None:
        self.step = step = self.section.count("stride", 1)
        channels, height, width = self.shape
        if channels % step**2 or height % step or width % step:
            raise self.section.error(
                f"cannot regroup {self.shape}: its stride must divide the sides, and its square the channels."
            )
        self.shape = LayerShape(channels * step**2, height // step, width // step)
        self.stride *= step

    def write(self, graph: Writer, inputs: list[str], parameters: Parameters) -> str:
        step = self.step
        phases = graph.node("Transpose", graph.reshape(inputs[0], 0, -1, step, 0, step), perm=[0, 2, 4, 1, 3])
        deeper = graph.node("Mul", graph.node("Shape", inputs[0]), graph.integers([1, step**2, 1, 1]))
        return graph.node("Reshape", phases, graph.node("Div", deeper, graph.integers([1, 1, step, step])))


class Route(Layer):
    """Joins channels. With `groups`, each source gives only its slice number `group_id`."""

    def configure(self, earlier: Sequence[Layer]) -> None:
        section = self.section
        self.sources = self.read_references("layers", earlier)
        self.groups, self.group = section.count("groups", 1), section.count("group_id", 0, least=0)
        shapes = [source.shape for source in self.sources]
        listed = ", ".join(map(str, shapes))
        if len({shape[1:] for shape in shapes}) > 1:
            raise section.error(
                f"joins layers of different sizes: {listed}. Check these numbers, and that the width and "
                "height in [net] are multiples of the largest stride, usually 32.",
                "layers",
            )
        if self.group >= self.groups or any(shape.channels % self.groups for shape in shapes):
            raise section.error(f"cannot take group {self.group} of {self.groups} from {listed}.", "groups")
        self.shape = shapes[0]._replace(channels=sum(shape.channels for shape in shapes) // self.groups)
        self.stride = self.sources[0].stride

    def write(self, graph: Writer, inputs: list[str], parameters: Parameters) -> str:
        if self.groups > 1:
            widths = (source.shape.channels // self.groups for source in self.sources)
            inputs = [
                graph.slice(tensor, 1, self.group * width, (self.group + 1) * width)
                for tensor, width in zip(inputs, widths, strict=True)
            ]
        return graph.node("Concat", *inputs, axis=1) if len(inputs) > 1 else inputs[0]


class Shortcut(Layer):
    """Adds to the previous layer the channels that it shares with others. A larger one is sampled."""

    def configure(self, earlier: Sequence[Layer]) -> None:
        self.read_activation("linear")
        self.sources += self.read_references("from", earlier)
        for source in self.sources:
            step = source.shape.width // self.shape.width
            if source.shape[1:] != (self.shape.height * step, self.shape.width * step):
                raise self.section.error(
                    f"cannot add {source.shape} to {self.shape}: its sides must be equal or a multiple.",
                    "from",
                )

    def write(self, graph: Writer, inputs: list[str], parameters: Parameters) -> str:
        total = inputs[0]
        for tensor, source in zip(inputs[1:], self.sources[1:], strict=True):
            step = source.shape.width // self.shape.width
            missing = self.shape.channels - source.shape.channels
            if step > 1:
                tensor = graph.slice(graph.slice(tensor, 2, 0, step=step), 3, 0, step=step)
            if missing < 0:
                tensor = graph.slice(tensor, 1, 0, self.shape.channels)
            elif missing > 0:
                tensor = graph.node("Pad", tensor, graph.integers([0, 0, 0, 0, 0, missing, 0, 0]))
            total = graph.node("Add", total, tensor)
        return total
