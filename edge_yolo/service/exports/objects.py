"""One entry for each detection: a row of a table, or a cropped picture."""

from dataclasses import replace
from pathlib import Path

from edge_yolo.core.files import require_writable
from edge_yolo.core.outputs import LineOutput, csv_line, write_output
from edge_yolo.media.images import encode_image
from edge_yolo.service.exports.export import Export, FrameNames, delete
from edge_yolo.service.sinks.sink import plain_names
from edge_yolo.streaming.result import THEN_COLUMNS, Result, then_cells

_FRAME_KEYS = ("source", "frame", "time_s")
_KEYS = ("label", "class_id", "confidence")
_ROTATED = ("centre_x", "centre_y", "width", "height", "radians")


class Table(Export):
    """The values of the JSON lines, but for masks, which a cell cannot hold."""

    def __init__(self, destination: str) -> None:
        super().__init__("CSV", [(destination, "table")], backlog=16)
        self._output, self._columns = LineOutput(destination, "table"), list[str]()

    def write(self, result: Result) -> None:
        unmasked = replace(result, detections=replace(result.detections, masks=None))  # encoding them is slow
        record, lines = unmasked.to_dict(), []
        if not self._columns:
            self._columns = _columns_of(result)
            lines.append(csv_line(self._columns))
        for entry in record.get("classes", record["detections"]):
            values = [
                *(record[key] for key in _FRAME_KEYS),
                record.get("timestamp"),
                *(entry[key] for key in _KEYS),
            ]
            values += [*entry.get("xyxy", [None] * 4), entry.get("tracker_id"), *entry.get("xywhr", ())]
            values += [value for point in entry.get("keypoints", ()) for value in point]
            lines.append(csv_line(values if result.detections.then is None else values + then_cells(entry)))
        if lines:
            self._output.write("\n".join(lines))

    def finish(self) -> None:
        self._output.close()


def _columns_of(result: Result) -> list[str]:
    found = result.detections
    points = range(0 if found.keypoints is None else found.keypoints.shape[1])
    return [
        *(*_FRAME_KEYS, "timestamp", *_KEYS, "x1", "y1", "x2", "y2", "tracker_id"),
        *(() if found.xywhr is None else _ROTATED),
        *(f"keypoint{point}_{part}" for point in points for part in ("x", "y", "confidence")),
        *(() if found.then is None else THEN_COLUMNS),
    ]


class Crops(Export):
    """FOLDER/LABEL/FRAME_N.jpg for the frame's Nth best box, from 0."""

    def __init__(self, folder: Path, names: FrameNames) -> None:
        require_writable(folder)
        self._folder, self._names, self._labels = folder, names, dict[str, str]()
        self._earlier = names.earlier(folder.glob("*/*.jpg"), r"_\d+")
        super().__init__("the crops", ((path, "picture") for path in self._earlier))

    def write(self, result: Result) -> None:
        delete(self._earlier)
        found = result.detections
        if result.held or not len(found):
            return
        self._labels = self._labels or plain_names(dict.fromkeys(found.names))
        pixels, name = result.frame.bgr(copy=False), self._names.of(result)
        for number, (box, label) in enumerate(
            zip(found.xyxy.round().astype(int).tolist(), found.labels, strict=True)
        ):
            if (crop := pixels[box[1] : box[3], box[0] : box[2]]).size:
                path = self._folder / self._labels[label] / f"{name}_{number}.jpg"
                write_output(path, encode_image(crop, ".jpg"), "picture")
