"""The runtime. Contexts use the GPU's memory, in stream order, and enforce TensorRT's rules."""

import gc
import weakref

from . import _driver, _plan
from ._network import Network
from ._plugins import PluginLayer, PluginRun
from ._relay import Relay
from ._types import DataType, ExecutionContextAllocationStrategy, TensorFormat, TensorIOMode, refuse

_ACTIVATION_BYTES = 4096
_DATA_DEPENDENT_BYTES = 1 << 22


class Runtime:
    def __init__(self, logger):
        _driver.start(logger)
        self._logger = logger

    def deserialize_cuda_engine(self, serialized_engine):
        _driver.needs_context("loading an engine")
        try:
            description, onnx = _plan.read(serialized_engine)
            return ICudaEngine(description, Network(onnx), self._logger)
        except Exception as error:
            return refuse(self._logger, f"IRuntime::deserializeCudaEngine: {error}")


class ICudaEngine:
    device_memory_size_v2 = _ACTIVATION_BYTES
    _capturable = True  # False stands for an engine that waits on the host while it runs

    def __init__(self, description, network, logger):
        self._description, self._network, self._logger = description, network, logger
        self._plugin = description["plugin"] and PluginLayer(description["plugin"])
        self._tensors = {**network.inputs, **(self._plugin or network).outputs}

    def __del__(self):
        _driver.needs_context("destroying an engine")

    def _output_shapes(self, input_shapes):
        if self._plugin:
            return self._plugin.output_shapes(next(iter(input_shapes.values()))[0])
        return self._network.output_shapes(input_shapes)

    @property
    def name(self):
        return self._description["name"]

    @property
    def num_io_tensors(self):
        return len(self._tensors)

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if name in self._network.inputs else TensorIOMode.OUTPUT

    def get_tensor_shape(self, name):
        if any(-1 in shape for shape, _ in self._network.inputs.values()) or name in self._network.inputs:
            return self._tensors[name][0]
        return self._output_shapes({name: shape for name, (shape, _) in self._network.inputs.items()})[name]

    def get_tensor_dtype(self, name):
        return DataType(self._tensors[name][1])

    def get_tensor_format(self, name):
        return TensorFormat.LINEAR

    def get_tensor_profile_shape(self, name, profile_index):
        return [
            tuple(shape) for shape in self._description["profile"].get(name, [self._tensors[name][0]] * 3)
        ]

    def create_execution_context(self, strategy=ExecutionContextAllocationStrategy.STATIC):
        _driver.needs_context("creating an execution context")
        return IExecutionContext(self, strategy is ExecutionContextAllocationStrategy.USER_MANAGED)


class IExecutionContext:
    profiler = None
    _relayed = not _driver.is_simulated

    def __init__(self, engine, needs_memory):
        self._engine, self._needs_memory = engine, needs_memory
        self._shapes = {name: shape for name, (shape, _) in engine._network.inputs.items()}
        self._addresses, self._activations, self._stream = {}, None, None
        self._reshapes, self._has_run, self._in_flight, self._plugin_run = 0, False, 0, None
        self._relay, self._finished_reshapes = None, None

    def __del__(self):
        _driver.needs_context("destroying an execution context")

    def set_input_shape(self, name, shape):
        low, _, high = self._engine.get_tensor_profile_shape(name, 0)
        if len(shape) != len(low) or not all(a <= b <= c for a, b, c in zip(low, shape, high, strict=True)):
            return refuse(self._engine._logger, f"Dimensions {shape} are outside the profile.", False)
        if tuple(shape) != self._shapes[name]:
            self._shapes = {**self._shapes, name: tuple(shape)}
            self._reshapes, self._has_run = self._reshapes + 1, False
        return True

    def get_tensor_shape(self, name):
        return {**self._shapes, **self._engine._output_shapes(self._shapes)}[name]

    def get_max_output_size(self, name):
        return _DATA_DEPENDENT_BYTES

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return True

    def set_device_memory(self, memory, size):
        self._activations = memory if size >= _ACTIVATION_BYTES else None

    def execute_async_v3(self, stream_handle):
        if set(self._addresses) != set(self._engine._tensors) or (
            self._needs_memory and not self._activations
        ):
            return refuse(self._engine._logger, "A tensor or the device memory has no address.", False)
        if self._in_flight and stream_handle != self._stream:
            return _driver.violation("an execution context is used by two streams at once")
        capturing = _driver.is_capturing(stream_handle)
        if capturing and not self._has_run:
            return _driver.violation("an engine is captured before it has run once at this shape")
        if capturing and not self._relay and self._finished_reshapes != self._reshapes:
            return _driver.violation(
                "an engine is captured while its first run at this shape is still queued"
            )
        if capturing and gc.isenabled():
            return _driver.violation("the garbage collector could free GPU memory during this capture")
        if capturing and (self.profiler or not self._engine._capturable):
            _driver.spoil_capture(stream_handle)
            return refuse(self._engine._logger, "operation not permitted when stream is capturing", False)
        if self._engine._plugin and not self._has_run:
            self._plugin_run = self._new_plugin_run()
        if self._relayed and not self._has_run:
            self._relay = Relay(self._engine._network, self._shapes)
        self._stream, self._has_run = stream_handle, True
        # The double has no layers of its own, so each output stands for one, and the nth takes n ms.
        for number, name in enumerate(self._engine._network.outputs if self.profiler else (), 1):
            self.profiler.report_layer_time(f"layer of {name}", float(number))
        run = self._plugin_run
        queued = self._enqueue_network({**self._addresses, **(run.addresses if run else {})}, capturing)
        return queued and (not run or run.enqueue(self._addresses, stream_handle))

    def _enqueue_network(self, addresses, capturing):
        if self._relay:
            return self._relay.enqueue(addresses, self._stream)
        self._in_flight += not capturing
        frozen = weakref.ref(self), self._reshapes, addresses, not capturing
        return _driver.enqueue(self._stream, lambda: _execute(*frozen))

    def _new_plugin_run(self):
        network = self._engine._network
        shapes = network.output_shapes(self._shapes)
        inputs = {name: (shapes[name], dtype) for name, (_, dtype) in network.outputs.items()}
        return PluginRun(self._engine._plugin, inputs, next(iter(self._shapes.values()))[0])


def _execute(context_ref, reshapes, addresses, counted):
    context = context_ref()
    if context is None or context._reshapes != reshapes:
        raise RuntimeError("an execution context was destroyed or reshaped before its work or its graph ran")
    context._in_flight -= counted
    context._finished_reshapes = reshapes
    if context._needs_memory and not _driver.holds(context._activations, _ACTIVATION_BYTES):
        raise MemoryError("an execution context's device memory was freed")
    network = context._engine._network
    inputs = {
        name: _driver.device_array(addresses[name], shape, network.inputs[name][1])
        for name, shape in context._shapes.items()
    }
    for name, values in network.run(inputs).items():
        _driver.device_array(addresses[name], values.shape, values.dtype)[...] = values
