"""Run a four-camera pipeline while its cameras are killed and frozen, and report recovery and leaks.

Everything listens on 127.0.0.1. It needs .ci/install-servers and the test-servers extra.
The exit status is 1 if a figure is over its limit.
"""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))
from edge_yolo.core.settings import Settings
from edge_yolo.media.scene import scene_frames
from edge_yolo.streaming.camera_feed import camera_feeds
from edge_yolo.streaming.scheduler import Lane, Scheduler
from tests.servers import Mosquitto, Product, RtspCamera, fetch, until
from tests.streaming.doubles import SerialBackend, number_in, numbered

FPS = 5
CLIP_FRAMES = 64
FREEZE_EVERY = 3  # of the outages; the rest are kills
LIMITS = {
    "down_s": 5,
    "back_s": 5,
    "stop_s": 2,
    "periods_since_sent_p95": 2,
    "memory_growth_percent": 2,
    "threads_growth": 0,
    "descriptors_growth": 0,
}


def start(stack: ExitStack, folder: Path) -> tuple[dict[str, RtspCamera], Product]:
    clip = [frame.planes[0] for frame, _ in scene_frames(count=CLIP_FRAMES, size=(180, 320))]
    cameras = {
        f"camera-{number}": stack.enter_context(
            closing(RtspCamera(folder, lambda at: clip[at % CLIP_FRAMES], FPS))
        ).start()
        for number in range(4)
    }
    broker = stack.enter_context(closing(Mosquitto(folder))).start()
    areas = {
        "zones": [{"name": "right", "polygon": [[0.5, 0], [1, 0], [1, 1], [0.5, 1]]}],
        "lines": [{"name": "middle", "from": [0.5, 1], "to": [0.5, 0]}],
    }
    pipeline = {
        "version": 1,
        "model": "demo",
        "cameras": [{"name": name, "source": camera.url, **areas} for name, camera in cameras.items()],
        "sinks": {
            "json": "results.jsonl",
            "video": {"folder": "video", "segment_s": 30, "keep": 2},
            "mqtt": {"url": broker.url},
            "serve": {"address": "127.0.0.1:0"},
        },
    }
    (folder / "pipeline.yaml").write_text(json.dumps(pipeline))
    product = stack.enter_context(closing(Product(folder, "run", "pipeline.yaml")))
    for name in cameras:
        product.wait_for(name, "up")
    return cameras, product


def outage(product: Product, name: str, camera: RtspCamera, freeze: bool) -> tuple[float, float]:
    """Seconds until it is marked down, and from its return until it is up."""
    began_s, before = time.monotonic(), product.cameras()
    camera.freeze() if freeze else camera.kill()
    product.wait_for(name, "down")
    down_s = time.monotonic() - began_s
    others = before.keys() - {name}
    until(lambda: all(product.cameras()[at]["processed"] > before[at]["processed"] for at in others))
    began_s = time.monotonic()
    camera.thaw() if freeze else camera.start()
    product.wait_for(name, "up")
    return down_s, time.monotonic() - began_s


def usage(product: Product) -> tuple[float, int, int]:
    """Resident megabytes, threads and descriptors, after a visit to each address of the page."""
    for path in ("metrics", "healthz", *(f"cameras/{number}.jpg" for number in range(4))):
        fetch(f"{product.url}/{path}")
    process = psutil.Process(product.process.pid)
    return process.memory_info().rss / 1e6, process.num_threads(), process.num_fds()


def frame_ages(fps: int = 10, detections: int = 100) -> dict[str, float]:
    """In frame periods, when detection starts, behind a stand-in detector that takes three periods."""
    backend = SerialBackend(takes_s=3.13 / fps)  # not a whole number, so that every phase is met
    with tempfile.TemporaryDirectory() as folder, closing(RtspCamera(folder, numbered, fps)) as camera:
        (feed,) = camera_feeds([camera.start().url])
        with closing(Scheduler(backend, [Lane(feed, Settings())]).results()) as results:
            waits_ms = [result.wait_ms for _, result in itertools.islice(results, detections)]
    starts = zip(backend.batches, backend.starts_s, strict=True)
    ages = [(start_s - camera.sent_s[number_in(frame)]) * fps for (frame,), start_s in starts]
    return {
        "periods_since_arrival_p95": float(np.percentile(waits_ms, 95)) / 1000 * fps,
        "periods_since_sent_p95": float(np.percentile(ages, 95)),
        "periods_since_sent_first_half": statistics.median(ages[: detections // 2]),
        "periods_since_sent_second_half": statistics.median(ages[detections // 2 :]),
    }


def soak(minutes: float, reconnects: int, freezes: bool) -> dict[str, float]:
    with ExitStack() as stack:
        cameras, product = start(stack, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        started_s, times, usages = time.monotonic(), [], []
        for number, (name, camera) in zip(range(reconnects), itertools.cycle(cameras.items())):
            times.append(outage(product, name, camera, freeze=freezes and number % FREEZE_EVERY == 0))
            time.sleep(max(started_s + (number + 1) * minutes * 60 / reconnects - time.monotonic(), 0.5))
            usages.append(usage(product))
            print(number, *(f"{value:.1f}" for value in (*times[-1], *usages[-1])), file=sys.stderr)
        states = product.cameras().values()
        cameras["camera-0"].freeze()
        stopped_s = time.monotonic()
        assert product.stop() == 0, product.log
        stop_s = time.monotonic() - stopped_s
    # The first fifth is the warm-up. The second is compared with the last.
    fifth = max(reconnects // 5, 1)
    early, late = (
        list(map(statistics.median, zip(*part, strict=True)))
        for part in (usages[fifth : 2 * fifth], usages[-fifth:])
    )
    return {
        "minutes": (stopped_s - started_s) / 60,
        "reconnects": sum(state["reconnects"] for state in states),
        "frames": sum(state["processed"] for state in states),
        "down_s": max(down_s for down_s, _ in times),
        "back_s": max(back_s for _, back_s in times),
        "stop_s": stop_s,
        "memory_mb": early[0],
        "memory_growth_percent": 100 * (late[0] / early[0] - 1),
        "threads": early[1],
        "threads_growth": late[1] - early[1],
        "descriptors": early[2],
        "descriptors_growth": late[2] - early[2],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--reconnects", type=int, default=100)
    parser.add_argument("--kills-only", action="store_true", help="no freezes, which take seconds to notice")
    parser.add_argument("--age", action="store_true", help="measure frame age behind a slow detector instead")
    arguments = parser.parse_args()
    figures = (
        frame_ages()
        if arguments.age
        else soak(arguments.minutes, arguments.reconnects, not arguments.kills_only)
    )
    print(json.dumps({name: round(value, 2) for name, value in figures.items()}, indent=2))
    sys.exit(any(figures.get(name, 0) > limit for name, limit in LIMITS.items()))
