"""edge-yolo convert"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from edge_yolo.cli.options import ForceFlag, HintFlags
from edge_yolo.cli.output import print_result, printable
from edge_yolo.core.errors import InputError
from edge_yolo.core.outputs import check_outputs, write_output


def command(
    cfg: Annotated[Path, Argument(metavar="CFG", help="A Darknet .cfg, from YOLOv1 to YOLOv4.")],
    weights: Annotated[Path, Argument(metavar="WEIGHTS", help="Its .weights file.")],
    output: Annotated[Path, Option("--output", "-o", metavar="OUT.onnx", help="The ONNX file to write.")],
    flags: HintFlags,
    tree_map: Annotated[
        Path | None, Option(metavar="FILE", help="YOLO9000: score only these nodes, as in coco9k.map.")
    ] = None,
    force: ForceFlag = False,
) -> None:
    """Turn a Darknet model into a self-describing ONNX file."""
    from edge_yolo.models.darknet.convert import convert
    from edge_yolo.models.layouts.hints import gather_hints
    from edge_yolo.models.prepare import announce
    from edge_yolo.models.references import model_inputs

    if output.suffix.lower() != ".onnx":
        raise InputError(f"{output}: the output is ONNX, so its name must end in .onnx.")
    if cfg.suffix.lower() == ".weights":
        raise InputError(f"{cfg}: give the .cfg first, and the .weights second.")
    check_outputs(
        [(output, "model")], [weights, tree_map, *model_inputs(cfg, flags.names, flags.spec)], force
    )
    model = convert(cfg, weights, gather_hints(flags.options), tree_map)
    write_output(output, model.to_bytes(), "model")
    spec = model.spec
    announce(spec)
    sizes = f"or any multiple of {spec.input.multiple}" if spec.input.multiple else "only"
    print_result(
        f"{printable(str(output))}: {spec.family}, {spec.head.label_count} classes, "
        f"input {spec.input.height}x{spec.input.width} {sizes}, {spec.input.resize}"
    )
