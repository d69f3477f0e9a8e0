"""Loading GStreamer, and its pipeline for each kind of camera."""

import ctypes
import re
from fractions import Fraction
from functools import cache
from typing import Any

from edge_yolo.core.errors import SetupError
from edge_yolo.media.cameras.camera import Camera

# Element names. The last three must differ from any in a user's own pipeline.
SOURCE, DECODER = "camera", "decoder"
BACKLOG, CONVERTER, SINK = "edge-yolo-backlog", "edge-yolo-converter", "edge-yolo-frames"

NVMM = "video/x-raw(memory:NVMM),format=NV12"
# NVIDIA's surfaces carry their colour matrix outside the caps, so the hardware applies it for us.
FROM_NVMM = "video/x-raw,format=BGRx"
_NVVIDCONV = "nvvidconv{converted}"
_DECODING = f"decodebin name={DECODER} ! {_NVVIDCONV}"
# What the decoder has not yet taken waits here, where it can be measured.
_BACKLOG = f"queue name={BACKLOG} silent=true max-size-time=0 max-size-buffers=0 max-size-bytes={2**26}"
_UDP_REORDERING_MS = 200
# videoconvert passes these formats through untouched, and NVMM too.
_IN_SYSTEM_MEMORY = "video/x-raw,format={NV12,I420,BGRx}"
_V4L2_FORMATS = {
    "mjpeg": ("image/jpeg", " ! jpegdec"),  # Thor's nvv4l2decoder cannot decode it
    "h264": ("video/x-h264", f" ! h264parse ! nvv4l2decoder ! {_NVVIDCONV}"),
    "yuyv": ("video/x-raw,format=YUY2", ""),
}

_PACKAGES = {
    "nvidia-l4t-gstreamer": ("nvarguscamerasrc", "nvv4l2decoder", "nvvidconv"),
    "gstreamer1.0-plugins-base": ("appsink", "decodebin", "videoconvert", "videotestsrc"),
    "gstreamer1.0-plugins-good": ("jpegdec", "rtspsrc", "souphttpsrc", "v4l2src"),
    "gstreamer1.0-plugins-bad": ("h264parse",),
}


@cache
def gstreamer() -> tuple[Any, Any, Any]:
    """The modules Gst, GstVideo and GLib, ready for use."""
    try:
        import gi

        gi.require_versions({"Gst": "1.0", "GstRtsp": "1.0", "GstVideo": "1.0"})
        from gi.repository import GLib, Gst, GstRtsp, GstVideo  # noqa: F401 - for rtspsrc's signals
    except (ImportError, ValueError) as error:
        raise SetupError(
            f"GStreamer's Python bindings are missing ({error}). Run: sudo apt install python3-gi "
            "gir1.2-gst-plugins-base-1.0, and use a virtual environment made with --system-site-packages."
        ) from None
    Gst.init([])
    return Gst, GstVideo, GLib


@cache
def c_library() -> Any:
    """For what PyGObject would copy. A buffer's address is its `hash`, as with any boxed value."""
    library = ctypes.CDLL("libgstreamer-1.0.so.0")
    library.gst_buffer_extract.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p, ctypes.c_size_t
    return library


def parse_pipeline(line: str) -> Any:
    """Raises GLib.Error, also for the faults that GStreamer would otherwise work around."""
    gst = gstreamer()[0]
    return gst.parse_launch_full(line, None, gst.ParseFlags.FATAL_ERRORS)


def next_error(pipeline: Any) -> Any:
    """Its next error message, or None. Every other is discarded, or they would pile up while it runs."""
    return pipeline.get_bus().pop_filtered(gstreamer()[0].MessageType.ERROR)


def launch_line(camera: Camera, on_gpu: bool = False) -> str:
    """Without a network camera's address and login, which are set as properties of SOURCE.

    With `on_gpu`, the sink gets NVMM from whatever passes through nvvidconv.
    """
    options = camera.options
    if camera.kind == "gst":
        # A pipeline written for OpenCV ends in an appsink of its own.
        start = re.sub(r"!\s*appsink\b[^!]*$", "", camera.target)
        return f"{start} ! {_ending(_IN_SYSTEM_MEMORY)}"
    if camera.kind == "csi":
        mode = f" sensor-mode={options['mode']}" if "mode" in options else ""
        caps = _caps(NVMM, camera)
        start = f"nvarguscamerasrc name={SOURCE} sensor-id={camera.target}{mode} ! {caps} ! {_NVVIDCONV}"
    elif camera.kind == "v4l2":
        media, decoder = _V4L2_FORMATS.get(options.get("format", ""), ("video/x-raw", ""))
        start = f'v4l2src name={SOURCE} device="{camera.target}" ! {_caps(media, camera)}{decoder}'
        if on_gpu and options.get("format") == "yuyv":
            start += f" ! {_NVVIDCONV}"
    elif camera.over_rtsp:
        transport = f"udp latency={_UDP_REORDERING_MS}" if camera.transport == "udp" else "tcp latency=0"
        start = f"rtspsrc name={SOURCE} protocols={transport} ! application/x-rtp,media=video"
        start += f" ! {_BACKLOG} ! {_DECODING}"
    else:
        start = f"souphttpsrc name={SOURCE} retries=0 ! {_DECODING}"
    flip = f" flip-method={options['flip']}" if "flip" in options else ""
    start = start.replace("{converted}", f"{flip} ! {NVMM if on_gpu else FROM_NVMM}")
    return f"{start} ! {_ending(f'{_IN_SYSTEM_MEMORY};{NVMM}' if on_gpu else _IN_SYSTEM_MEMORY)}"


def _ending(caps: str) -> str:
    return f"videoconvert name={CONVERTER} ! {caps} ! appsink name={SINK} sync=false max-buffers=2"


def autoplugged(camera: Camera) -> tuple[str, ...]:
    """Elements that the launch line does not name, and that hardware decoding needs all the same."""
    return ("nvv4l2decoder", "h264parse") if camera.kind == "network" else ()


def advice_for(element: str) -> str:
    for package, elements in _PACKAGES.items():
        if element in elements:
            only = " It exists only on Jetson." if package.startswith("nvidia") else ""
            return f"Install it with: sudo apt install {package}.{only}"
    return "Check its spelling with gst-inspect-1.0, and install the plugin that has it."


def _caps(media: str, camera: Camera) -> str:
    size, fps = camera.size, Fraction(camera.options.get("fps", 0))
    return (
        media
        + (f",width={size[1]},height={size[0]}" if size else "")
        + (f",framerate={fps.numerator}/{fps.denominator}" if fps else "")
    )
