"""A network as rearranged for the CPU, and running it. No onnx is imported.

The dense graph runs on every cell, and the late branches on the cells that need them.
"""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from edge_yolo.core.head import HeadSpec
from edge_yolo.core.spec import Size
from edge_yolo.core.tracing import begin
from edge_yolo.models.onnx.session import layer_times, open_session, run_on_picture, runtime_errors
from edge_yolo.ops.fields import Floats, Indices, Outputs, by_level


class LateBranch(msgspec.Struct, frozen=True):
    """Convolutions that only the cells with a good score need, such as a level's box branch.

    The dense graph gives "SOURCE:cells", channels last, from which patches are quick to cut. The late graph
    takes "TENSOR:patches" (N x H x W x C, with a border of `radius`, 0 beyond the grid) and "TENSOR:inside"
    (N x 1 x H x W, 1 on the grid), and loses that border.
    """

    level: int
    tensor: str
    source: str
    radius: int


class LateStage(msgspec.Struct, frozen=True):
    graph: bytes
    branches: tuple[LateBranch, ...]


class CpuPlan(msgspec.Struct, frozen=True):
    dense: bytes  # gives the other heads, and each late branch's source
    for_candidates: LateStage | None = None  # what NMS needs: boxes and angles
    for_kept: LateStage | None = None  # keypoints and mask weights


# A cell's own patch costs about this many cells of a whole grid.
_PATCH_COST = 12


class CpuNetwork:
    def __init__(self, plan: CpuPlan, threads: int, profile_in: Path | None = None) -> None:
        """With a scratch folder `profile_in`, every layer is timed until `layer_times` is called."""
        self._sessions: list[Any] = []

        def opened(graph: bytes) -> Any:
            prefix = profile_in and profile_in / str(len(self._sessions))
            self._sessions.append(open_session(graph, threads=threads, profile_to=prefix))
            return self._sessions[-1]

        self._dense = opened(plan.dense)
        self._stages = [
            late and _Stage(late, opened(late.graph)) for late in (plan.for_candidates, plan.for_kept)
        ]
        self._outputs = [value.name for value in self._dense.get_outputs()]
        (self._input,) = self._dense.get_inputs()

    @property
    def only_size(self) -> Size | None:
        height, width = self._input.shape[2:]
        return (height, width) if isinstance(height, int) and isinstance(width, int) else None

    def dense(self, tensor: Floats) -> dict[str, NDArray[Any]]:
        """One frame's outputs, but for the late branches'."""
        return run_on_picture(self._dense, self._outputs, tensor)

    def late(self, head: HeadSpec, outputs: Outputs, boxes: Indices, kept: bool) -> dict[str, Floats]:
        """The outputs for candidates or for `kept` boxes, in which only the cells of `boxes` hold values."""
        stage = self._stages[kept]
        if not (stage and len(boxes)):
            return {}
        interrupted = begin("network")
        filled = stage.run(head, outputs, boxes)
        begin(interrupted)
        return filled

    def layer_times(self) -> dict[str, list[float]]:
        dense, *late = map(layer_times, self._sessions)
        return dense | {f"{name}, on chosen cells": ms for times in late for name, ms in times.items()}


class _Stage:
    def __init__(self, stage: LateStage, session: Any) -> None:
        self._branches = stage.branches
        self._session = session
        self._inputs = [value.name for value in self._session.get_inputs()]

    def run(self, head: HeadSpec, outputs: Outputs, boxes: Indices) -> dict[str, Floats]:
        wanted = [np.unique(within % level.cells) for level, _, within in by_level(head, boxes)]
        feeds: dict[str, Floats] = {}
        for branch in self._branches:
            patches, inside = _patches(outputs[f"{branch.source}:cells"], branch, wanted[branch.level])
            feeds |= {f"{branch.tensor}:patches": patches, f"{branch.tensor}:inside": inside}
        with runtime_errors():
            results = self._session.run(None, {name: feeds[name] for name in self._inputs})
        filled = {}
        for branch, values in zip(self._branches, results, strict=True):
            cells, level = wanted[branch.level], head.levels[branch.level]
            if _whole_grid_is_cheaper(cells, level.cells):
                filled[branch.tensor] = values[0]
            else:
                filled[branch.tensor] = np.empty((values.shape[1], level.cells), np.float32)
                filled[branch.tensor][:, cells] = values[:, :, 0, 0].T
        return filled


def _whole_grid_is_cheaper(cells: Indices, grid_cells: int) -> bool:
    return len(cells) * _PATCH_COST > grid_cells


def _patches(features: Floats, branch: LateBranch, cells: Indices) -> tuple[Floats, Floats]:
    """The square around each cell and where it lies on the grid, or the whole grid as one such patch."""
    rows, columns, channels = features.shape
    if _whole_grid_is_cheaper(cells, rows * columns):
        border = (branch.radius, branch.radius)
        grid = np.pad(np.ones((rows, columns), np.float32), border)
        return np.pad(features, [border, border, (0, 0)])[None], grid[None, None]
    around = np.arange(-branch.radius, branch.radius + 1)
    row = (cells // columns)[:, None, None] + around[:, None]
    column = (cells % columns)[:, None, None] + around
    inside = (row >= 0) & (row < rows) & (column >= 0) & (column < columns)
    patches = features.reshape(-1, channels).take(row * columns + column, axis=0, mode="clip")
    patches[~inside] = 0
    return patches, inside[:, None].astype(np.float32)
