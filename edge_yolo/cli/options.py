"""The arguments and flags that several commands share, each declared once.

A command that takes one of the dataclasses, as in `flags: ModelFlags`, gets every field of it as a flag.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

from edge_yolo.core.errors import InputError

if TYPE_CHECKING:
    from edge_yolo.core.spec import Size


class BackendChoice(str, Enum):
    auto = "auto"
    tensorrt = "tensorrt"
    cpu = "cpu"


class PrecisionChoice(str, Enum):
    fp16 = "fp16"
    fp32 = "fp32"
    int8 = "int8"


class PostChoice(str, Enum):
    kernel = "kernel"
    plugin = "plugin"


class ResizeChoice(str, Enum):
    letterbox = "letterbox"
    stretch = "stretch"


ModelArgument = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="An .onnx, an .engine, a Darknet .cfg beside its .weights, hf://owner/repo/file.onnx, or demo.",
    ),
]
DataArgument = Annotated[
    Path, Argument(metavar="DATA", help="A COCO .json, or a YOLO data set: its data.yaml or its folder.")
]
JsonFlag = Annotated[
    str | None, Option("--json", metavar="FILE|-", help="Write JSON to a file, or to stdout.")
]
ImagesFlag = Annotated[
    Path | None, Option(metavar="DIR", help="The images, if they are not in a usual place beside the labels.")
]
NamesFlag = Annotated[
    str | None, Option(metavar="FILE", help="Class names: one a line, a data.yaml, or the word coco or voc.")
]
SpecFlag = Annotated[
    Path | None, Option(metavar="FILE.yaml", help="What the model's file cannot say, or a YOLOv5 model YAML.")
]
ImgszFlag = Annotated[str | None, Option(metavar="N|HxW", help="The network's input size, height first.")]
ResizeFlag = Annotated[ResizeChoice | None, Option(help="How frames are resized. Default: the model's way.")]
BackendFlag = Annotated[BackendChoice | None, Option(help="Default: auto, TensorRT where there is a GPU.")]
PrecisionFlag = Annotated[PrecisionChoice | None, Option(help="Of a TensorRT engine. Default: fp16.")]
PostFlag = Annotated[PostChoice | None, Option(help="Where decode and NMS run on a GPU. Default: kernel.")]
BatchFlag = Annotated[int | None, Option(metavar="N", min=1, help="Frames in one run of the network.")]


def _require_seconds(seconds: float | None) -> float | None:
    if seconds is not None and not 0 < seconds < float("inf"):
        raise BadParameter(f"it is {seconds:g}; it must be a number of seconds above 0.")
    return seconds


DurationFlag = Annotated[
    float | None,
    Option(metavar="SECONDS", callback=_require_seconds, help="Read this much of each video or camera."),
]


@dataclass(frozen=True)
class HintFlags:
    """`keywords()` are those of `gather_hints`."""

    imgsz: ImgszFlag = None
    resize: ResizeFlag = None
    names: NamesFlag = None
    spec: SpecFlag = None

    def keywords(self) -> dict[str, Any]:
        """Only the flags that were given, as plain values."""
        given = {name: value for name, value in asdict(self).items() if value is not None}
        return {name: value.value if isinstance(value, Enum) else value for name, value in given.items()}


@dataclass(frozen=True)
class ThresholdFlags(HintFlags):
    """With the thresholds too, which `build --post plugin` puts into an engine."""

    conf: Annotated[float | None, Option(help="Keep scores above this. Default: 0.25, or the model's.")] = (
        None
    )
    iou: Annotated[float | None, Option(help="The overlap limit of NMS. Default: 0.7, or the model's.")] = (
        None
    )
    max_det: Annotated[int | None, Option(metavar="N", help="Most boxes in a frame. Default: 300.")] = None
    classes: Annotated[str | None, Option(metavar="LIST", help="Keep only these, as in person,2.")] = None
    multi_label: Annotated[
        bool | None, Option("--multi-label/--no-multi-label", help="Let one box have several labels.")
    ] = None
    agnostic: Annotated[bool | None, Option("--agnostic", help="Run NMS across classes.")] = None
    hier: Annotated[float | None, Option(help="YOLO9000's WordTree threshold. Default: 0.5.")] = None

    def keywords(self) -> dict[str, Any]:
        given = super().keywords()
        if self.classes is not None:
            listed = filter(None, map(str.strip, self.classes.split(",")))
            given["classes"] = [int(entry) if entry.isdecimal() else entry for entry in listed]
            if not given["classes"]:
                raise InputError("--classes names no class. List some, as in person,2, or leave it out.")
        return given


@dataclass(frozen=True)
class ModelFlags(ThresholdFlags):
    """For wherever a model runs. `keywords()` are those of `Detector`."""

    fit: Annotated[
        bool | None, Option("--fit/--no-fit", help="Shrink the network's input to the frame's shape.")
    ] = None
    backend: BackendFlag = None
    precision: PrecisionFlag = None
    post: PostFlag = None
    batch: BatchFlag = None
    tile: Annotated[
        int | None, Option(metavar="N", help="Also look in overlapping tiles of N pixels, for small objects.")
    ] = None


def fitted_to_sources(keywords: Mapping[str, Any], sizes: Sequence["Size | None"]) -> dict[str, Any]:
    """Sources known to have one size get one static engine. Any others get an engine for every shape."""
    if keywords.get("fit", True) is True and len(set(sizes)) == 1 and (size := sizes[0]):
        return {**keywords, "fit": f"{size[1]}x{size[0]}"}
    return dict(keywords)
