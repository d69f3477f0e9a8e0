"""The GStreamer pipeline for each kind of camera."""

import re
from fractions import Fraction

from edge_yolo.media.cameras.camera import Camera

# Element names. The last three must differ from any in a user's own pipeline.
SOURCE, DECODER = "camera", "decoder"
BACKLOG, CONVERTER, SINK = "edge-yolo-backlog", "edge-yolo-converter", "edge-yolo-frames"

# NVIDIA's surfaces carry their colour matrix outside the caps, so the hardware applies it for us.
_FROM_NVMM = "nvvidconv{flip} ! video/x-raw,format=BGRx"
_DECODING = f"decodebin name={DECODER} ! {_FROM_NVMM}"
# What the decoder has not yet taken waits here, where it can be measured.
_BACKLOG = f"queue name={BACKLOG} silent=true max-size-time=0 max-size-buffers=0 max-size-bytes={2**26}"
_UDP_REORDERING_MS = 200
# videoconvert passes these three formats through untouched.
_ENDING = (
    f"videoconvert name={CONVERTER} ! video/x-raw,format={{NV12,I420,BGRx}}"
    f" ! appsink name={SINK} sync=false max-buffers=2"
)
_V4L2_FORMATS = {
    "mjpeg": ("image/jpeg", " ! jpegdec"),  # Thor's nvv4l2decoder cannot decode it
    "h264": ("video/x-h264", f" ! h264parse ! nvv4l2decoder ! {_FROM_NVMM}"),
    "yuyv": ("video/x-raw,format=YUY2", ""),
}

_PACKAGES = {
    "nvidia-l4t-gstreamer": ("nvarguscamerasrc", "nvv4l2decoder", "nvvidconv"),
    "gstreamer1.0-plugins-base": ("appsink", "decodebin", "videoconvert", "videotestsrc"),
    "gstreamer1.0-plugins-good": ("jpegdec", "rtspsrc", "souphttpsrc", "v4l2src"),
    "gstreamer1.0-plugins-bad": ("h264parse",),
}


def launch_line(camera: Camera) -> str:
    """Without a network camera's address and login, which are set as properties of SOURCE."""
    options = camera.options
    if camera.kind == "gst":
        # A pipeline written for OpenCV ends in an appsink of its own.
        start = re.sub(r"!\s*appsink\b[^!]*$", "", camera.target)
        return f"{start} ! {_ENDING}"
    if camera.kind == "csi":
        mode = f" sensor-mode={options['mode']}" if "mode" in options else ""
        caps = _caps("video/x-raw(memory:NVMM),format=NV12", camera)
        start = f"nvarguscamerasrc name={SOURCE} sensor-id={camera.target}{mode} ! {caps} ! {_FROM_NVMM}"
    elif camera.kind == "v4l2":
        media, decoder = _V4L2_FORMATS.get(options.get("format", ""), ("video/x-raw", ""))
        start = f'v4l2src name={SOURCE} device="{camera.target}" ! {_caps(media, camera)}{decoder}'
    elif camera.over_rtsp:
        transport = f"udp latency={_UDP_REORDERING_MS}" if camera.transport == "udp" else "tcp latency=0"
        start = f"rtspsrc name={SOURCE} protocols={transport} ! application/x-rtp,media=video"
        start += f" ! {_BACKLOG} ! {_DECODING}"
    else:
        start = f"souphttpsrc name={SOURCE} retries=0 ! {_DECODING}"
    flip = f" flip-method={options['flip']}" if "flip" in options else ""
    return f"{start.replace('{flip}', flip)} ! {_ENDING}"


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
