"""Enums and interfaces."""

from enum import Enum, IntEnum

import numpy as np

VERSION = "10.3.0"

BuilderFlag = IntEnum("BuilderFlag", {"FP16": 0, "INT8": 1, "TF32": 6})
NetworkDefinitionCreationFlag = IntEnum("NetworkDefinitionCreationFlag", {"STRONGLY_TYPED": 1})
ExecutionContextAllocationStrategy = Enum("ExecutionContextAllocationStrategy", "STATIC USER_MANAGED")
MemoryPoolType = Enum("MemoryPoolType", "WORKSPACE")
TensorFormat = Enum("TensorFormat", "LINEAR CHW4")
TensorIOMode = Enum("TensorIOMode", "NONE INPUT OUTPUT")


class DataType(Enum):
    FLOAT = "float32"
    HALF = "float16"
    INT8 = "int8"
    UINT8 = "uint8"
    INT32 = "int32"
    INT64 = "int64"
    BOOL = "bool"

    @property
    def itemsize(self):
        return np.dtype(self.value).itemsize


class ILogger:
    Severity = IntEnum("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE", start=0)


class IProfiler:
    pass


class IProgressMonitor:
    pass


def refuse(logger, message, result=None):
    """TensorRT logs an error and returns None or False; it does not raise."""
    logger.log(ILogger.Severity.ERROR, message)
    return result
