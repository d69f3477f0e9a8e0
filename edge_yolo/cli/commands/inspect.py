"""edge-yolo inspect"""

from pathlib import Path
from typing import Annotated

from typer import Option

from edge_yolo.cli.options import HintFlags, ModelArgument
from edge_yolo.cli.output import json_text, print_result


def command(
    model: ModelArgument,
    flags: HintFlags,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show what a model is, and the evidence.

    The output is a spec: save it, edit it and pass it to --spec. MODEL may also be a YOLOv5 model YAML.
    """
    from edge_yolo.inspection import describe, describe_as_yaml
    from edge_yolo.models.layouts.hints import gather_hints
    from edge_yolo.models.layouts.v5_yaml import read_architecture

    hints = gather_hints(flags.options)
    if Path(model).suffix.lower() in (".yaml", ".yml"):
        architecture, size = read_architecture(model), hints.imgsz or (640, 640)
        document, text = architecture.as_document(size), architecture.describe(size)
    else:
        document = describe(model, hints)
        text = describe_as_yaml(document)
    print_result(json_text(document) if as_json else text)
