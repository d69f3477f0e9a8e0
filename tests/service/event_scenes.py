"""Events to store: made up, or from a red square that walks along the top of numbered frames."""

import uuid

import av
import numpy as np
import onnx

from edge_yolo.service.events.journal import EventJournal
from edge_yolo.service.retention import Limits
from tests.squares import save_model
from tests.streaming.doubles import bgr, numbered

WALK = 30  # frames, of which the square is in the first 18
PLACES = {
    "anchor": "centre",
    "track": {"lost_s": 0.4},
    "zones": [{"name": "right", "polygon": [[0.67, 0], [1, 0], [1, 0.25], [0.67, 0.25]]}],
    "lines": [{"name": "door", "from": [0.5, 0.25], "to": [0.5, 0]}],
}


def save_wide_model(path):
    """The squares' detector, with boxes three squares wide, which overlap as the square steps along."""
    model = onnx.load(save_model(path))
    (bias,) = (tensor for tensor in model.graph.initializer if tensor.name == "b")
    values = onnx.numpy_helper.to_array(bias).copy()
    values[2] = np.log(3)
    bias.CopyFrom(onnx.numpy_helper.from_array(values, "b"))
    onnx.save(model, path)


def walking(number):
    frame = numbered(number).copy()
    frame[:32] = bgr(*([(0, number % WALK // 3, 0)] if number % WALK < 18 else []))[:32]
    return frame


def number_shown(picture):
    return sum(int(level > 128) << place for place, level in enumerate(picture[60, 4::8, 1]))


def save_walk(path, walks=2, codec="libx264"):
    """Ten frames a second, with a key frame every five."""
    with av.open(str(path), "w") as video:
        stream = video.add_stream(codec, rate=10, options={"crf": "10", "g": "5", "qmax": "10"})
        stream.height, stream.width = walking(0).shape[:2]
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        for number in range(walks * WALK):
            video.mux(stream.encode(av.VideoFrame.from_ndarray(walking(number), "bgr24")))
        video.mux(stream.encode(None))
    return path


def crossing(timestamp=1.8e9, source="gate", label="car", direction="in", **more):
    event = {"id": uuid.uuid4().hex, "type": "cross", "line": "door", "direction": direction, "tracker_id": 1}
    event |= {"label": label, "xyxy": [1.0, 2.0, 3.0, 4.5], "confidence": 0.9}
    return event | {"source": source, "frame": 0, "time_s": 0.0, "timestamp": timestamp, **more}


def store(folder, events):
    journal = EventJournal(folder, None, Limits())
    for event in events:
        journal.record(event["source"], [event], [], event["timestamp"])
    journal.save()
    journal.close()
    return events
