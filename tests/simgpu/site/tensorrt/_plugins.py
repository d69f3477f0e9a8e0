"""A network that ends in a C++ plugin. The plugin's own code runs its part, and ONNX Runtime the rest."""

import ctypes
import functools
import os
import subprocess
import tempfile
from ctypes import POINTER, c_char_p, c_int, c_int64, c_void_p
from pathlib import Path

import numpy as np

from . import _driver

_SIMGPU = Path(__file__).parents[2]
_BUILD, _RUNTIME = 0, 1
_FIELD_TYPES = {"float32": 1, "int32": 5, "S1": 6}
_FIELD_BYTES = {1: 4, 5: 4, 6: 1}
_TENSOR_TYPES = {"float32": 0, "float16": 1, "int32": 3, "int64": 8}
_DESCRIBED = np.dtype([("type", "i4"), ("rank", "i4"), ("sides", "i8", 8)])

_creators = {}


class _Field(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("data", c_void_p), ("type", c_int), ("length", c_int))


class _Fields(ctypes.Structure):
    _fields_ = (("count", c_int), ("fields", POINTER(_Field)))


@functools.cache
def _host():
    with tempfile.TemporaryDirectory() as folder:
        options = [
            "-shared",
            "-Xcompiler",
            "-fPIC",
            "-I",
            os.environ["TENSORRT_INCLUDE_DIR"],
            "-o",
            f"{folder}/host.so",
        ]
        nvcc = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin/nvcc")
        subprocess.run([nvcc, *options, _SIMGPU / "plugin_host.cu"], check=True)
        host = ctypes.CDLL(f"{folder}/host.so")
    for name, result, *arguments in (
        ("host_creator", c_void_p, c_char_p),
        ("host_name", c_char_p, c_void_p),
        ("host_version", c_char_p, c_void_p),
        ("host_create", c_void_p, c_void_p, c_void_p, c_int, c_int),
        ("host_serialize", POINTER(_Fields), c_void_p),
        ("host_attach", c_void_p, c_void_p),
        ("host_destroy", None, c_void_p),
        ("host_workspace", c_int64, c_void_p, c_void_p, c_int, c_int),
        ("host_enqueue", c_int, c_void_p, c_void_p, c_int, c_int, c_void_p, c_void_p, c_void_p),
    ):
        getattr(host, name).restype, getattr(host, name).argtypes = result, arguments
    return host


class IPluginRegistry:
    def load_library(self, plugin_path):
        creator = _host().host_creator(os.fsencode(plugin_path))
        if creator:
            _creators[_host().host_name(creator).decode(), _host().host_version(creator).decode()] = creator
        return creator

    def get_creator(self, type, version, plugin_namespace=""):
        return _creators.get((type, version))


def get_plugin_registry():
    return IPluginRegistry()


def init_libnvinfer_plugins(logger, namespace):
    return True


def _create(key, fields, phase):
    """`fields` holds a name, a type and hexadecimal bytes for each."""
    if tuple(key) not in _creators:
        raise LookupError(f"Cannot find plugin: {key[0]}, version: {key[1]}")
    data = [np.frombuffer(bytes.fromhex(content), np.uint8) for _, _, content in fields]
    given = [
        _Field(name.encode(), values.ctypes.data, kind, len(values) // _FIELD_BYTES[kind])
        for (name, kind, _), values in zip(fields, data, strict=True)
    ]
    plugin = _host().host_create(_creators[tuple(key)], (_Field * len(given))(*given), len(given), phase)
    if not plugin:
        raise ValueError(f"Could not create the plugin {key[0]}")
    return plugin


def _serialized(key, attributes):
    def field(name, value):
        kind = {float: "float32", int: "int32", bytes: "S1"}[type(value)]
        return name, _FIELD_TYPES[kind], (value if kind == "S1" else np.array(value, kind).tobytes()).hex()

    plugin = _create(key, [field(*item) for item in attributes.items()], _BUILD)
    listed = _host().host_serialize(plugin).contents
    fields = [
        (
            item.name.decode(),
            item.type,
            ctypes.string_at(item.data, item.length * _FIELD_BYTES[item.type]).hex(),
        )
        for item in listed.fields[: listed.count]
    ]
    _host().host_destroy(plugin)
    return fields


def split(content):
    """The ONNX file without a final plugin node, and what a plan stores of that node (or None)."""
    if b"plugin_version" not in content:
        return content, None
    import onnx

    model = onnx.load_from_string(content)
    graph, node = model.graph, model.graph.node[-1]
    attributes = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
    key = node.op_type, attributes.pop("plugin_version").decode()
    attributes.pop("plugin_namespace", None)
    stored = {"key": key, "fields": _serialized(key, attributes), "inputs": list(node.input), "outputs": {}}
    for output in graph.output:
        kind = output.type.tensor_type
        shape = [side.dim_value or -1 for side in kind.shape.dim]
        stored["outputs"][output.name] = shape, onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type).name
    del graph.output[:], graph.node[-1]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in stored["inputs"])
    return model.SerializeToString(), stored


class PluginLayer:
    """A stored plugin, loaded."""

    def __init__(self, stored):
        self.outputs = {name: (tuple(shape), dtype) for name, (shape, dtype) in stored["outputs"].items()}
        loaded = _create(stored["key"], stored["fields"], _RUNTIME)
        self._plugin = _host().host_attach(loaded)
        _host().host_destroy(loaded)

    def output_shapes(self, frames):
        return {name: (frames, *shape[1:]) for name, (shape, _) in self.outputs.items()}

    def prepare(self, inputs, frames):
        """For inputs given as shape and type: every tensor's description, and the workspace's size."""
        shapes = self.output_shapes(frames)
        tensors = [*inputs, *((shapes[name], dtype) for name, (_, dtype) in self.outputs.items())]
        rows = [(_TENSOR_TYPES[dtype], len(shape), (*shape, *[0] * 8)[:8]) for shape, dtype in tensors]
        described = np.array(rows, _DESCRIBED)
        workspace = _host().host_workspace(self._plugin, described.ctypes.data, len(inputs), len(shapes))
        if workspace < 0:
            raise ValueError("the plugin refuses its tensors")
        return described, workspace

    def enqueue(self, described, addresses, workspace, stream):
        counts = len(addresses) - len(self.outputs), len(self.outputs)
        pointers = (c_void_p * len(addresses))(*addresses)
        return not _host().host_enqueue(
            self._plugin, described.ctypes.data, *counts, pointers, workspace, stream
        )


class PluginRun:
    """The memory that TensorRT would hold for the plugin's inputs and workspace, at one input shape."""

    def __init__(self, layer, inputs, frames):
        self._layer, self._workspace = layer, None
        self._described, workspace = layer.prepare(list(inputs.values()), frames)
        sizes = {
            name: int(np.prod(shape)) * np.dtype(dtype).itemsize for name, (shape, dtype) in inputs.items()
        }
        self.addresses = {name: _driver.allocate(size) for name, size in sizes.items()}
        self._workspace = _driver.allocate(workspace)

    def enqueue(self, bound, stream):
        addresses = [*self.addresses.values(), *(bound[name] for name in self._layer.outputs)]
        return self._layer.enqueue(self._described, addresses, self._workspace, stream)

    def __del__(self):
        for address in (*self.addresses.values(), self._workspace) if self._workspace else ():
            _driver.libcuda.cuMemFree_v2(c_void_p(address))
