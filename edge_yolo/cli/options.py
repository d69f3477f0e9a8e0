"""The arguments and flags that several commands share.

A command with a parameter such as `flags: ModelFlags` gets a flag for each of that class's options.
"""

from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any, ClassVar

from typer import Argument, BadParameter, Option

from edge_yolo.core.options import HINTS, OPTIONS, THRESHOLDS, Options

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
ForceFlag = Annotated[
    bool, Option("--force", help="Let an output replace a file that edge-yolo did not write.")
]
ImagesFlag = Annotated[
    Path | None, Option(metavar="DIR", help="The images, if they are not in a usual place beside the labels.")
]


def _require_seconds(seconds: float | None) -> float | None:
    if seconds is not None and not 0 < seconds < float("inf"):
        raise BadParameter(f"it is {seconds:g}; it must be a number of seconds above 0.")
    return seconds


DurationFlag = Annotated[
    float | None,
    Option(metavar="SECONDS", callback=_require_seconds, help="Read this much of each video or camera."),
]


class Flags:
    keys: ClassVar[tuple[str, ...]]

    def __init__(self, **values: object) -> None:
        self._given = {key: value for key, value in values.items() if value is not None}
        self.options = Options.parse(self._given)
        self.names, self.spec = self.options.names, self.options.spec

    @classmethod
    def parameters(cls) -> list[Parameter]:
        return [
            Parameter(key, Parameter.KEYWORD_ONLY, default=None, annotation=_flag(key)) for key in cls.keys
        ]

    def keywords(self) -> dict[str, Any]:
        """The flags that were given."""
        return dict(self._given)


def _flag(key: str) -> object:
    option, word = OPTIONS[key], key.replace("_", "-")
    if option.kind.metavar is None:
        return Annotated[bool | None, Option(f"--{word}/--no-{word}", help=option.help)]
    return Annotated[str | None, Option(f"--{word}", metavar=option.kind.metavar, help=option.help)]


class BackendFlags(Flags):
    keys = ("backend",)


class SizeFlags(Flags):
    keys = ("imgsz", "resize", "spec")


class HintFlags(Flags):
    keys = HINTS


class BuildFlags(Flags):
    keys = ("precision", "batch", "post", *HINTS, *THRESHOLDS)


class ModelFlags(Flags):
    keys = tuple(OPTIONS)
