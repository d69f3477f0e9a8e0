"""edge-yolo anchors"""

from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from edge_yolo.cli.options import DataArgument, ForceFlag, ImagesFlag, JsonFlag, SizeFlags
from edge_yolo.cli.output import Failures, json_text, stdout_unless_taken, write_reports
from edge_yolo.core.errors import InputError
from edge_yolo.core.options import Options
from edge_yolo.core.outputs import check_outputs

_REGION_STRIDE = 32


def command(
    data: DataArgument,
    flags: SizeFlags,
    k: Annotated[
        int | None, Option("-k", metavar="N", min=1, max=100, help="How many. Default: 9, or the model's.")
    ] = None,
    model: Annotated[
        str | None,
        Option("--model", metavar="MODEL", help="Compare with its anchors. A .cfg or a YOLOv5 YAML will do."),
    ] = None,
    images: ImagesFlag = None,
    split: Annotated[str | None, Option(metavar="NAME", help="Of a YOLO data set. Default: train.")] = None,
    seed: Annotated[int, Option(metavar="N", min=0, help="The same seed gives the same anchors.")] = 0,
    json: JsonFlag = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE.png", help="Draw the box sizes and the anchors.")
    ] = None,
    force: ForceFlag = False,
) -> None:
    """Find anchor sizes for a data set, by k-means with the distance 1 - IoU.

    Sizes are in pixels of the network's input: 640x640, unless --imgsz or --model says otherwise.
    """
    from edge_yolo.datasets.anchors import fit_anchors, model_anchors, plot_anchors
    from edge_yolo.datasets.reader import read_dataset
    from edge_yolo.media.images import encode_image
    from edge_yolo.models.layouts.hints import gather_hints
    from edge_yolo.models.references import model_inputs

    spec = flags.options.spec
    if plot is not None and plot.suffix.lower() != ".png":
        raise InputError(f"{plot}: the plot is a PNG, so its name must end in .png.")
    if spec and not model:
        raise InputError(
            f"--spec describes the model of --model. To compare with {spec}, pass it to --model."
        )
    own = model_anchors(model, gather_hints(Options(spec=spec))) if model else None
    hints = gather_hints(Options(imgsz=flags.options.imgsz, resize=flags.options.resize))
    failures = Failures()
    dataset = read_dataset(data, images, split, usual_split="train", on_error=failures)
    inputs = model_inputs(model, spec=spec) if model else []
    check_outputs(
        [(path, "report") for path in (json, plot)], [*inputs, *dataset.label_files, *dataset.paths], force
    )
    result = fit_anchors(dataset, k, hints, own, seed)
    write_reports(
        (json, lambda: json_text(result.to_dict())),
        (plot, lambda: encode_image(plot_anchors(result), ".png")),
        (stdout_unless_taken(json), lambda: _text(result.to_dict(), result.per_level)),
    )
    failures.exit_if_any()


def _text(figures: dict[str, Any], per_level: list[int]) -> str:
    anchors = figures["anchors"]
    fits = [("k-means", figures)] + ([("model", figures["model"])] if "model" in figures else [])
    remaining = iter(anchors)
    lines = [
        "{:,} boxes at {}x{}".format(figures["boxes"], *figures["imgsz"]),
        "          mean IoU  best possible recall",
        *(f"{name:8}{fit['mean_iou']:10.4f}{fit['best_possible_recall']:22.4f}" for name, fit in fits),
        "",
        "# YOLOv5 or YOLOv7 YAML",
        "anchors:",
        *(f"  - [{_listed(list(islice(remaining, count)))}]" for count in per_level),
        "",
        "# Darknet cfg, each [yolo]",
        f"anchors = {_listed(anchors)}",
        f"num = {len(anchors)}",
    ]
    if len(per_level) == 1:
        lines += [
            "",
            "# Darknet cfg, [region]: in cells",
            f"anchors = {_listed(anchors, _REGION_STRIDE)}",
            f"num = {len(anchors)}",
        ]
    return "\n".join(lines)


def _listed(anchors: list[list[int]], unit: int = 1) -> str:
    return ", ".join(f"{width / unit:g},{height / unit:g}" for width, height in anchors)
