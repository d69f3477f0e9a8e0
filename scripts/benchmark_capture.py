"""Where the CPU time goes when a 1080p H.264 RTSP camera at 15 fps is used at 3 fps.

    python scripts/benchmark_capture.py VIDEO [--model yolo11n.onnx]

VIDEO is scaled to 1080p, encoded once at 4 Mbit/s, and served by mediamtx from another process. The reader
keeps to one core, so that each thread's own CPU clock can be read. Needs what the server tests need.
"""

import argparse
import itertools
import multiprocessing
import os
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import av
import onnxruntime

sys.path.insert(0, str(Path(__file__).parents[1]))

from edge_yolo import Detector
from edge_yolo.media.cameras import gst_pipelines, gst_probes, gstreamer, pyav
from edge_yolo.streaming import camera_feed
from tests.media.cameras.jetson_elements import jetson_elements
from tests.servers import RtspCamera, Server

RATE, GROUP = 15, 30
spent_s = Counter()


def serve(video, url):
    """Two seconds of the video, over and over."""
    encoder = av.CodecContext.create("libx264", "w")
    encoder.width, encoder.height, encoder.pix_fmt = 1920, 1080, "yuv420p"
    encoder.bit_rate, encoder.time_base, encoder.framerate = 4_000_000, Fraction(1, RATE), Fraction(RATE)
    encoder.options = {"preset": "superfast", "bf": "0"}
    packets = []
    with av.open(video) as source:
        for number, frame in enumerate(itertools.islice(source.decode(video=0), GROUP)):
            picture = av.VideoFrame.from_ndarray(frame.to_ndarray(format="rgb24")).reformat(
                1920, 1080, "yuv420p"
            )
            picture.pts = number
            packets += map(bytes, encoder.encode(picture))
    packets += map(bytes, encoder.encode(None))
    with av.open(url, "w", "rtsp", container_options={"rtsp_transport": "tcp"}) as output:
        stream, began_s = output.add_mux_stream("h264", RATE, width=1920, height=1080), time.monotonic()
        for number, data in enumerate(itertools.cycle(packets)):
            time.sleep(max(began_s + number / RATE - time.monotonic(), 0))
            packet = av.Packet(data)
            packet.stream, packet.time_base, packet.pts, packet.dts = (
                stream,
                Fraction(1, RATE),
                number,
                number,
            )
            output.mux(packet)


def timed(function, part):
    def call(*arguments, **keywords):
        began_s = time.thread_time()
        try:
            return function(*arguments, **keywords)
        finally:
            spent_s[part] += time.thread_time() - began_s

    return call


def time_the_parts(patches):
    def patch(owner, name, replacement):
        patches.enter_context(mock.patch.object(owner, name, replacement))

    timely, watch, probes = pyav.AvCapture._timely, gst_probes.Probes._watch, gst_probes.Probes.__init__
    picture, left = gst_probes.Probes._picture, SimpleNamespace()

    def leaving(*arguments):
        passes = picture(*arguments)
        left.at_s = time.thread_time()
        return passes

    def arriving(pad, buffer):
        spent_s["converting"] += time.thread_time() - left.at_s
        return True

    def with_a_probe_at_the_sink(self, gst, pipeline, *more):
        probes(self, gst, pipeline, *more)
        watch(self, pipeline.get_by_name(gst_pipelines.SINK), "sink", arriving)

    patch(pyav._Decoder, "decode", timed(pyav._Decoder.decode, "decoding"))
    patch(
        pyav.AvCapture, "_timely", lambda self, it: timely(self, iter(timed(it.__next__, "decoding"), None))
    )
    patch(gst_probes.Probes, "__init__", with_a_probe_at_the_sink)
    patch(gst_probes.Probes, "_picture", leaving)
    patch(
        gst_probes.Probes, "_watch", lambda self, at, pad, call: watch(self, at, pad, timed(call, "probes"))
    )
    for name in ("run", "run_with_iobinding"):
        patch(onnxruntime.InferenceSession, name, timed(getattr(onnxruntime.InferenceSession, name), "model"))


def clocks():
    ours = (thread for thread in threading.enumerate() if not isinstance(thread, threading._DummyThread))
    python_s = sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in ours)
    return Counter(spent_s, total=time.process_time(), python=python_s)


def measure(label, source, detector, arguments):
    (feed,) = camera_feed.camera_feeds([source], fps=arguments.fps)
    feed.start(changed := threading.Condition(), 2)
    for number in range(3 + round(arguments.seconds * arguments.fps)):
        if number == 3:
            before, began_s = clocks(), time.monotonic()
        with changed:
            assert changed.wait_for(lambda: feed.waiting, 30), feed.reason
            frame = feed.waiting.popleft().frame
        if detector:
            detector(frame)
    used, took_s = clocks() - before, time.monotonic() - began_s
    feed.stop()
    feed.join(time.monotonic() + 5)
    # GStreamer receives and decodes on threads of its own, which also run our probes and the conversion.
    rest_s = used["python"] - used["decoding"] - used["model"] + used["probes"] + used["converting"]
    figures = (used["total"] - used["model"] - rest_s, used["model"], rest_s, used["converting"])
    cells = " | ".join(f"{1000 * seconds / took_s:.1f}" for seconds in figures)
    print(f"| {label} | {cells} | {rest_s / used['total']:.1%} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("video")
    parser.add_argument("--model", help="also detect in each frame that is used, on the CPU")
    parser.add_argument("--fps", type=float, default=3)
    parser.add_argument("--seconds", type=float, default=20)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        camera = stack.enter_context(
            closing(RtspCamera(stack.enter_context(tempfile.TemporaryDirectory()), None))
        )
        Server.start(camera)  # mediamtx alone
        publisher = multiprocessing.get_context("spawn").Process(
            target=serve, args=(arguments.video, camera.url)
        )
        publisher.start()
        stack.callback(publisher.kill)
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        time_the_parts(stack)
        detector = arguments.model and stack.enter_context(Detector(arguments.model, backend="cpu"))
        print("| CPU ms/s | Receiving and decoding | Model | The rest | Of that, converting | Its share |")
        print("|---|---|---|---|---|---|")
        measure("PyAV", camera.url, detector, arguments)
        pipeline = f"gst://rtspsrc location={camera.url} protocols=tcp latency=0 ! decodebin"
        measure("GStreamer", pipeline, detector, arguments)
        with (
            jetson_elements(gstreamer.gstreamer()[0]),
            mock.patch.object(camera_feed, "is_jetson", lambda: True),
        ):
            measure("Jetson's pipeline, in software", camera.url, detector, arguments)


if __name__ == "__main__":
    main()
