"""The builder and the ONNX parser."""

from types import SimpleNamespace

from . import _bugs, _driver, _plan, _plugins
from ._network import Network
from ._types import BuilderFlag, DataType, refuse


class INetworkDefinition:
    name = "Unnamed Network 0"

    def __init__(self):
        self._onnx, self._inputs, self._outputs, self._plugin = b"", [], [], None

    @property
    def num_inputs(self):
        return len(self._inputs)

    def get_input(self, index):
        return self._inputs[index]

    @property
    def num_outputs(self):
        return len(self._outputs)

    def get_output(self, index):
        return self._outputs[index]


class OnnxParser:
    def __init__(self, network, logger):
        self._network, self._errors = network, []

    def parse(self, model, path=None):
        try:
            self._network._onnx, self._network._plugin = _plugins.split(bytes(model))
            network = Network(self._network._onnx)
            _check_convolutions(self._network._onnx)
        except Exception as error:
            self._errors.append(str(error))
            return False
        self._network._inputs = _tensors(network.inputs)
        self._network._outputs = _tensors(_outputs(network, self._network._plugin))
        return True

    @property
    def num_errors(self):
        return len(self._errors)

    def get_error(self, index):
        return SimpleNamespace(desc=lambda: self._errors[index])


def _tensors(described):
    return [
        SimpleNamespace(name=name, shape=tuple(shape), dtype=DataType(dtype))
        for name, (shape, dtype) in described.items()
    ]


def _outputs(network, plugin):
    """The parser works out every side that the inputs' own sides settle."""
    shapes = {name: shape for name, (shape, _) in network.inputs.items()}
    if plugin:
        (frames, *_), *_ = shapes.values()
        return {name: ((frames, *shape[1:]), dtype) for name, (shape, dtype) in plugin["outputs"].items()}
    if any(-1 in shape for shape in shapes.values()):
        return network.outputs
    return {name: (shape, network.outputs[name][1]) for name, shape in network.output_shapes(shapes).items()}


def _check_convolutions(content):
    """Before 10.4, the parser takes a kernel's size from the weights only if they and the bias are stored."""
    import onnx

    graph = onnx.load_from_string(content).graph
    computed = {name for node in graph.node if node.op_type != "Constant" for name in node.output}
    for node in graph.node:
        has_size = any(attribute.name == "kernel_shape" for attribute in node.attribute)
        if node.op_type == "Conv" and not has_size and computed.intersection(node.input[1:]):
            raise ValueError("The input tensor shape misaligns with the input kernel shape.")


class IOptimizationProfile:
    def __init__(self):
        self._shapes = {}

    def set_shape(self, input, min, opt, max):
        if not all(0 <= low <= middle <= high for low, middle, high in zip(min, opt, max, strict=True)):
            raise RuntimeError("Shape provided for opt is inconsistent with other shapes.")
        self._shapes[input] = [list(shape) for shape in (min, opt, max)]


class ITimingCache:
    def __init__(self, content):
        self._content = content

    def serialize(self):
        return memoryview(self._content)


class IBuilderConfig:
    progress_monitor = None
    builder_optimization_level = 3

    def __init__(self):
        self._flags, self._shapes, self._timings = {BuilderFlag.TF32}, {}, None
        self._pool_limits = {}

    def set_memory_pool_limit(self, pool, pool_size):
        self._pool_limits[pool] = pool_size

    def set_flag(self, flag):
        self._flags.add(flag)

    def clear_flag(self, flag):
        self._flags.discard(flag)

    def get_flag(self, flag):
        return flag in self._flags

    def add_optimization_profile(self, profile):
        self._shapes = profile._shapes
        return 0

    def create_timing_cache(self, serialized_timing_cache):
        content = bytes(serialized_timing_cache) or b"timings"
        return ITimingCache(content) if content.startswith(b"timings") else None

    def set_timing_cache(self, cache, ignore_mismatch):
        self._timings = cache
        return True


class Builder:
    def __init__(self, logger):
        _driver.start(logger)
        self._logger = logger

    def create_network(self, flags=0):
        network = INetworkDefinition()
        network._strongly_typed = bool(flags)
        return network

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        if network._strongly_typed and config._flags & {BuilderFlag.FP16, BuilderFlag.INT8}:
            return refuse(self._logger, "Precision flags cannot be set for a strongly typed network.")
        for tensor in network._inputs:
            if -1 in tensor.shape and tensor.name not in config._shapes:
                return refuse(
                    self._logger, "Network has dynamic inputs, but no optimization profile has been defined."
                )
            for shape in config._shapes.get(tensor.name, ()):
                if any(own not in (-1, given) for own, given in zip(tensor.shape, shape, strict=True)):
                    return refuse(
                        self._logger, f"Profile {shape} contradicts the input's dimensions {tensor.shape}."
                    )
        if config.progress_monitor and not _report_progress(config.progress_monitor):
            return refuse(self._logger, "The build was cancelled by the progress monitor.")
        if config._timings:
            config._timings._content += b"."
        try:
            onnx = _bugs.compiled(network, config)
        except _bugs.Refusal as refusal:
            return refuse(self._logger, str(refusal))
        description = {"name": network.name, "profile": config._shapes, "plugin": network._plugin}
        description["flags"] = [flag.name for flag in config._flags]
        return memoryview(_plan.write(description, onnx))


def _report_progress(monitor):
    monitor.phase_start("Building engine", None, 3)
    finished = all(monitor.step_complete("Building engine", step) for step in range(3))
    monitor.phase_finish("Building engine")
    return finished
