"""Makes the TensorRT double stand for TensorRT-RTX, with the rules that only it has."""

import json
from enum import Enum

ComputeCapability = Enum("ComputeCapability", "CURRENT")
BuilderFlag = Enum("BuilderFlag", "TF32 REQUIRE_USER_ALLOCATION")
Specialization = Enum("DynamicShapesKernelSpecializationStrategy", "LAZY EAGER NONE")


class RuntimeCache:
    """Names the shapes whose kernels are compiled. One from another driver is refused."""

    driver = "580"

    def __init__(self):
        self.shapes = []

    def serialize(self):
        return memoryview(json.dumps([self.driver, self.shapes]).encode())

    def deserialize(self, blob):
        driver, shapes = json.loads(bytes(blob))
        if driver == self.driver:
            self.shapes = shapes
        return driver == self.driver


class RuntimeConfig:
    __slots__ = ("allocation", "cache", "dynamic_shapes_kernel_specialization_strategy")

    def __init__(self):
        self.dynamic_shapes_kernel_specialization_strategy = Specialization.LAZY

    def set_execution_context_allocation_strategy(self, strategy):
        self.allocation = strategy

    def create_runtime_cache(self):
        return RuntimeCache()

    def set_runtime_cache(self, cache):
        self.cache = cache
        return True


def become_rtx(trt, patch):
    """Gives a list that gains each input shape for which kernels are compiled."""
    compiled = []
    create, execute = trt.ICudaEngine.create_execution_context, trt.IExecutionContext.execute_async_v3

    def create_execution_context(engine, runtime_config):
        # Without this flag, an engine may allocate while it runs.
        engine._capturable = BuilderFlag.REQUIRE_USER_ALLOCATION.name in engine._description["flags"]
        context = create(engine, runtime_config.allocation)
        strategy = runtime_config.dynamic_shapes_kernel_specialization_strategy
        context._on_fallbacks = bool(engine._description["profile"]) and strategy is not Specialization.EAGER
        context._cache = runtime_config.cache
        return context

    def execute_async_v3(context, stream_handle):
        if context._on_fallbacks and trt._driver.is_capturing(stream_handle):
            return trt._driver.violation(
                "a graph holds fallback kernels, which specialised ones never replace"
            )
        (shape,) = map(list, context._shapes.values())
        if shape not in context._cache.shapes:
            context._cache.shapes.append(shape)
            compiled.append(shape)
        return execute(context, stream_handle)

    for owner, name, value in (
        (trt, "BuilderFlag", BuilderFlag),
        (trt, "ComputeCapability", ComputeCapability),
        (trt, "DynamicShapesKernelSpecializationStrategy", Specialization),
        (trt.IBuilderConfig, "set_compute_capability", lambda config, compute_capability, index: True),
        (trt.ICudaEngine, "create_runtime_config", lambda engine: RuntimeConfig()),
        (trt.ICudaEngine, "create_execution_context", create_execution_context),
        (trt.IExecutionContext, "execute_async_v3", execute_async_v3),
    ):
        patch.setattr(owner, name, value, raising=False)
    return compiled
