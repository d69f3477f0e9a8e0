"""The sizes and rates that a local camera offers, as V4L2 lists them, and the best of them."""

import fcntl
import itertools
import os
import struct
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

from edge_yolo.media.cameras.camera import Camera, CameraLost

DEVICES = Path("/sys/class/video4linux")

# From linux/videodev2.h: each request, with the size of its struct in bits 16 and up.
_ENUM_FMT, _ENUM_FRAMESIZES, _ENUM_FRAMEINTERVALS = 0xC0405602, 0xC02C564A, 0xC034564B
_CAPTURE = _DISCRETE = 1
_FORMATS = {"YUYV": "yuyv", "MJPG": "mjpeg", "H264": "h264"}  # the cheapest to read first
_USUAL_FPS, _USUAL_WIDTH, _LEAST_WIDTH = 30, 1920, 1280


class Mode(NamedTuple):
    format: str  # as a camera's `format` option names it, or else its four-character code
    width: int
    height: int
    rates: tuple[Fraction, ...]

    @property
    def fps(self) -> int:
        """The fastest that is worth having."""
        return min(round(max(self.rates)), _USUAL_FPS)

    def __str__(self) -> str:
        return f"{self.width}x{self.height} at {float(max(self.rates)):.3g} fps"


def modes_of(device: str) -> list[Mode]:
    """In the driver's order. Empty if the device cannot be asked."""
    try:
        descriptor = os.open(device, os.O_RDWR | os.O_NONBLOCK)
    except OSError:
        return []
    modes = []
    try:
        for code in (entry[11] for entry in _listed(descriptor, _ENUM_FMT, _CAPTURE)):
            name = struct.pack("I", code).decode("ascii", "replace")
            for _, _, kind, width, height, *_ in _listed(descriptor, _ENUM_FRAMESIZES, code):
                intervals = _listed(descriptor, _ENUM_FRAMEINTERVALS, code, width, height)
                rates = tuple(Fraction(entry[6], entry[5]) for entry in intervals if entry[5] and entry[6])
                if kind == _DISCRETE and rates:
                    modes.append(Mode(_FORMATS.get(name, name), width, height, rates))
    finally:
        os.close(descriptor)
    return modes


def _listed(descriptor: int, request: int, *fields: int) -> Iterator[tuple[int, ...]]:
    words = (request >> 16 & 0x3FFF) // 4
    for index in itertools.count():
        asked = struct.pack(f"{words}I", index, *fields, *[0] * (words - 1 - len(fields)))
        try:
            yield struct.unpack(f"{words}I", fcntl.ioctl(descriptor, request, asked))
        except OSError:  # the end of the list
            return


def usb_options(camera: Camera) -> dict[str, str]:
    """The camera's options, completed with its fastest mode up to 30 fps; of those, the largest to 1080p."""
    asked = camera.options
    modes = [mode for mode in modes_of(camera.target) if mode.format in _FORMATS.values()]
    if not modes:
        return asked
    wanted_fps = int(asked.get("fps", _USUAL_FPS))
    fitting = [
        mode
        for mode in modes
        if asked.get("format", mode.format) == mode.format
        and camera.size in (None, (mode.height, mode.width))
        and ("fps" not in asked or wanted_fps in map(round, mode.rates))
    ]
    if not fitting:
        offered = ", ".join(f"{mode.format} {mode}" for mode in modes)
        raise CameraLost(f"it has no such size, fps and format; it offers {offered}")
    best = max(
        fitting,
        key=lambda mode: (
            mode.fps,
            min(mode.width, _USUAL_WIDTH),
            -mode.width,
            mode.height,
            -list(_FORMATS.values()).index(mode.format),
        ),
    )
    rate = min(best.rates, key=lambda rate: abs(rate - wanted_fps))
    return {"format": best.format, "size": f"{best.width}x{best.height}", "fps": str(rate)}


def sensor_modes(sensor: int) -> list[Mode]:
    """Argus numbers sensors in the order of their device nodes, and modes in the driver's order."""
    try:
        nodes = sorted(DEVICES.glob("video*"), key=lambda node: int(node.name.removeprefix("video")))
        sensors = [node.name for node in nodes if (node / "name").read_text().startswith("vi-output")]
    except OSError:
        return []
    modes = modes_of(f"/dev/{sensors[sensor]}") if sensor < len(sensors) else []
    return [mode for mode in modes if mode.format == modes[0].format]


def csi_options(camera: Camera) -> dict[str, str]:
    """The camera's options, completed with a mode that exists and sees as much as the sensor can."""
    asked, modes = camera.options, sensor_modes(int(camera.target))
    if not modes:
        return {"size": "1920x1080", "fps": str(_USUAL_FPS)} | asked
    height, width = camera.size or (0, 0)
    fitting = [
        mode
        for number, mode in enumerate(modes)
        if int(asked.get("mode", number)) == number
        and mode.width >= width
        and mode.height >= height
        and round(max(mode.rates)) >= int(asked.get("fps", 0))
    ]
    if not fitting:
        offered = ", ".join(f"mode={number} is {mode}" for number, mode in enumerate(modes))
        raise CameraLost(f"the sensor has no mode for this size and fps; {offered}")
    full = max(modes, key=lambda mode: mode.width * mode.height)
    shape = width / height if width else full.width / full.height
    best = max(
        fitting,
        key=lambda mode: (
            abs(mode.width / mode.height / shape - 1) < 0.02 or not width,
            full.width % mode.width == 0,  # binned, where any other is cropped
            mode.fps,
            abs(mode.width / mode.height / shape - 1) < 0.02,
            min(mode.width, _LEAST_WIDTH),
            -mode.width,
            max(mode.rates),
        ),
    )
    scale = min(_USUAL_WIDTH / best.width, 1)
    size = f"{round(best.width * scale)}x{round(best.height * scale / 2) * 2}"
    return {"size": size, "fps": str(best.fps), "mode": str(modes.index(best))} | asked
