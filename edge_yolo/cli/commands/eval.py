"""edge-yolo eval"""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from edge_yolo.cli.options import DataArgument, ForceFlag, ImagesFlag, JsonFlag, ModelArgument, ModelFlags
from edge_yolo.cli.output import (
    Failures,
    json_text,
    printable,
    progress_bar,
    stdout_unless_taken,
    write_reports,
)
from edge_yolo.core.outputs import check_outputs


def command(
    model: ModelArgument,
    data: DataArgument,
    flags: ModelFlags,
    images: ImagesFlag = None,
    split: Annotated[str | None, Option(metavar="NAME", help="Of a YOLO data set. Default: val.")] = None,
    json: JsonFlag = None,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Write a report with curves and the worst images.")
    ] = None,
    loss: Annotated[bool, Option("--loss", help="Also give a YOLOv1 model's training loss.")] = False,
    force: ForceFlag = False,
) -> None:
    """Measure COCO mAP on labelled images.

    Here the defaults are --conf 0.001, --multi-label and --no-fit, as in the trainers' own validation.
    """
    from edge_yolo.accuracy.evaluate import evaluate
    from edge_yolo.datasets.reader import read_dataset
    from edge_yolo.models.references import model_inputs

    failures = Failures()
    dataset = read_dataset(data, images, split, on_error=failures)
    check_outputs(
        [(path, "report") for path in (json, html)],
        [*model_inputs(model, flags.names, flags.spec), *dataset.label_files, *dataset.paths],
        force,
    )
    with progress_bar("images") as report:
        evaluation = evaluate(
            model, dataset, loss=loss, on_error=failures, on_progress=report, **flags.keywords()
        )
    figures = evaluation.to_dict()
    table = "\n".join([*_class_table(figures["per_class"]), "", *_summary(figures)])
    write_reports(
        (stdout_unless_taken(json), lambda: table),
        (json, lambda: json_text(figures)),
        (html, evaluation.to_html),
    )
    failures.exit_if_any()


def _class_table(classes: list[dict[str, Any]]) -> list[str]:
    from rich.cells import cell_len, set_cell_size

    names = ["class", *(printable(result["name"]) for result in classes)]
    columns = {
        "ap": "AP50-95",
        "ap50": "AP50",
        "precision": "precision",
        "recall": "recall",
        "best_conf": "best conf",
    }
    rows = [f"{'labels':>8}" + "".join(f"{title:>11}" for title in columns.values())]
    rows += [
        f"{result['labels']:8}" + "".join(f"{result[key]:11.3f}" for key in columns) for result in classes
    ]
    width = max(map(cell_len, names))
    return [set_cell_size(name, width) + row for name, row in zip(names, rows, strict=True)]


def _summary(figures: dict[str, Any]) -> list[str]:
    lines = [
        "mAP50-95 {map:.4f}, mAP50 {map50:.4f}, mAP75 {map75:.4f} on {images} images with {labels} labels",
        "best threshold: --conf {best_conf:.3g}, "
        "with precision {precision:.3f}, recall {recall:.3f} and F1 {f1:.3f}",
    ]
    for kind in ("mask", "keypoint"):
        if f"{kind}_map" in figures:
            maps = (figures[f"{kind}_map{at}"] for at in ("", 50, 75))
            lines.insert(1, "{} mAP50-95 {:.4f}, mAP50 {:.4f}, mAP75 {:.4f}".format(kind, *maps))
    if not figures["f1"]:
        lines[-1] = "best threshold: none, since no detection is right"
    lines = [line.format(**figures) for line in lines]
    if "loss" in figures:
        lines.append(
            "YOLOv1 loss per image: " + ", ".join(f"{k} {v:.4f}" for k, v in figures["loss"].items())
        )
    return [*lines, *map(printable, figures["caveats"])]
