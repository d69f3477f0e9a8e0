"""Check two claims about cameras. benchmark_capture.py has a third: where the CPU time goes.

    python scripts/benchmark_cameras.py count yolo11n.onnx CLIP.mp4 --pace 10 --seconds 300
    python scripts/benchmark_cameras.py skipping yolo11n.onnx CLIP.avi TRUTH.csv --fps 2

`count` asks `profile --cameras auto`, and then gives `run` that many RTSP cameras from mediamtx, and half as
many again. It needs what the server tests need. `skipping` times `detect --track --fps` beside Ultralytics'
`track`, and scores both. It needs what compare_trackers.py needs, and its form of TRUTH.csv.
"""

import argparse
import itertools
import json
import math
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import av
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from edge_yolo.media.encoding.codec import TICKS_PER_SECOND, TIME_BASE
from edge_yolo.media.sources import Source
from edge_yolo.profiling.clip import Clip
from tests.servers import PATIENCE_S, Product, RtspCamera, Server, until

EDGE_YOLO = [sys.executable, "-m", "edge_yolo"]
SETTLE_S = 3


def publish(clip, fps, url, started):
    """Packets that are already encoded, round and round, from a random moment."""
    with av.open(url, "w", "rtsp", container_options={"rtsp_transport": "tcp"}) as output:
        stream = output.add_mux_stream(clip.codec, height=clip.size[0], width=clip.size[1])
        first = random.choice([at for at, picture in enumerate(clip.pictures) if picture.key])
        began_s = time.monotonic() + random.random() / fps
        for number, picture in enumerate(itertools.islice(itertools.cycle(clip.pictures), first, None)):
            time.sleep(max(began_s + number / fps - time.monotonic(), 0))
            packet = av.Packet(picture.content)
            packet.stream, packet.time_base, packet.is_keyframe = stream, TIME_BASE, picture.key
            packet.dts, packet.pts = (
                round((number + at) * TICKS_PER_SECOND / fps) for at in (0, picture.delay)
            )
            output.mux(packet)
            if not number:
                started.release()


def publish_all(clip, fps, urls, started):
    for url in urls:
        threading.Thread(target=publish, args=(clip, fps, url, started)).start()
    threading.Event().wait()


@contextmanager
def published(video, fps, count, folder):
    """The URLs of `count` cameras that show `video`, from one mediamtx and one publishing process."""
    server = RtspCamera(folder, None)
    urls, settings = [f"{server.url}{number}" for number in range(count)], Path(server.command[1])
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"paths": {"all_others": {}}}))
    spawning = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        Server.start(stack.enter_context(closing(server)))  # mediamtx alone
        clip, started = Clip.read(Source(video, "video")), spawning.Semaphore(0)
        publisher = spawning.Process(target=publish_all, args=(clip, fps, urls, started))
        publisher.start()
        stack.callback(publisher.kill)
        assert all(started.acquire(timeout=PATIENCE_S) for _ in urls), "a camera did not start"
        yield urls


def dropped_under_run(arguments, cameras, seconds, folder):
    """The share of the frames sent that gave no line, from when every camera had been up for a moment."""
    results = Path(folder, f"{cameras}.jsonl")
    with published(arguments.clip, arguments.pace, cameras, folder) as urls:
        keys = {
            "version": 1,
            "model": str(model.absolute()) if (model := Path(arguments.model)).exists() else arguments.model,
            "track": True,
            "cameras": [{"name": f"camera {number}", "source": url} for number, url in enumerate(urls)],
            "sinks": {"json": results.name},
        }
        Path(folder, "pipeline.yaml").write_text(json.dumps(keys))
        with closing(Product(folder, "run", "pipeline.yaml")) as run:
            until(lambda: run.log.count(" is up") >= cameras, lambda: f"Every camera, after {run.log!r},")
            start_s = time.time() + SETTLE_S
            time.sleep(SETTLE_S + seconds + 1)
            run.stop()
    with results.open() as lines:
        used = sum(0 <= json.loads(line)["timestamp"] - start_s < seconds for line in lines)
    return max(1 - used / (cameras * arguments.pace * seconds), 0)


def count(arguments, folder):
    if not (cameras := arguments.cameras):
        began_s, figures = time.monotonic(), Path(folder, "profile.json")
        flags = ["--cameras", "auto", "--pace", str(arguments.pace), "--json", figures]
        subprocess.run([*EDGE_YOLO, "profile", arguments.model, arguments.clip, *flags], check=True)
        cameras = json.loads(figures.read_text())["cameras"]
        print(f"\n--cameras auto gave {cameras}, in {time.monotonic() - began_s:.0f} s.\n")
    print("| Cameras under run | Seconds | Dropped |\n|---|---|---|", flush=True)
    for number, seconds in (
        (cameras, arguments.seconds),
        (math.ceil(1.5 * cameras), arguments.overload_seconds),
    ):
        if number:
            share = dropped_under_run(arguments, number, seconds, folder)
            print(f"| {number} | {seconds:g} | {share:.2%} |", flush=True)


def our_tracks(arguments, folder):
    """The first run fills the cache, as Ultralytics' start-up is left out too. The median of three counts."""
    results, times_s = Path(folder, "tracks.jsonl"), []
    command = [*EDGE_YOLO, "detect", arguments.model, arguments.clip, "--track", "--fps", str(arguments.fps)]
    for more in (["--duration", "1"], [], [], []):
        began_s = time.perf_counter()
        subprocess.run([*command, "--json", results, *more], check=True, capture_output=True)
        times_s.append(time.perf_counter() - began_s)
    lines, found = [json.loads(line) for line in results.read_text().splitlines()], {}
    for line in lines:
        people = [at for at in line["detections"] if at["class_id"] == 0 and at["tracker_id"] > 0]
        found[line["frame"]] = np.reshape([[at["tracker_id"], *at["xyxy"]] for at in people], (-1, 5))
    return float(np.median(times_s[1:])), found, (lines[0]["height"], lines[0]["width"])


def peer_tracks(arguments, tracker, stride):
    from ultralytics import YOLO

    model, found = YOLO(arguments.peer_model or arguments.model, task="detect"), {}
    keywords = {"device": "cpu", "verbose": False} | (
        {} if tracker == "default" else {"tracker": f"{tracker}.yaml"}
    )
    results = model.track(arguments.clip, stream=True, vid_stride=stride, **keywords)
    for number, result in enumerate(results, 1):
        if number == 1:  # its start-up ends with its first result
            began_s = time.perf_counter()
        rows = np.asarray(result.boxes.data) if result.boxes.is_track else np.zeros((0, 7))
        found[number * stride - 1] = rows[rows[:, 6] == 0][:, [4, 0, 1, 2, 3]]
    return time.perf_counter() - began_s, found


def skipping(arguments, folder):
    from scripts.compare_trackers import by_frame, scored

    os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false"}
    truth, (ours_s, ours, size) = by_frame(arguments.truth), our_tracks(arguments, folder)

    def row(name, seconds, found):
        idf1, switches, wrong = scored({at: found[at] for at in found if at < len(truth)}, truth, size)
        speed = f"{len(found)} | {seconds:.2f} | {seconds / ours_s:.1f}"
        print(f"| {name} | {speed} | {idf1:.3f} | {switches:.0f} | {wrong:.1%} |", flush=True)

    print(
        "| | Frames used | Seconds | Times edge-yolo's | IDF1 | Id switches | Counting error |\n"
        + "|---" * 7
        + "|"
    )
    row(f"edge-yolo --fps {arguments.fps:g}, start to exit", ours_s, ours)
    ((stride, _),) = Counter(np.diff(list(ours)).tolist()).most_common(1)
    for tracker, every in itertools.product(arguments.trackers, (1, stride)):
        row(
            f"Ultralytics, {tracker}, 1 frame in {every}, after start-up",
            *peer_tracks(arguments, tracker, every),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    counting, racing = (commands.add_parser(work.__name__) for work in (count, skipping))
    for command, work in ((counting, count), (racing, skipping)):
        command.set_defaults(work=work)
        command.add_argument("model")
        command.add_argument("clip")
    counting.add_argument("--pace", type=float, default=10)
    counting.add_argument("--seconds", type=float, default=300)
    counting.add_argument("--overload-seconds", type=float, default=30, help="with half as many again")
    counting.add_argument("--cameras", type=int, help="in place of asking profile")
    racing.add_argument("truth")
    racing.add_argument("--fps", type=float, default=2)
    racing.add_argument("--trackers", nargs="+", default=["default", "bytetrack"])
    racing.add_argument("--peer-model", help="such as a .pt file. Default: MODEL")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        arguments.work(arguments, folder)


if __name__ == "__main__":
    main()
