"""What was found in one frame."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge_yolo.core.errors import SetupError
from edge_yolo.core.frame import Frame
from edge_yolo.core.masks import Masks, Patch

Rows = int | slice | list[int] | list[bool] | NDArray[np.integer[Any]] | NDArray[np.bool_]


class ClassScore(NamedTuple):
    label: str
    class_id: int
    confidence: float


class SecondResult(NamedTuple):
    """What a second model made of one detection's crop."""

    model: str  # its file's stem
    detections: "Detections"  # in the frame's pixels; a classifier's has one entry in `classes`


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
    then: tuple[tuple[SecondResult, ...], ...] | None = None  # for each row, from the models that have looked

    @classmethod
    def empty(cls, names: tuple[str, ...]) -> "Detections":
        return cls(np.empty((0, 4), np.float32), np.empty(0, np.float32), np.empty(0, np.int32), names)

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
        then = self.then and tuple(self.then[row] for row in positions.tolist())
        return replace(self, masks=masks, then=then, **arrays)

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
        return replace(self, then=self._then_changed(lambda found: found.moved(right, down, size)), **arrays)

    def scaled(self, before: tuple[int, int], size: tuple[int, int]) -> "Detections":
        """From the pixels of a picture of the height and width `before`, to those of the same at `size`."""
        if before == size:
            return self
        across, down = size[1] / before[1], size[0] / before[0]
        factors = {
            "xyxy": (across, down) * 2,
            "keypoints": (across, down, 1),
            "xywhr": (across, down, down, down, 1),
        }
        arrays: dict[str, Any] = {
            name: values * np.array(factor, np.float32)
            for name, factor in factors.items()
            if (values := getattr(self, name)) is not None
        }
        if self.masks is not None:
            patches = [tuple(_scaled(patch, across, down) for patch in mask) for mask in self.masks.patches]
            arrays["masks"] = Masks(patches, size)
        return replace(self, then=self._then_changed(lambda found: found.scaled(before, size)), **arrays)

    def _then_changed(
        self, change: Callable[["Detections"], "Detections"]
    ) -> tuple[tuple[SecondResult, ...], ...] | None:
        return self.then and tuple(
            tuple(SecondResult(model, change(found)) for model, found in row) for row in self.then
        )

    def draw(self, frame: NDArray[np.uint8] | Frame) -> NDArray[np.uint8]:
        """A BGR copy of the frame with boxes and labels on it."""
        from edge_yolo.media.drawing import annotate, list_classes

        picture = (frame if isinstance(frame, Frame) else Frame.from_array(frame)).bgr(exact=False)
        annotate(picture, self, self._tags())
        for _, found in chain(*self.then or ()):
            if len(found):  # a face must neither have its person's colour nor hide that label
                annotate(picture, found, found._tags(), first_colour=len(self.names), below=True)
        list_classes(picture, self.classes or ())
        return picture

    def _tags(self) -> list[tuple[str, str]]:
        # A tracked object shows its id in place of its score.
        ids = [-1] * len(self) if self.tracker_id is None else self.tracker_id.tolist()
        notes = [
            f"#{i}" if i >= 0 else f"{s:.2f}" for i, s in zip(ids, self.confidence.tolist(), strict=True)
        ]
        for row, results in enumerate(self.then or ()):
            notes[row] += "".join(f" {each.label}" for _, found in results for each in found.classes or ())
        return list(zip(self.labels, notes, strict=True))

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


def _scaled(patch: Patch, across: float, down: float) -> Patch:
    (x, y), (wide, tall), (left, top, right, bottom) = patch.origin_xy, patch.cell_xy, patch.bounds
    bounds = round(left * across), round(top * down), round(right * across), round(bottom * down)
    return Patch(patch.logits, (x * across, y * down), (wide * across, tall * down), bounds)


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
