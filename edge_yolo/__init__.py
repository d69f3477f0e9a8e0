"""Deploy YOLO detectors on NVIDIA Jetson, desktop GPUs and CPUs."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from edge_yolo.accuracy.evaluate import evaluate
    from edge_yolo.building.build import build
    from edge_yolo.core.detections import Detections
    from edge_yolo.core.errors import CheckError, EdgeYoloError, InputError, ModelError, SetupError
    from edge_yolo.core.frame import Frame
    from edge_yolo.detector import Detector
    from edge_yolo.profiling.profiler import profile
    from edge_yolo.service.pipeline import Pipeline
    from edge_yolo.streaming.result import Result
    from edge_yolo.streaming.tracker.tracker import Tracker

__all__ = [
    "CheckError",
    "Detections",
    "Detector",
    "EdgeYoloError",
    "Frame",
    "InputError",
    "ModelError",
    "Pipeline",
    "Result",
    "SetupError",
    "Tracker",
    "build",
    "evaluate",
    "profile",
]

# Names are imported on first use, so that --help does not wait for NumPy.
_HOMES = {
    "build": "building.build",
    "Detections": "core.detections",
    "Detector": "detector",
    "evaluate": "accuracy.evaluate",
    "Frame": "core.frame",
    "profile": "profiling.profiler",
    "Pipeline": "service.pipeline",
    "Result": "streaming.result",
    "Tracker": "streaming.tracker.tracker",
    **dict.fromkeys(("CheckError", "EdgeYoloError", "InputError", "ModelError", "SetupError"), "core.errors"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
