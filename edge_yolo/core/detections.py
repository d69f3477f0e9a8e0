"""What was found in one frame."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge_yolo.core.errors import SetupError
from edge_yolo.core.frame import Frame
from edge_yolo.core.masks import Masks

Rows = int | slice | list[int] | list[bool] | NDArray[np.integer[Any]] | NDArray[np.bool_]


class ClassScore(NamedTuple):
    label: str
    class_id: int
    confidence: float


@dataclass(frozen=True, eq=False)
class Detections:
    """Best first. The arrays belong to the caller; no later call changes them."""

    xyxy: NDArray[np.float32]  # N x 4, in the upright source's pixels, clipped to it
    confidence: NDArray[np.float32]
    class_id: NDArray[np.int32]
    names: tuple[str, ...] = field(repr=False)  # every label of the model, by class id
    overflowed: bool = False  # more than MAX_CANDIDATES passed conf, and only the best entered NMS
    capped: bool = False  # max_det was reached, so there may be more objects
    keypoints: NDArray[np.float32] | None = None  # N x K x (x, y, confidence), clipped
    xywhr: NDArray[np.float32] | None = None  # N x 5: centre, size, clockwise radians; `xyxy` encloses it
    masks: Masks | None = None
    tracker_id: NDArray[np.int64] | None = None  # with tracking: from 1 in each source, and -1 for no track
    classes: tuple[ClassScore, ...] | None = None  # a classifier's, best first; it has no boxes

    def __len__(self) -> int:
        return len(self.confidence)

    @property
    def labels(self) -> list[str]:
        return [self.names[class_id] for class_id in self.class_id.tolist()]

    @property
    def corners(self) -> NDArray[np.float32] | None:
        """Of rotated boxes: N x 4 x (x, y)."""
        return None if self.xywhr is None else rotated_corners(self.xywhr)

    @property
    def mask(self) -> NDArray[np.bool_] | None:
        """N x height x width, made anew on each use. `masks.crop(i)` is far cheaper."""
        return None if self.masks is None else self.masks.full()

    def __getitem__(self, rows: Rows) -> "Detections":
        """These detections only, with all that belongs to them. One position gives a Detections of one."""
        positions = np.atleast_1d(np.arange(len(self))[rows])
        arrays: dict[str, Any] = {
            name: value[positions] for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        masks = self.masks
        if masks is not None:
            masks = Masks([masks.patches[row] for row in positions.tolist()], masks.size)
        return replace(self, masks=masks, **arrays)

    take = __getitem__

    def moved(self, right: int, down: int, size: tuple[int, int]) -> "Detections":
        """From the pixels of a crop that begins at this place, to those of its frame of `size`."""
        arrays: dict[str, Any] = {"xyxy": self.xyxy + np.array([right, down] * 2, np.float32)}
        for name in ("keypoints", "xywhr"):
            if (values := getattr(self, name)) is not None:
                arrays[name] = values.copy()
                arrays[name][..., :2] += (right, down)
        if self.masks is not None:
            patches = [tuple(patch.moved(right, down) for patch in mask) for mask in self.masks.patches]
            arrays["masks"] = Masks(patches, size)
        return replace(self, **arrays)

    def draw(self, frame: NDArray[np.uint8] | Frame) -> NDArray[np.uint8]:
        """A BGR copy of the frame with boxes and labels on it."""
        from edge_yolo.media.drawing import annotated

        # A tracked object shows its id in place of its score.
        ids = [-1] * len(self) if self.tracker_id is None else self.tracker_id.tolist()
        notes = [
            f"#{i}" if i >= 0 else f"{s:.2f}" for i, s in zip(ids, self.confidence.tolist(), strict=True)
        ]
        return annotated(frame, self, list(zip(self.labels, notes, strict=True)))

    def to_supervision(self) -> Any:
        try:
            import supervision
        except ImportError as error:
            raise SetupError(
                f"to_supervision() needs supervision: pip install supervision ({error})"
            ) from None
        data: dict[str, Any] = {"class_name": np.array(self.labels, dtype=str)}
        if self.xywhr is not None:
            data["xyxyxyxy"] = rotated_corners(self.xywhr)  # the name that its annotators read
        if self.keypoints is not None:
            data["keypoints"] = self.keypoints.copy()
        return supervision.Detections(
            xyxy=self.xyxy.copy(),
            confidence=self.confidence.copy(),
            class_id=self.class_id.astype(int),
            mask=self.mask,
            tracker_id=None if self.tracker_id is None else self.tracker_id.copy(),
            data=data,
        )


def rotated_corners(xywhr: NDArray[np.float32]) -> NDArray[np.float32]:
    """N x 4 x (x, y), in order around each box."""
    cos, sin = np.cos(xywhr[:, 4]), np.sin(xywhr[:, 4])
    along = np.column_stack([cos, sin]) * xywhr[:, 2:3] / 2
    across = np.column_stack([-sin, cos]) * xywhr[:, 3:4] / 2
    offsets = np.stack([along + across, along - across, -along - across, across - along], axis=1)
    corners: NDArray[np.float32] = xywhr[:, None, :2] + offsets
    return corners


def enclosing_boxes(xywhr: NDArray[np.float32]) -> NDArray[np.float32]:
    corners = rotated_corners(xywhr)
    return np.hstack([corners.min(axis=1), corners.max(axis=1)])
