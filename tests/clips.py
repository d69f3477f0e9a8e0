"""Small videos, written and read back by FFmpeg alone."""

from fractions import Fraction

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace

from tests.streaming.doubles import numbered


def colourful(height=48, width=64):
    """RGB: smooth, saturated, and unlike itself under any turn."""
    down, across = np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
    return (np.dstack([across, down, 1 - across * down]) * 255).round().astype(np.uint8)


def save_clip(
    path, rgb, times_ms=range(0, 1000, 100), codec="libx264", pixels="yuv420p", *,
    matrix=Colorspace.ITU601, full_range=False, rotation=0, mirrored=False, pixel_aspect=1, sound_s=0,
    **muxer_options,
):  # fmt: skip
    """Key frames only, so that each packet is one frame. A player shows `rgb`, however it is stored."""
    levels = ColorRange.JPEG if full_range else ColorRange.MPEG
    turned_back = np.rot90(rgb[:, ::-1] if mirrored else rgb, -rotation // 90)
    stored = av.VideoFrame.from_ndarray(np.ascontiguousarray(turned_back), "rgb24")
    width = round(stored.width / pixel_aspect)
    frame = stored.reformat(width, format=pixels, dst_colorspace=matrix, dst_color_range=levels)
    with av.open(f"file:{path}", "w", container_options=muxer_options) as clip:
        quality = {"libx264": {"crf": "8", "preset": "ultrafast"}, "mjpeg": {"qmin": "1", "qmax": "1"}}
        stream = clip.add_stream(codec, rate=10, options=quality.get(codec, {}))
        context = stream.codec_context
        context.width, context.height, context.pix_fmt = frame.width, frame.height, pixels
        context.color_range, context.colorspace, context.gop_size = levels, int(matrix), 1
        context.time_base = Fraction(1, 10 if path.suffix in (".avi", ".h264") else 1000)
        if pixel_aspect != 1:
            context.sample_aspect_ratio = Fraction(pixel_aspect)
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        sound = clip.add_stream("pcm_s16le", rate=8000, layout="mono") if sound_s else None
        for time_ms in times_ms:
            frame.pts, frame.time_base = time_ms, Fraction(1, 1000)
            clip.mux(stream.encode(frame))
        clip.mux(stream.encode(None))
        if sound:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound_s), np.int16), "s16", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            clip.mux(sound.encode(silence) + sound.encode(None))
    return path


def play(path):
    """Each frame's time and RGB picture, as far as the file goes."""
    with av.open(f"file:{path}") as clip:
        whole = (packet for packet in clip.demux(video=0) if not packet.is_corrupt)
        return [
            (frame.time, frame.to_ndarray(format="rgb24")) for packet in whole for frame in packet.decode()
        ]


def encoder_parameters(codec, parameters):
    quiet = f"{parameters}:log-level=none:pools=none:ctu=16"
    return {"libx264": {"x264-params": parameters}, "libx265": {"x265-params": quiet}}.get(codec, {})


def save_numbered(path, count=90, rate=30, codec="libx264", scale=1, **options):
    """Frames that say their own numbers, with a key frame every 15 and B-frames between."""
    parameters = "keyint=15:min-keyint=15:scenecut=0:bframes=3:b-adapt=0"
    with av.open(f"file:{path}", "w", container_options=options) as clip:
        stream = clip.add_stream(codec, rate=rate, options=encoder_parameters(codec, parameters))
        context = stream.codec_context
        context.height, context.width = (scale * side for side in numbered(0).shape[:2])
        context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        for number in range(count):
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(numbered(number), "bgr24")))
        clip.mux(stream.encode(None))
    return path


def numbers_in(path):
    """As a player shows them. It must find no fault."""
    with av.open(f"file:{path}") as clip:
        clip.streams.video[0].codec_context.options = {"err_detect": "explode"}
        return [luma_number(frame.to_ndarray(format="gray")) for frame in clip.decode(video=0)]


def luma_number(luma):
    return sum(int(level > 128) << place for place, level in enumerate(luma[32, 4::8]))


def number_of(frame):
    return luma_number(frame.bgr()[..., 1])
