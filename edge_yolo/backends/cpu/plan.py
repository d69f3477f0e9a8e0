"""A prepared network, rearranged for ONNX Runtime's CPU kernels. This module does not import onnx."""

import msgspec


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
