"""A double of TensorRT 10.3 for any GPU, simulated or real. A plan wraps the ONNX file for ONNX Runtime.

Every public name and keyword here is the real API's; test_simulation.py holds them to the bindings.
"""

from . import _bugs as _bugs
from ._building import (
    Builder,
    IBuilderConfig,
    INetworkDefinition,
    IOptimizationProfile,
    ITimingCache,
    OnnxParser,
)
from ._plugins import IPluginRegistry, get_plugin_registry, init_libnvinfer_plugins
from ._running import ICudaEngine, IExecutionContext, Runtime
from ._types import (
    VERSION,
    BuilderFlag,
    DataType,
    ExecutionContextAllocationStrategy,
    ILogger,
    IProfiler,
    IProgressMonitor,
    MemoryPoolType,
    NetworkDefinitionCreationFlag,
    TensorFormat,
    TensorIOMode,
)

__version__ = VERSION
__all__ = [
    "Builder",
    "BuilderFlag",
    "DataType",
    "ExecutionContextAllocationStrategy",
    "IBuilderConfig",
    "ICudaEngine",
    "IExecutionContext",
    "ILogger",
    "INetworkDefinition",
    "IOptimizationProfile",
    "IPluginRegistry",
    "IProfiler",
    "IProgressMonitor",
    "ITimingCache",
    "MemoryPoolType",
    "NetworkDefinitionCreationFlag",
    "OnnxParser",
    "Runtime",
    "TensorFormat",
    "TensorIOMode",
    "get_plugin_registry",
    "init_libnvinfer_plugins",
]
