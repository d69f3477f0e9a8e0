"""Where the CPU time goes when 1080p H.264 RTSP cameras at 15 fps are tracked at 3 fps, with a JSON sink.

    python scripts/benchmark_capture.py VIDEO --model yolo11n.onnx

VIDEO is scaled to 1080p, encoded once, and served by mediamtx from other processes. The pipeline keeps to
one core, so that each thread's own CPU clock can be read. Needs what the server tests need.
"""

import argparse
import itertools
import os
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import av
import cv2
import onnxruntime

sys.path.insert(0, str(Path(__file__).parents[1]))

from edge_yolo import Pipeline
from edge_yolo.media.cameras import gst_pipelines, gst_probes, pyav
from edge_yolo.streaming import camera_feed
from scripts.benchmark_cameras import published
from tests.media.cameras.jetson_elements import jetson_elements

RATE = 15
spent_s = Counter()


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
    picture, left = gst_probes.Probes._picture, {}

    def leaving(*arguments):
        passes = picture(*arguments)
        left[threading.get_ident()] = time.thread_time()
        return passes

    def arriving(pad, buffer):
        spent_s["converting"] += time.thread_time() - left[threading.get_ident()]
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


def measure(label, sources, folder, arguments):
    cameras = [{"name": str(at), "source": source, "fps": arguments.fps} for at, source in enumerate(sources)]
    keys = {"track": True, "detector": {"backend": "cpu"}, "sinks": {"json": f"{folder}/results.jsonl"}}
    with Pipeline(arguments.model, cameras, **keys) as pipeline:
        while not all(lane.feed.captured > 5 for lane in pipeline.lanes):
            next(pipeline)
        before, began_s = clocks(), time.monotonic()
        while time.monotonic() < began_s + arguments.seconds:
            next(pipeline)
        used, took_s = clocks() - before, time.monotonic() - began_s
    # GStreamer receives and decodes on threads of its own, which also run our probes and the conversion.
    rest_s = used["python"] - used["decoding"] - used["model"] + used["probes"] + used["converting"]
    figures = (used["total"] - used["model"] - rest_s, used["model"], rest_s, used["converting"])
    cells = " | ".join(f"{1000 * seconds / took_s:.1f}" for seconds in figures)
    print(f"| {label} | {cells} | {rest_s / used['total']:.1%} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("video")
    parser.add_argument("--model", required=True)
    parser.add_argument("--cameras", type=int, default=2)
    parser.add_argument("--fps", type=float, default=3)
    parser.add_argument("--seconds", type=float, default=15)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        urls = stack.enter_context(
            published(as_1080p(arguments.video, folder), RATE, arguments.cameras, folder)
        )
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        cv2.setNumThreads(1)
        time_the_parts(stack)
        print("| CPU ms/s | Receiving and decoding | Network | The rest | Of that, converting | Its share |")
        print("|---|---|---|---|---|---|")
        measure("PyAV", urls, folder, arguments)
        own = [f"gst://rtspsrc location={url} protocols=tcp latency=0 ! decodebin" for url in urls]
        measure("GStreamer", own, folder, arguments)
        with (
            jetson_elements(gst_pipelines.gstreamer()[0]),
            mock.patch.object(camera_feed, "is_jetson", lambda: True),
        ):
            measure("Jetson's pipeline, in software", urls, folder, arguments)


def as_1080p(video, folder):
    """Its first frames at 4 Mbit/s, with a key frame every two seconds and no B-frames."""
    path = f"{folder}/1080p.mp4"
    with av.open(video) as source, av.open(path, "w") as clip:
        stream = clip.add_stream("libx264", RATE, {"preset": "superfast", "bf": "0", "g": str(2 * RATE)})
        stream.width, stream.height, stream.bit_rate = 1920, 1080, 4_000_000
        for frame in itertools.islice(source.decode(video=0), 4 * RATE):
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(frame.to_ndarray(format="rgb24"))))
        clip.mux(stream.encode(None))
    return path


if __name__ == "__main__":
    main()
