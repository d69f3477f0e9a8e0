"""Software elements with the names, classes and ranks of NVIDIA's, for the real pipelines to run around."""

from contextlib import contextmanager
from functools import cache

# nvv4l2decoder and nvjpegdec outrank every software decoder, and both offer to take JPEG.
_ELEMENTS = {
    "nvarguscamerasrc": ("videotestsrc", "Video/Capture", 256),
    "nvjpegdec": ("jpegdec", "Codec/Decoder/Image", 266),
    "nvv4l2decoder": ("avdec_h264", "Codec/Decoder/Video", 267),
    "nvvidconv": ("videoconvert", "Filter/Converter/Video/Scaler", 256),
}


@contextmanager
def jetson_elements(gst):
    for name, (_, _, rank) in _ELEMENTS.items():
        gst.Element.register(None, name, rank, _stand_in(gst, name).__gtype__)
    try:
        yield
    finally:
        for name in _ELEMENTS:
            gst.Registry.get().remove_feature(gst.ElementFactory.find(name))


@cache
def _stand_in(gst, name):
    software, roles, _ = _ELEMENTS[name]
    kind = type(name, (type(gst.ElementFactory.make(software)),), {})
    kind.set_metadata(name, roles, f"Stands in for {name}", "edge-yolo")
    return kind
