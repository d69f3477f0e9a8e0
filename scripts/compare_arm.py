"""Print the tables in docs/testing.md: what Arm's arithmetic does to the self-check's figures.

Run it on x86 from the checkout, after scripts/test_arm_setup.sh: python -m scripts.compare_arm --help
"""

import tempfile
from pathlib import Path
from typing import Annotated

import cv2
import numpy as np
import typer

import edge_yolo
from edge_yolo.backends.gpu.engine.shape_profile import Profile
from edge_yolo.building.check.compare import changed_share, compare, faults_in, floor_for
from edge_yolo.building.check.observe import observe_onnx
from edge_yolo.core.frame import Frame
from edge_yolo.core.options import Options
from edge_yolo.models.layouts.hints import gather_hints
from edge_yolo.models.model import Model
from edge_yolo.models.prepare import prepare
from edge_yolo.ops.geometry import place
from tests.arm import on_arm

app = typer.Typer(add_completion=False)
Photos = Annotated[Path, typer.Argument(help="A folder of JPEG photos.")]
FIGURES = "Boxes | Lost and new | Score shift | Overlap | Raw head error | Check"


@app.command()
def fp16(photos: Photos, models: list[Path], count: int = 8, imgsz: int = 160) -> None:
    """Each model's FP16 graph, on x86 and in Arm's real FP16, against its FP32 graph on x86."""
    frames = [Frame.from_array(photo) for photo in _read(photos, count)]
    _heading(f"Model | CPU | {FIGURES}")
    for path in models:
        with tempfile.TemporaryDirectory() as folder:
            half = prepare(
                edge_yolo.build(path, folder, onnx_only=True, imgsz=imgsz), gather_hints(Options())
            ).model()
        check = _Check(prepare(path, gather_hints(Options.parse({"imgsz": imgsz}))).model(), frames)
        call = (half.to_bytes(), half.spec, check.profile, frames, check.floor)
        print(f"| {path.stem} | x86 | {check.figures(observe_onnx(*call))} |")
        print(f"| {path.stem} | Arm | {check.figures(on_arm(observe_onnx, [call])[0])} |", flush=True)


@app.command()
def resize(photos: Photos, model: Path, count: int = 8) -> None:
    """Arm's OpenCV against x86's, which the letterbox kernel equals. The FP32 network runs on x86."""
    network = prepare(model, gather_hints(Options())).model()
    spec, pictures = network.spec.input, _read(photos, count)
    sizes = [(720, 1280), (1080, 1920), (1520, 2688), (288, 352)]
    pictures = [cv2.resize(photo, sizes[index % len(sizes)][::-1]) for index, photo in enumerate(pictures)]
    _heading(f"Frames | Most levels | Mean levels | {FIGURES}")
    for pixel_format in ("bgr", "bgrx", "nv12", "i420"):
        placed = [
            (_frame(photo, pixel_format), place(spec, photo.shape[:2], spec.size)) for photo in pictures
        ]
        calls = [(frame, (at.height, at.width)) for frame, at in placed]
        ours, theirs = [Frame.bgr(*call) for call in calls], on_arm(Frame.bgr, calls)
        gaps = np.concatenate([cv2.absdiff(*pair) for pair in zip(ours, theirs, strict=True)], axis=None)
        check = _Check(network, list(map(Frame.from_array, ours)))
        figures = check.figures(check.run(list(map(Frame.from_array, theirs)), check.floor))
        print(f"| {pixel_format} | {gaps.max()} | {gaps.mean():.2f} | {figures} |", flush=True)


class _Check:
    def __init__(self, model: Model, frames: list[Frame]) -> None:
        self._model, self._conf = model, model.spec.defaults.conf
        self.profile = Profile.choose(model.spec.input, True, 1)
        self._expected = self.run(frames, 0.0)
        self.floor = floor_for(self._expected, self._conf)

    def run(self, frames: list[Frame], floor: float) -> list:
        return observe_onnx(self._model.to_bytes(), self._model.spec, self.profile, frames, floor)

    def figures(self, seen: list) -> str:
        report = compare(self._expected, seen, self._conf, "onnx")
        verdict = "; ".join(faults_in(report, "fp16")) or "passes"
        return (
            f"{report.matched} | {changed_share(report):.0%} | {report.score_shift:.4f} | "
            f"{report.overlap:.3f} | {report.head_error:.1%} | {verdict}"
        )


def _read(photos: Path, count: int) -> list[np.ndarray]:
    return [cv2.imread(str(path)) for path in sorted(photos.glob("*.jpg"))[:count]]


def _frame(photo: np.ndarray, pixel_format: str) -> Frame:
    height, width = photo.shape[:2]
    packed = cv2.cvtColor(photo, cv2.COLOR_BGR2YUV_I420)
    luma, (u, v) = packed[:height], packed[height:].reshape(2, height // 2, width // 2)
    planes = {
        "bgr": (photo,),
        "bgrx": (cv2.cvtColor(photo, cv2.COLOR_BGR2BGRA),),
        "nv12": (luma, np.dstack([u, v])),
        "i420": (luma, u, v),
    }
    return Frame(planes[pixel_format], pixel_format)


def _heading(columns: str) -> None:
    print(f"| {columns} |\n{'|---' * (columns.count('|') + 1)}|")


if __name__ == "__main__":
    app()
