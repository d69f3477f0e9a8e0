"""edge-yolo build"""

from typing import Annotated

from typer import Argument, Option

from edge_yolo.cli.options import BuildFlags, ForceFlag
from edge_yolo.cli.output import print_result
from edge_yolo.core.errors import InputError


def command(
    model: Annotated[
        str, Argument(metavar="MODEL", help="An .onnx, a Darknet .cfg, hf://owner/repo/file.onnx, or demo.")
    ],
    flags: BuildFlags,
    output: Annotated[
        str | None, Option("--output", "-o", metavar="OUT.engine", help="Default: beside the model.")
    ] = None,
    calib: Annotated[
        str | None, Option(metavar="IMAGES", help="A folder or video to calibrate INT8 on.")
    ] = None,
    check: Annotated[
        str | None, Option(metavar="IMAGES", help="Images to check on. Default: --calib's, or built-in ones.")
    ] = None,
    fit: Annotated[
        str | None, Option(metavar="WxH", help="Build for one frame size. Default: for every shape.")
    ] = None,
    no_fit: Annotated[bool, Option("--no-fit", help="Build for the exported size alone.")] = False,
    onnx_only: Annotated[
        bool, Option("--onnx-only", help="Write the prepared ONNX instead. Needs no TensorRT.")
    ] = False,
    force: ForceFlag = False,
) -> None:
    """Build a TensorRT engine, and check it against the original model."""
    from edge_yolo.building.build import build

    if fit and no_fit:
        raise InputError("--fit and --no-fit contradict each other. Drop one.")
    path = build(
        model,
        output,
        calib=calib,
        check=check,
        fit=not no_fit if fit is None else fit,
        onnx_only=onnx_only,
        force=force,
        **flags.keywords(),
    )
    print_result(str(path))
