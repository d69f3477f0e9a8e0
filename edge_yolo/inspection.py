"""What `inspect` prints: a model's facts, in the form that --spec reads back."""

from pathlib import Path
from typing import Any

import yaml

from edge_yolo.backends.gpu.engine.manifest import Manifest
from edge_yolo.building.engine_files import EngineFile
from edge_yolo.core.files import PathLike
from edge_yolo.core.head import HeadSpec
from edge_yolo.core.spec import ModelSpec
from edge_yolo.models.layouts.hints import SPEC_FILE_VERSION, Hints
from edge_yolo.models.prepare import prepare
from edge_yolo.models.references import names_an_engine


def describe(reference: PathLike, hints: Hints) -> dict[str, Any]:
    spec, built = _spec_and_manifest(reference, hints)
    height, width = size = (built and built.profile.only_size) or spec.input.size
    head, picture = spec.head_at(size), spec.input
    needed_again = {key: getattr(hints, key) for key in ("layout", "boxes_per_cell", "sqrt")}
    points = head.extra if head.extra and head.extra.point_values else None
    anchors = [[_tidy(side) for pair in level.anchors_px for side in pair] for level in head.levels]
    return {
        "version": SPEC_FILE_VERSION,
        "family": spec.family,
        "task": head.task,
        **({"kpt_shape": [points.point_count, points.point_values]} if points else {}),
        "head": _head_in_words(head),
        "classes": head.label_count,
        "names": spec.names and list(spec.names),
        "imgsz": f"{height}x{width}",
        "resize": picture.resize,
        **({"crop_pct": picture.crop_pct} if picture.resize == "crop" else {}),
        **({"interpolation": picture.interpolation} if head.classifier else {}),
        "channels": picture.channels,
        "scale": picture.scale,
        "mean": picture.mean and list(picture.mean),
        "std": picture.std and list(picture.std),
        "pad": picture.pad,
        "fits": picture.multiple is not None and picture.resize == "letterbox",
        "batches": picture.batchable,
        "strides": [_tidy(level.stride_xy[0]) for level in head.levels if level.stride_xy != (1, 1)] or None,
        "anchors": anchors if head.box_rule.is_anchored else None,
        "boxes": 0 if head.classifier else head.box_count,
        **{key: value for key, value in needed_again.items() if value is not None},
        "conf": spec.defaults.conf,
        "iou": spec.defaults.iou,
        "licence": spec.licence,
        "evidence": [*spec.evidence, *(built.notes() if built else ())],
    }


def describe_as_yaml(description: dict[str, Any]) -> str:
    """Short lists on one line, and a line for each piece of evidence."""
    facts = {key: value for key, value in description.items() if key != "evidence"}
    evidence = {"evidence": description["evidence"]}
    return (
        yaml.safe_dump(facts, sort_keys=False, default_flow_style=None, allow_unicode=True, width=100)
        + yaml.safe_dump(evidence, allow_unicode=True, width=1000).rstrip()
    )


def spec_of(reference: PathLike, hints: Hints) -> ModelSpec:
    """Of any MODEL. Only another tool's engine needs a GPU for this."""
    return _spec_and_manifest(reference, hints)[0]


def _spec_and_manifest(reference: PathLike, hints: Hints) -> tuple[ModelSpec, Manifest | None]:
    if not names_an_engine(reference):
        return prepare(reference, hints).spec, None
    engine = EngineFile.read(Path(reference))
    if engine.manifest:
        return engine.stored_spec(hints), engine.manifest
    backend = engine.open(hints, False, engine.open_device())  # only TensorRT can list its tensors
    backend.close()
    return backend.spec, None


def _head_in_words(head: HeadSpec) -> str:
    if head.classifier:
        return f"{head.score_rule.value} scores of the whole picture"
    bins = f" in {head.bins} bins" if head.bins > 1 else ""
    selection = "NMS" if head.nms else "no NMS"
    extra = f", {head.extra.channels} x {head.extra.rule.value}" if head.extra else ""
    return f"{head.box_rule.value} boxes{bins}, {head.score_rule.value} scores{extra}, {selection}"


def _tidy(number: float) -> float:
    return int(number) if float(number).is_integer() else round(number, 5)
