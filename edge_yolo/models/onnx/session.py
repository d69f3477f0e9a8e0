"""ONNX Runtime sessions, with failures as our own errors. Only quantised models import onnx here."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_yolo.core.errors import ModelError, one_line
from edge_yolo.core.log import log
from edge_yolo.models.onnx.onnx_runtime import load_onnxruntime
from edge_yolo.system.machine import usable_cores

_SLOWER_FUSED = ["SkipLayerNormFusion"]  # its CPU kernel takes longer than the Add and the norm apart


class RunError(ModelError):
    """ONNX Runtime refused to load or run a graph."""


@contextmanager
def runtime_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's exceptions share no narrower base
        raise RunError(f"ONNX Runtime cannot run the model: {one_line(error)[:400]}") from None


def open_session(
    content: bytes, *, threads: int = 0, optimise: bool = True, profile_to: Path | None = None
) -> Any:
    """A CPU session. 0 threads means one for each allowed core. `profile_to` is a scratch file's prefix."""
    onnxruntime = load_onnxruntime()
    if b"QuantizeLinear" in content:
        from edge_yolo.models.onnx.int8_workarounds import with_half_rounding_fixed, without_saturation

        content = without_saturation(with_half_rounding_fixed(content))
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # failures arrive as exceptions
    options.intra_op_num_threads = threads or _default_threads()
    # Idle workers that spin take the cores from decoding, drawing and other sessions.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if profile_to:
        options.enable_profiling, options.profile_file_prefix = True, str(profile_to)
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    load = partial(
        onnxruntime.InferenceSession, content, options, ["CPUExecutionProvider"], enable_fallback=False
    )
    with runtime_errors():
        try:
            return load(disabled_optimizers=_SLOWER_FUSED)
        except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented:
            # On Arm it turns FP16 pools channels-last, even at opsets for which it then has no kernel.
            return load(disabled_optimizers=[*_SLOWER_FUSED, "NhwcTransformer"])


def _default_threads() -> int:
    """Left to choose (0), ONNX Runtime pins a thread to each physical core, even those outside `taskset`."""
    return 0 if usable_cores() == os.cpu_count() else usable_cores()


def run_on_picture(session: Any, names: Sequence[str], tensor: NDArray[Any]) -> dict[str, NDArray[Any]]:
    """The named outputs for one 1 x 3 x H x W input, less their batch axis. The graph may take FP16."""
    (taken,) = session.get_inputs()
    if taken.type == "tensor(float16)":
        tensor = tensor.astype(np.float16)
    with runtime_errors():
        results = session.run(names, {taken.name: tensor})
    return {name: values[0] for name, values in zip(names, results, strict=True)}


def layer_times(session: Any) -> dict[str, list[float]]:
    """End a session's profiling, and give each node's milliseconds in each run."""
    times: dict[str, list[float]] = {}
    scratch = Path(session.end_profiling())
    try:
        events = json.loads(scratch.read_bytes())
    except (OSError, ValueError):  # ONNX Runtime does not report a failed write
        log.warning("layer times are left out: %s cannot be written. Is that disk full?", scratch.parent)
        events = []
    for event in events:
        if event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
            name = f"{event['args']['op_name']} {event['name'].removesuffix('_kernel_time')}"
            times.setdefault(name, []).append(event["dur"] / 1000)
    return times
