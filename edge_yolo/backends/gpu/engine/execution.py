"""A loaded TensorRT engine, with the device memory and the stream that it runs on."""

import math
import traceback
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from edge_yolo.backends.gpu.cuda.device import Device
from edge_yolo.backends.gpu.cuda.memory import DeviceBuffer
from edge_yolo.backends.gpu.cuda.streams import Stream
from edge_yolo.backends.gpu.engine.bindings import (
    collected_errors,
    is_rtx,
    load_tensorrt,
    logger,
    new_runtime,
    numpy_type,
    tensorrt_version,
)
from edge_yolo.core.cache import Entry
from edge_yolo.core.errors import ModelError, SetupError

Shape = tuple[int, ...]

_REBUILD = "Build it again from the ONNX file with `edge-yolo build`."


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: Shape  # -1 where it varies
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class InputTensor(Tensor):
    """With the shapes of the first profile. A static engine has the same three."""

    min: Shape
    opt: Shape
    max: Shape


class RuntimeCache:
    """The kernels that TensorRT-RTX compiles for this GPU, shared by all contexts and kept between starts."""

    def __init__(self, config: Any, plan: bytes, device: Device) -> None:
        self._kernels = config.create_runtime_cache()
        self._entry = Entry("runtime", [plan, device.name.encode()], maker=tensorrt_version())
        stored = self._entry.read()
        with collected_errors():  # it refuses what another driver compiled, and starts empty
            self._kept_bytes = len(stored) if stored and self._kernels.deserialize(stored) else 0
        config.set_runtime_cache(self._kernels)

    def save(self) -> None:
        """As soon as it has grown, since a service is more often killed than closed."""
        content = bytes(self._kernels.serialize() or b"")
        if len(content) > self._kept_bytes:
            self._entry.write(content)
            self._kept_bytes = len(content)


class Context:
    """TensorRT's state for one input shape. A captured graph is valid only until that shape changes."""

    def __init__(
        self, raw: Any, source: InputTensor, outputs: tuple[Tensor, ...], cache: RuntimeCache | None
    ) -> None:
        self.raw, self._cache = raw, cache
        self._has_new_shape = True
        self._input, self._outputs = source, outputs

    def set_shape(self, shape: Shape) -> dict[str, Shape]:
        """The outputs' shapes for this input, leaving out any that depends on the data."""
        with collected_errors() as errors:
            accepted = self.raw.set_input_shape(self._input.name, shape)
        if not accepted:
            raise ModelError(
                f"The engine takes inputs from {self._input.min} to {self._input.max}, not {shape}. "
                + " ".join([*errors, _REBUILD])
            )
        self._has_new_shape = True
        shapes = {output.name: tuple(self.raw.get_tensor_shape(output.name)) for output in self._outputs}
        return {name: shape for name, shape in shapes.items() if -1 not in shape}

    def enqueue(self, stream: Stream) -> None:
        with collected_errors() as errors:
            started = self.raw.execute_async_v3(stream.handle)
        if not started:
            raise SetupError(" ".join(["TensorRT could not run the engine.", *errors, _REBUILD]))
        if self._cache and self._has_new_shape:
            self._cache.save()
        self._has_new_shape = False

    def close(self) -> None:
        self.raw = self._cache = None


class Engine:
    """All its contexts share one set of buffers and one stream, so they run one at a time."""

    def __init__(self, plan: bytes, device: Device) -> None:
        self.device, self.description = device, f"{tensorrt_version()} on {device.name}"
        self._spare: Context | None = None  # the first context, which sized the buffers
        self._resources = ExitStack()
        self.close = device.closer(self, self._resources.close)
        try:
            with device.current():
                self._load(plan)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they would keep TensorRT's objects alive
            self.close()
            raise

    def new_context(self) -> Context:
        """One that closes with the engine. The device must be current."""
        context = self._spare or self._bound(self._unbound_context())
        self._spare = None
        return context

    def _load(self, plan: bytes) -> None:
        trt = self._trt = load_tensorrt()
        trt.init_libnvinfer_plugins(logger(), "")  # other tools' engines may hold EfficientNMS
        # TensorRT's objects go with their last reference. That must be newest first, with the device current.
        self._natives: list[Any] = [new_runtime()]
        self._resources.callback(self._natives.clear)
        with collected_errors() as errors:
            self._natives.append(self._natives[0].deserialize_cuda_engine(plan))
        if self._raw is None:
            raise ModelError(" ".join(["TensorRT refused the engine.", *errors, _REBUILD]))
        self._natives.append(self._context_options(plan))
        self.input, self.outputs = _tensors(trt, self._raw)
        self.stream = self._resources.enter_context(closing(Stream()))
        context = self._unbound_context()
        self.buffers = self._allocate(context)
        self._activations = self._buffer(self._raw.device_memory_size_v2)
        self._spare = self._bound(context)
        self._resources.callback(self.stream.wait)
        self.buffers[self.input.name].clear(self.stream)  # a static batch also computes its unused frames

    @property
    def _raw(self) -> Any:
        return self._natives[1]

    def _context_options(self, plan: bytes) -> Any:
        strategy = self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if not is_rtx(self._trt):
            return strategy
        config = self._raw.create_runtime_config()
        config.set_execution_context_allocation_strategy(strategy)
        # By default a new shape starts on slow stand-in kernels, which a captured graph would keep for good.
        config.dynamic_shapes_kernel_specialization_strategy = (
            self._trt.DynamicShapesKernelSpecializationStrategy.EAGER
        )
        self._natives.append(RuntimeCache(config, plan, self.device))
        return config

    def _unbound_context(self) -> Context:
        with collected_errors() as errors:
            raw = self._raw.create_execution_context(self._natives[-1])
        if raw is None:
            raise SetupError(
                " ".join([f"TensorRT cannot run the engine on {self.device.name}.", *errors, _REBUILD])
            )
        cache = self._natives[2] if is_rtx(self._trt) else None
        return self._resources.enter_context(closing(Context(raw, self.input, self.outputs, cache)))

    def _bound(self, context: Context) -> Context:
        context.raw.set_device_memory(self._activations.address, self._activations.nbytes)
        for name, buffer in self.buffers.items():
            context.raw.set_tensor_address(name, buffer.address)
        return context

    def _allocate(self, context: Context) -> dict[str, DeviceBuffer]:
        shapes = {self.input.name: self.input.max, **context.set_shape(self.input.max)}
        return {
            tensor.name: self._buffer(
                math.prod(shapes[tensor.name]) * tensor.dtype.itemsize
                if tensor.name in shapes
                else context.raw.get_max_output_size(tensor.name)
            )
            for tensor in (self.input, *self.outputs)
        }

    def _buffer(self, nbytes: int) -> DeviceBuffer:
        return self._resources.enter_context(closing(DeviceBuffer(nbytes)))


def _tensors(trt: Any, engine: Any) -> tuple[InputTensor, tuple[Tensor, ...]]:
    inputs: list[Tensor] = []
    outputs: list[Tensor] = []
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        if engine.get_tensor_format(name) != trt.TensorFormat.LINEAR:
            raise ModelError(
                f"The engine's tensor {name!r} is in a packed format, not plain NCHW. {_REBUILD}"
            )
        dtype = numpy_type(engine.get_tensor_dtype(name))
        is_input = engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
        (inputs if is_input else outputs).append(Tensor(name, tuple(engine.get_tensor_shape(name)), dtype))
    if [(len(tensor.shape), tensor.shape[1:2], tensor.dtype.kind) for tensor in inputs] != [(4, (3,), "f")]:
        found = ", ".join(f"{tensor.name} {tensor.dtype} {tensor.shape}" for tensor in inputs)
        raise ModelError(
            f"The engine takes {found}; a detector takes one float N x 3 x H x W picture. {_REBUILD}"
        )
    name, shape, dtype = inputs[0].name, inputs[0].shape, inputs[0].dtype
    profile = engine.get_tensor_profile_shape(name, 0) if -1 in shape else [shape] * 3
    return InputTensor(name, shape, dtype, *map(tuple, profile)), tuple(outputs)
