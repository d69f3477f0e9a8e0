"""The only import of TensorRT, and the one home of the differences between its versions."""

import functools
import importlib
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from edge_yolo.core.errors import SetupError
from edge_yolo.core.log import log
from edge_yolo.system.fixes import tensorrt_fix, tensorrt_import_fix, tensorrt_start_fix
from edge_yolo.system.machine import has_module

MODULES = ("tensorrt", "tensorrt_rtx")  # in order of preference
OLDEST_TENSORRT = (10, 3)

_NUMPY_TYPES = {
    "FLOAT": "f4",
    "HALF": "f2",
    "INT64": "i8",
    "INT32": "i4",
    "INT8": "i1",
    "UINT8": "u1",
    "BOOL": "?",
}

_listeners: dict[int, list[str]] = {}
_listeners_lock = threading.Lock()


def installed_module() -> str | None:
    """The name of the TensorRT that would be loaded, found without importing it."""
    return next((name for name in MODULES if has_module(name)), None)


def load_tensorrt() -> Any:
    """TensorRT, else TensorRT-RTX. One that is installed but broken is an error, never skipped."""
    name = installed_module()
    if name is None:
        raise SetupError(f"TensorRT is not installed. {tensorrt_fix()}")
    try:
        trt = importlib.import_module(name)
    except (ImportError, OSError) as error:
        cause = f"{name} is installed but cannot be loaded: {error}"
        raise SetupError.with_fix(cause, tensorrt_import_fix(cause)) from None
    if not is_rtx(trt) and _release(trt) < OLDEST_TENSORRT:
        raise SetupError(f"TensorRT {trt.__version__} is too old; 10.3 or later is needed. {tensorrt_fix()}")
    return trt


def is_rtx(trt: Any) -> bool:
    """TensorRT-RTX builds with no GPU, and compiles for the GPU when an engine is loaded."""
    return hasattr(trt, "ComputeCapability")


def has_weak_typing(trt: Any) -> bool:
    """Only TensorRT 10 can choose each layer's precision by itself."""
    return hasattr(trt.BuilderFlag, "FP16")


def tensorrt_version() -> str:
    """For example "TensorRT 10.3.0". An engine loads only in the version that built it."""
    trt = load_tensorrt()
    return f"{'TensorRT-RTX' if is_rtx(trt) else 'TensorRT'} {trt.__version__}"


def numpy_type(kind: Any) -> np.dtype[Any]:
    """For a TensorRT DataType. One that NumPy lacks becomes raw bytes."""
    return np.dtype(_NUMPY_TYPES.get(kind.name) or f"V{math.ceil(kind.itemsize)}")


def logger() -> Any:
    """TensorRT keeps the first logger that it is given, so the whole process shares this one."""
    return _logger_for(load_tensorrt())


@contextmanager
def collected_errors() -> Iterator[list[str]]:
    """TensorRT's error messages during the block, for the caller to raise. They are not logged as errors."""
    messages: list[str] = []
    with _listeners_lock:
        _listeners[id(messages)] = messages
    try:
        yield messages
    finally:
        with _listeners_lock:
            del _listeners[id(messages)]


@contextmanager
def starting() -> Iterator[None]:
    """Around making a Builder or Runtime, whose bindings raise a bare TypeError when CUDA does not start."""
    with collected_errors() as errors:
        try:
            yield
        except TypeError:
            package = "tensorrt-rtx" if is_rtx(load_tensorrt()) else "tensorrt"
            reason = errors[0].rstrip(". \n") if errors else "it cannot use this driver"
            cause = f"{tensorrt_version()} does not start: {reason}"
            raise SetupError.with_fix(cause, tensorrt_start_fix(package)) from None


def new_runtime() -> Any:
    trt = load_tensorrt()
    with starting():
        return trt.Runtime(logger())


def _release(trt: Any) -> tuple[int, ...]:
    return tuple(int(part) for part in trt.__version__.split(".")[:2])


@functools.cache
def _logger_for(trt: Any) -> Any:
    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                _report_error(message)
            elif int(severity) == int(trt.ILogger.Severity.WARNING):
                log.debug("TensorRT: %s", message)

    return Logger()


def _report_error(message: str) -> None:
    # TensorRT logs from threads of its own, so a message cannot be traced to one listener.
    with _listeners_lock:
        listeners = list(_listeners.values())
    for messages in listeners:
        messages.append(message)
    (log.debug if listeners else log.error)("TensorRT: %s", message)
