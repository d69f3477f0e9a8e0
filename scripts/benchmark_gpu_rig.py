"""What benchmark_gpu.py times: our kernels and our backend, around a head that stands in for the network."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from types import SimpleNamespace

import numpy as np

from edge_yolo.backends.gpu.cuda.device import Device
from edge_yolo.backends.gpu.cuda.kernels import Kernels
from edge_yolo.backends.gpu.cuda.letterbox import Letterbox
from edge_yolo.backends.gpu.cuda.memory import DeviceBuffer
from edge_yolo.backends.gpu.cuda.selection import DeviceTensor, SelectionBuffers, Selector
from edge_yolo.backends.gpu.cuda.streams import Stream
from edge_yolo.backends.gpu.engine.execution import InputTensor, Tensor
from edge_yolo.core.errors import CheckError
from edge_yolo.core.frame import Frame
from edge_yolo.core.head import BoxRule, Field, HeadSpec, Level, ScoreRule
from edge_yolo.core.settings import Settings
from edge_yolo.core.spec import InputSpec, ModelSpec
from edge_yolo.ops.letterbox import letterbox
from edge_yolo.ops.select import Selection, select

SPEC = InputSpec(640, 640)
CLASSES, BINS, OBJECTS = 80, 16, 12
STEPS = "letterbox", "decode", "NMS"
BOX_PX, SCORE = 0.01, 1e-6  # how far two results may differ


def synthetic_head() -> tuple[HeadSpec, dict[str, np.ndarray]]:
    """A YOLOv8 head at 640, with a cluster of confident boxes on each object and a faint background."""
    random, levels, outputs = np.random.default_rng(0), [], {}
    for stride in (8, 16, 32):
        side = SPEC.width // stride
        boxes = random.normal(0, 0.3, (4, BINS, side, side)) - np.abs(np.arange(BINS) - 5)[:, None, None]
        scores = random.normal(-12, 2, (CLASSES, side, side))
        for row, column, label in random.integers(0, (side - 3, side - 3, CLASSES), (OBJECTS // 3, 3)):
            scores[label, row : row + 3, column : column + 3] = random.normal(0.5, 1, (3, 3))
        names = f"boxes{stride}", f"scores{stride}"
        outputs |= {names[0]: boxes.astype(np.float32), names[1]: scores.astype(np.float32)}
        fields = (Field.planar(name, side * side) for name in names)
        levels.append(Level(side, side, (stride, stride), ((1, 1),), *fields))
    return HeadSpec(tuple(levels), CLASSES, BoxRule.DISTANCES, ScoreRule.SIGMOID, bins=BINS), outputs


def require_same_picture(ours: np.ndarray, theirs: np.ndarray, other: str) -> None:
    if not np.abs(ours - theirs).max() < 1.5 / 255:  # OpenCV on ARM may be a level off
        raise CheckError(f"The letterbox differs from that of {other}, so it is not timed.")


def require_same_boxes(ours: np.ndarray, theirs: np.ndarray, other: str) -> None:
    """In any order, since scores that nearly tie may swap."""
    close = (np.abs(ours[:, None] - theirs[None]) <= [BOX_PX] * 4 + [SCORE, 0]).all(axis=2)
    if not (0 < len(ours) == len(theirs) and close.any(axis=0).all() and close.any(axis=1).all()):
        raise CheckError(f"Our {len(ours)} boxes differ from the {len(theirs)} of {other}, so none is timed.")


def rows_of(selection: Selection) -> np.ndarray:
    return np.column_stack([selection.boxes_xyxy, selection.scores, selection.class_ids])


class FixedEngine:
    """Stands in for Engine. Its outputs always hold the synthetic head, and running it does nothing."""

    def __init__(self, device: Device, batch: int) -> None:
        self.head, self.values = synthetic_head()
        self.device, self.description, self.spec = device, "no network", ModelSpec("yolov8", SPEC, self.head)
        shape = (batch, 3, *SPEC.size)
        self.input = InputTensor("images", shape, np.dtype(np.float32), shape, shape, shape)
        arrays = {name: np.stack([values] * batch) for name, values in self.values.items()}
        self.outputs = tuple(Tensor(name, array.shape, array.dtype) for name, array in arrays.items())
        resources, self.buffers = ExitStack(), {}
        self.close = device.closer(self, resources.close)
        with device.current():
            self.stream = resources.enter_context(closing(Stream()))
            for name, array in {**arrays, "images": np.zeros(shape, np.float32)}.items():
                self.buffers[name] = resources.enter_context(closing(DeviceBuffer(array.nbytes)))
                self.buffers[name].write(array, self.stream)
            self.stream.wait()

    def new_context(self) -> SimpleNamespace:
        shapes = {output.name: output.shape for output in self.outputs}
        return SimpleNamespace(set_shape=lambda shape: shapes, enqueue=lambda stream: None)

    def pictures(self) -> np.ndarray:
        with self.device.current():
            return self.buffers["images"].read(self.input.shape, np.float32, self.stream)


class Bench:
    """The kernels, one by one. The device must be current."""

    def __init__(self, device: Device, resources: ExitStack) -> None:
        self.engine = engine = resources.enter_context(closing(FixedEngine(device, batch=1)))
        self.stream, head, picture = engine.stream, engine.head, engine.buffers["images"].address
        kernels = resources.enter_context(closing(Kernels(device)))
        tensors = {
            name: DeviceTensor(engine.buffers[name].address, values.size, values.dtype)
            for name, values in engine.values.items()
        }
        self._letterbox = stage = Letterbox(device, SPEC, 1, SPEC.size, resources)
        selector, self._buffers = (
            Selector(head, 1, self.stream, resources),
            SelectionBuffers(head, 1, resources),
        )
        job = selector.job(head, tensors, self._buffers)
        self._steps = {
            "letterbox": lambda: stage.launch(kernels, 1, SPEC.size, picture, np.float32, self.stream),
            "decode": lambda: selector.decode(kernels, job, 1),
            "NMS": lambda: selector.suppress(kernels, job, 1),
        }

    def steps(self, *names: str) -> Callable[[], object]:
        return lambda: [self._steps[name]() for name in names]

    def rows(self) -> np.ndarray:
        self.stream.wait()
        return rows_of(self._buffers.of_frame(0, SPEC.size))

    def load_checked(self, frame: Frame, settings: Settings) -> None:
        """The whole frame is put on the device, where it stays until the next."""
        self._frame, engine = frame.to_gpu(), self.engine
        self._letterbox.load([self._frame], SPEC.size, self.stream)
        self._buffers.load(settings, self.stream)
        self.steps(*STEPS)()
        require_same_picture(engine.pictures(), letterbox(frame, SPEC, SPEC.size)[0], "NumPy")
        require_same_boxes(self.rows(), rows_of(select(engine.head, engine.values, settings)), "NumPy")
