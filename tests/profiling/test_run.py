"""What is measured, and on which path. No test here depends on how long anything takes."""

import itertools
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import cv2
import numpy as np
import pynvml
import pytest

import edge_yolo
from edge_yolo import Detector, InputError
from edge_yolo.backends.cpu.backend import CpuBackend
from edge_yolo.core.tracing import Recorder, listening
from edge_yolo.profiling import summary
from edge_yolo.profiling.figures import Times
from edge_yolo.streaming.camera_feed import DemoCapture
from tests.backends.backends import assert_same, picture, small_model_path
from tests.clips import save_clip
from tests.exports import save_export
from tests.task_exports import save_task_export

CPU = ["queue", "letterbox", "network", "box_decode", "nms", "rescale", "total"]
GPU = ["queue", "upload", "letterbox", "network", "box_decode", "nms", "download", "total"]


def on_cpu(sources=None, model=None, **keywords):
    sources = picture() if sources is None else sources
    return edge_yolo.profile(
        model or small_model_path(), sources, **{"frames": 4, "backend": "cpu"} | keywords
    )


@pytest.fixture
def on_gpu(simulated_gpu, monkeypatch):
    def no_library():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", no_library)
    return lambda *given, **keywords: on_cpu(*given, backend="tensorrt", precision="fp32", **keywords)


def assert_in_turn(timing):
    """One stage after another, all within the total."""
    total, *parts = timing.spans
    parts.sort(key=lambda span: span.start_s)
    assert total.start_s <= parts[0].start_s and parts[-1].end_s <= total.end_s
    assert all(span.end_s <= following.start_s for span, following in itertools.pairwise(parts))


def test_percentiles_are_by_nearest_rank():
    assert Times.of(np.random.default_rng(0).permutation(200) + 1.0) == Times(100, 190, 198, 200)
    assert Times.of([1.0, 50.0]) == Times(1, 50, 50, 50)


def test_flat_out_no_frame_is_read_before_the_last_is_done(tmp_path):
    clip = save_clip(tmp_path / "clip.mp4", picture().planes[0], [0, 100, 200])
    result = on_cpu(clip, frames=7)
    assert list(result.stages) == ["decode", *CPU]
    totals = [timing.spans[0] for timing in result.untraced]
    assert len(totals) == 7
    assert all(first.end_s <= second.start_s for first, second in itertools.pairwise(totals))
    assert (result.figures.captured, result.figures.dropped, result.figures.frame_size) == (7, 0, "160x120")
    for timing in result.untraced:
        assert_in_turn(timing)


def test_throughput_overlaps_frames_and_latency_does_not(monkeypatch):
    ways = []
    for real in (CpuBackend.detect, CpuBackend.submit):

        def noted(*arguments, real=real):
            ways.append(real.__name__)
            return real(*arguments)

        monkeypatch.setattr(CpuBackend, real.__name__, noted)
    on_cpu()
    assert [way for way, _ in itertools.groupby(ways)] == ["detect", "submit"]


def test_a_paced_recording_drops_what_the_detector_misses(monkeypatch):
    real = CpuBackend._run
    monkeypatch.setattr(CpuBackend, "_run", lambda *a, **k: time.sleep(0.02) or real(*a, **k))
    figures = on_cpu(pace=500).figures
    assert figures.dropped > 0 and figures.captured == figures.dropped + 4
    assert figures.pace == "500 frames a second"
    assert "frames were dropped" in " ".join(figures.advice)


def test_a_recording_is_played_no_faster_than_its_own_rate(tmp_path):
    clip = save_clip(tmp_path / "clip.mkv", picture().planes[0], [0, 50, 100, 150])
    started_s = time.monotonic()
    result = on_cpu(clip, pace="source")
    # The 12th frame, counting the warm-up, is due 11 periods after the first, one of which is a guess.
    assert result.untraced[-1].spans[0].end_s - started_s > 10 * 0.05
    assert result.figures.pace == "the source's own"


def test_cameras_run_at_their_own_pace_and_are_let_go():
    result = on_cpu(["demo://live?size=160x120&fps=100"] * 2, frames=8)
    assert list(result.stages) == CPU
    assert {timing.source for timing in result.untraced} <= {"demo://live", "demo://live (2)"}
    assert result.figures.sources == ["demo://live", "demo://live (2)"]
    for thread in threading.enumerate():
        if thread.name.startswith("edge-yolo"):
            thread.join(10)
            assert not thread.is_alive()


def test_a_camera_that_goes_down_is_an_error(monkeypatch):
    monkeypatch.setattr(DemoCapture, "frames", lambda *_: (picture() for _ in range(2)))
    with pytest.raises(InputError, match=r"demo://live: the stream ended. .* every camera up"):
        on_cpu("demo://live")


def test_a_network_cameras_decoding_is_timed():
    jpeg = cv2.imencode(".jpg", picture().planes[0])[1].tobytes()

    class Mjpeg(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace;boundary=x\r\n\r\n")
            part = b"--x\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n" % (len(jpeg), jpeg)
            with suppress(OSError):
                while self.wfile.write(part):
                    time.sleep(0.01)

    with HTTPServer(("127.0.0.1", 0), Mjpeg) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        result = on_cpu(f"http://me:hunter2@127.0.0.1:{server.server_port}/")
    assert list(result.stages) == ["decode", *CPU]
    assert "hunter2" not in f"{result.to_dict()} {result.to_trace()} {result.to_html()}"


def test_a_stage_that_the_model_lacks_is_left_out(on_gpu, tmp_path):
    model = save_export(tmp_path / "free.onnx", "yolo26", ending="top_k", size=(160, 160))
    assert list(on_cpu(model=model).stages) == [stage for stage in CPU if stage != "nms"]
    assert list(on_gpu(model=model, frames=1).stages) == [stage for stage in GPU if stage != "nms"]


def test_tiles_are_heard_on_the_workers_threads():
    result = on_cpu(picture(160, 280), tile=160)
    assert list(result.stages) == [*CPU[:-1], "merge", "total"]
    assert [span.stage for span in result.traced[0].spans].count("letterbox") == 3
    assert "larger --tile" in " ".join(result.figures.advice)


def test_layers_are_the_networks_nodes():
    layers = on_cpu().figures.layers
    assert any("Conv" in layer.name.split()[0] for layer in layers)
    assert sum(layer.p50_ms for layer in layers) > 0


@pytest.mark.parametrize(
    "keywords", [{"frames": 0}, {"frames": 2.5}, {"pace": 0}, {"pace": "fast"}, {"budget_p99": float("nan")}]
)
def test_bad_numbers_are_refused(keywords):
    with pytest.raises(InputError, match="it must be"):
        on_cpu(**keywords)


def test_gpu_stages_come_from_events_in_a_second_graph(on_gpu, simulated_gpu, caplog):
    controls, launches = simulated_gpu.controls, []
    handles = controls.live_handles
    result = on_gpu(
        on_progress=lambda done, total: launches.append((controls.graph_launches, controls.captures))
    )
    assert list(result.stages) == GPU
    # Every timed frame, untraced and then traced, is one launch of a graph that was captured beforehand.
    for timed in (launches[:4], launches[4:8]):
        assert np.diff(timed, axis=0).tolist() == [[1, 0]] * 3
    assert launches[4][1] - launches[3][1] == 3
    assert {span.stage for timing in result.untraced for span in timing.spans} == {"total", "queue"}
    for timing in result.traced:
        on_device = [span for span in timing.spans if span.track.startswith("GPU")]
        assert [span.stage for span in on_device] == GPU[1:6]
        assert all(a.start_s < a.end_s <= b.start_s for a, b in itertools.pairwise(on_device))
    assert [layer.p50_ms for layer in result.figures.layers] == list(range(1, len(result.figures.layers) + 1))
    assert result.figures.layers and result.figures.hardware is None
    assert "Power and clocks are not measured" in caplog.text
    assert controls.live_handles == handles


@pytest.mark.parametrize("kind", ["pose8", "seg8"])
def test_keypoints_and_masks_are_a_stage(on_gpu, kind, tmp_path):
    model = save_task_export(tmp_path / "model.onnx", kind)
    for run, stages in ((on_cpu, CPU), (on_gpu, GPU)):
        assert list(run(model=model, frames=1).stages) == [*stages[:-2], "extras", *stages[-2:]]


def test_gpu_tiles(on_gpu):
    assert list(on_gpu(picture(160, 280), tile=160, frames=1).stages) == [*GPU[:-1], "merge", "total"]


@pytest.mark.parametrize("graphs", [True, False])
def test_listening_changes_no_result_and_a_device_frame_has_no_upload(simulated_gpu, monkeypatch, graphs):
    monkeypatch.setattr(simulated_gpu.tensorrt.ICudaEngine, "_capturable", graphs)
    with Detector(small_model_path(), backend="tensorrt", precision="fp32") as detector:
        frame, recorder = picture().to_gpu(), Recorder()
        expected, token = detector(frame), listening.set(recorder)
        try:
            found = detector(frame)
        finally:
            listening.reset(token)
        detector.runtime.time_layers(frame, detector.settings, 1)
        for result in (found, detector(frame), detector(frame)):
            assert_same(result, expected, box_px=0, score=0)
        assert detector.runtime.uses_graphs == graphs
    assert len(expected)
    assert sorted(span.stage for span in recorder.spans) == sorted(GPU[2:7])


def test_each_paced_video_is_a_camera_and_the_images_are_one_more(tmp_path, monkeypatch):
    real = CpuBackend._run
    monkeypatch.setattr(CpuBackend, "_run", lambda *a, **k: time.sleep(0.01) or real(*a, **k))
    clips = [save_clip(tmp_path / f"{n}.mp4", picture().planes[0], range(0, 6000, 100)) for n in range(4)]
    for name in ("a.png", "b.png"):
        cv2.imwrite(str(tmp_path / name), picture().planes[0])
    (tmp_path / "bad.mp4").write_text("no video")
    errors = []
    result = on_cpu(tmp_path, pace=50, frames=20, budget_p99=1e9, on_error=errors.append)
    # Five cameras offer 250 frames a second to a detector that can take 100 at most.
    assert {timing.source for timing in result.untraced} > set(map(str, clips))
    assert (result.figures.camera_count, len(errors)) == (5, 1)
    assert result.figures.dropped > 0
    assert "only by the frames that were not dropped" in summary.verdict(result.figures)[0]
