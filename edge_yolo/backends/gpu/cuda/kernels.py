"""The loaded kernels, and their arguments as the structs in plugins/ lay them out."""

from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from edge_yolo.backends.gpu.cuda.compiler import compiled_kernels
from edge_yolo.backends.gpu.cuda.device import Device, pycuda
from edge_yolo.backends.gpu.cuda.streams import Stream
from edge_yolo.ops.packed_head import EXTRA, HEAD, MAX_TENSORS, scalars

LETTERBOX_BLOCK = (64, 4, 1)
DECODE_BLOCK = (256, 1, 1)
NMS_BLOCK = (1024, 1, 1)
EXTRAS_BLOCK = (256, 1, 1)
EXTRAS_BLOCKS = 16
GAUSSIAN_BYTES = 32

ELEMENTS = tuple(np.dtype(name) for name in ("float32", "float16", "int32", "int64"))

CHANNEL = np.dtype([("origin", "u8"), *scalars("i8", "row_step pixel_step")])
SOURCE = np.dtype(
    [("channels", CHANNEL, (3,)), ("yuv_to_bgr", "f4", (3, 4)), *scalars("i4", "is_yuv chroma_ties_to_even")]
)
LETTERBOX_JOB = np.dtype(
    [
        *scalars("u8", "sources taps tensor"),
        *scalars("i4", "taps_per_frame height width is_half is_rgb"),
        *scalars("f4", "pad scale"),
    ],
    align=True,
)
TENSOR = np.dtype([("values", "u8"), *scalars("i4", "frame_step element")], align=True)
EXTRA_ROWS = np.dtype([("values", "u8"), ("rows", "i4")], align=True)
SELECT_JOB = np.dtype(
    [
        *scalars("u8", "thresholds wanted tree key_counts keys boxes kept_keys kept_boxes"),
        *scalars("u8", "out_counts out_overflowed out_boxes out_scores out_labels"),
        *scalars("u8", "ranked out_extras out_logits"),
        *scalars("i4", "rows clears_unused_rows tree_groups"),
        ("tensors", TENSOR, (MAX_TENSORS,)),
        ("head", HEAD),
        ("extra", EXTRA),
    ],
    align=True,
)


KernelName = Literal["letterbox", "bilinear", "bicubic", "decode", "nms", "extras"]
_SIGNATURES = {
    **dict.fromkeys(("letterbox", "bilinear", "bicubic"), (LETTERBOX_BLOCK, LETTERBOX_JOB)),
    "decode": (DECODE_BLOCK, SELECT_JOB),
    "nms": (NMS_BLOCK, SELECT_JOB),
    "extras": (EXTRAS_BLOCK, SELECT_JOB),
}


class Kernels:
    """Each takes one struct. The device must be current."""

    def __init__(self, device: Device, beside: Path | None = None) -> None:
        self._module = pycuda().module_from_buffer(compiled_kernels(device.compute_capability, beside))
        self._functions = {
            name: self._module.get_function(name).prepare([f"{job.itemsize}s"])
            for name, (_, job) in _SIGNATURES.items()
        }

    def launch(self, name: KernelName, grid: tuple[int, ...], job: NDArray[Any], stream: Stream) -> None:
        self._functions[name].prepared_async_call(grid, _SIGNATURES[name][0], stream.raw, job.tobytes())

    def close(self) -> None:
        self._functions.clear()
        self._module = None
