"""Opening an engine for the self-check."""

from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from edge_yolo.backends.gpu.backend import GpuBackend
from edge_yolo.backends.gpu.engine.execution import Engine
from edge_yolo.backends.gpu.engine.plugin import loading_with
from edge_yolo.building.check.sight import check_settings
from edge_yolo.core.spec import ModelSpec


def backend_for_check(load: Callable[[], Engine], spec: ModelSpec, path: Path) -> GpuBackend:
    """A plugin engine gets the check's thresholds: its own could hide every box, and with them any fault."""
    if spec.baked is None:
        backend = GpuBackend(load(), spec, True, path)
    else:
        settings = check_settings(0.0, spec)
        with loading_with(settings):
            backend = GpuBackend(load(), replace(spec, baked=settings), True, path)
    backend.warns_of_lost_resolution = False  # the check's pictures have every shape, and are not the user's
    return backend
