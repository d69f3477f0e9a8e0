"""edge-yolo demo"""

import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from edge_yolo.cli.options import BackendFlags, ForceFlag
from edge_yolo.cli.output import print_result, printable
from edge_yolo.core.outputs import GrowingOutput, check_outputs, mark_as_ours

if TYPE_CHECKING:
    from edge_yolo.core.detections import Detections
    from edge_yolo.detector import Detector

_FOLDER = Path("edge-yolo-demo")
_CLIP_FRAMES = 90
_SCORED_SEEDS = range(1, 41)  # training used none of these, nor the clip's 0

_REPORT = """\
The built-in model ran on a synthetic conveyor belt, {width}x{height}.

  backend   {backend}
  latency   {median:.1f} ms median, {p95:.1f} ms p95, frame in memory to boxes, over {frames} frames
  accuracy  mAP50 {map50:.3f}, mAP50-95 {map:.3f}, on {scenes} scenes that it was not trained on
  picture   {picture}
  clip      {clip}

Now with your own model and video:

  edge-yolo detect MODEL.onnx VIDEO.mp4 --save out"""


def command(
    flags: BackendFlags,
    out: Annotated[Path, Option(metavar="DIR", help="Where to write demo.jpg and demo.mp4.")] = _FOLDER,
    force: ForceFlag = False,
) -> None:
    """Run the built-in model on the built-in scene, offline."""
    import numpy as np

    from edge_yolo.accuracy.demo_scene import scene_accuracy
    from edge_yolo.detector import Detector
    from edge_yolo.media.scene import SIZE

    (height, width), picture, clip = SIZE, out / "demo.jpg", out / "demo.mp4"
    check_outputs([(picture, "picture"), (clip, "picture")], [], force)
    with Detector("demo", fit=SIZE, **flags.keywords()) as detector:
        map50, map_all = scene_accuracy(detector, _SCORED_SEEDS)  # first, so it is also the warm-up
        found, latencies_ms = _detect_timed(detector)
    _save(found, picture, clip)
    median, p95 = np.percentile(latencies_ms, (50, 95))
    print_result(
        _REPORT.format(
            width=width,
            height=height,
            backend=detector.backend,
            median=median,
            p95=p95,
            frames=len(found),
            map50=map50,
            map=map_all,
            scenes=len(_SCORED_SEEDS),
            picture=printable(str(picture)),
            clip=printable(str(clip)),
        )
    )


def _detect_timed(detector: "Detector") -> tuple[list["Detections"], list[float]]:
    from edge_yolo.media.scene import scene_frames

    found, latencies_ms = [], []
    for frame, _ in scene_frames(count=_CLIP_FRAMES):
        started = time.perf_counter()
        found.append(detector(frame))
        latencies_ms.append(1000 * (time.perf_counter() - started))
    return found, latencies_ms


def _save(found: Sequence["Detections"], picture: Path, clip: Path) -> None:
    """The frames are rendered again here, so that the encoder's threads do not disturb the timing."""
    from edge_yolo.media.images import write_image
    from edge_yolo.media.scene import scene_frames
    from edge_yolo.media.video_writer import VideoWriter

    with closing(GrowingOutput(clip, "picture")), VideoWriter(clip) as video:
        for detections, (frame, _) in zip(found, scene_frames(), strict=False):
            annotated = detections.draw(frame)
            if frame.index == 0:
                write_image(picture, annotated)
                mark_as_ours(picture, "picture")
            video.write(annotated, frame.time_s)
