"""A stand-in for FFmpeg's NVDEC: the software decoder, with its pictures in the simulated GPU's memory."""

import errno
import weakref
from dataclasses import dataclass
from types import SimpleNamespace

import av
import numpy as np

from edge_yolo.backends.gpu.cuda.device import Device, pycuda
from edge_yolo.media.gpu import decoder

PITCH_ALIGNMENT = 256


@dataclass
class Faults:
    unsupported: bool = False
    leaves_out: int = 0  # of the first pictures
    swaps_colours: bool = False
    fails_at_packet: int | None = None


def doubled_nvdec(patch, **faults):
    """Gives a list that gains each decoder as it is made."""
    made = []

    def create(codec, mode, hwaccel):
        in_ours = hwaccel.options.get("current_ctx") == "1" and hwaccel.options.get("primary_ctx") == "0"
        if not in_ours:  # the primary context is active already, with flags that FFmpeg does not accept
            raise av.error.FFmpegError(errno.ENOTSUP, "Operation not supported")
        assert pycuda().Context.get_current() and hwaccel.is_hw_owned
        made.append(Decoder(av.CodecContext.create(codec, mode), Faults(**faults)))
        return made[-1]

    patch.setattr(
        decoder, "av", SimpleNamespace(**{**vars(av), "CodecContext": SimpleNamespace(create=create)})
    )
    return made


class Picture(SimpleNamespace):
    """Whose memory goes back to the decoder when it is dropped."""


class Decoder:
    def __init__(self, software, faults):
        self._software, self._faults, self._device = software, faults, Device()
        self.packets = 0

    def decode(self, packet):
        if not self.packets:
            self._software.extradata, self._software.thread_count = self.extradata, 1
        self.packets += 1
        if self.packets - 1 == self._faults.fails_at_packet:
            raise av.error.ExternalError(542398533, "Generic error in an external library")
        pictures = self._software.decode(packet)
        while pictures and self._faults.leaves_out:
            self._faults.leaves_out, pictures = self._faults.leaves_out - 1, pictures[1:]
        return pictures if self._faults.unsupported else list(map(self._on_gpu, pictures))

    def fail_soon(self):
        self._faults.fails_at_packet = self.packets + 2

    def _on_gpu(self, decoded):
        height, width = decoded.height, decoded.width
        luma, *chroma = (
            np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, : plane.width]
            for plane in decoded.planes
        )
        pitch = (width // PITCH_ALIGNMENT + 1) * PITCH_ALIGNMENT
        rows = np.zeros((height + len(chroma[0]), pitch), np.uint8)
        rows[:height, :width] = luma
        pairs = np.dstack(chroma[::-1] if self._faults.swaps_colours else chroma).reshape(len(chroma[0]), -1)
        rows[height:, : pairs.shape[1]] = pairs
        with self._device.current():
            memory = pycuda().mem_alloc(rows.nbytes)
            pycuda().memcpy_htod_async(memory, rows)  # on the default stream, and not waited for
        planes = [
            SimpleNamespace(buffer_ptr=int(memory) + row * pitch, line_size=pitch) for row in (0, height)
        ]
        names = "width", "height", "pts", "is_corrupt", "colorspace", "color_range"
        picture = Picture(
            planes=planes, format=SimpleNamespace(name="cuda"), **{n: getattr(decoded, n) for n in names}
        )
        weakref.finalize(picture, _free, self._device, memory)
        return picture


def _free(device, memory):
    with device.current():
        memory.free()
