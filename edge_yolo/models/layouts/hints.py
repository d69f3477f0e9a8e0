"""What a user says about a model that its file cannot say."""

import difflib
import math
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec.structs import replace

from edge_yolo.core.errors import InputError
from edge_yolo.core.head import Task
from edge_yolo.core.names import BUILT_IN_NAMES, load_names, names_in_order
from edge_yolo.core.options import Options
from edge_yolo.core.spec import Channels, InputSpec, Interpolation, ModelSpec, Resize, Size, parse_size
from edge_yolo.models.layouts.families import ANCHOR_PRESETS, FAMILIES, Anchors, paired_anchors

SPEC_FILE_VERSION = 1

# `inspect` prints these for people. They are facts of the file, so a spec cannot change them.
_REPORT_KEYS = ("version", "licence", "strides", "boxes", "head", "fits", "batches", "evidence")
# Keys of a trainer's model YAML that are not slips of the pen for ours.
_TRAINERS_KEYS = ("scales", "kpt_names")

_Count = Annotated[int, msgspec.Meta(ge=1)]
_Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]
_Number = Annotated[float, msgspec.Meta(ge=-1e6, le=1e6)]
_Positive = Annotated[float, msgspec.Meta(ge=1e-6, le=1e6)]
_Struct = TypeVar("_Struct", bound=msgspec.Struct)


class Hints(msgspec.Struct, frozen=True, kw_only=True):
    """From --spec, --names and --imgsz. None leaves a fact to the file."""

    family: str | None = None
    task: Task | None = None
    kpt_shape: tuple[_Count, Literal[2, 3]] | None = None
    classes: _Count | None = None
    names: tuple[str, ...] | None = None
    anchors: Anchors | None = None
    imgsz: Size | None = None
    resize: Resize | None = None
    crop_pct: Annotated[float, msgspec.Meta(ge=0.1, le=1)] | None = None
    interpolation: Interpolation | None = None
    channels: Channels | None = None
    scale: _Positive | None = None
    mean: Annotated[tuple[_Number, ...], msgspec.Meta(min_length=1)] | None = None
    std: Annotated[tuple[_Positive, ...], msgspec.Meta(min_length=1)] | None = None
    pad: Annotated[float, msgspec.Meta(ge=0, le=255)] | None = None
    layout: Literal["blocks", "interleaved", "decoded", "rows"] | None = None
    boxes_per_cell: _Count | None = None
    sqrt: bool | None = None
    conf: _Fraction | None = None
    iou: _Fraction | None = None

    @property
    def class_count(self) -> int | None:
        return self.classes or (len(self.names) if self.names else None)


def gather_hints(options: Options) -> Hints:
    """The other options win over the spec file."""
    stated = Hints() if options.spec is None else _read_spec_file(Path(options.spec))
    names = None if options.names is None else load_names(options.names)
    return _overridden(stated, names=names, imgsz=options.imgsz, resize=options.resize)


def apply_hints(spec: ModelSpec, hints: Hints, origin: object = "the model") -> ModelSpec:
    """Lay the user's names, input and thresholds over what is known of a model."""
    count = spec.head.label_count
    if hints.classes not in (None, count):
        raise InputError(
            f"{origin}: it has {count} classes, but the spec says {hints.classes}. Correct the spec."
        )
    if hints.task not in (None, spec.head.task):
        raise InputError(f"{origin}: its task is {spec.head.task}, not {hints.task}. Correct the spec.")
    extra = spec.head.extra
    if hints.kpt_shape not in (None, extra and (extra.point_count, extra.point_values)):
        raise InputError(f"{origin}: it has no keypoints of the spec's kpt_shape. Correct the spec.")
    if hints.names is not None and len(hints.names) != count:
        raise InputError(
            f"{origin}: it has {count} classes, but {len(hints.names)} names were given. "
            "Pass the names that it was trained with, one a line, to --names."
        )
    if key := _key_not_built_in(spec.input, hints):
        raise InputError(
            f"{origin}: the spec's {key!r} becomes part of the network, and this file was made without it. "
            "Pass the spec with the trainer's ONNX export instead."
        )
    if hints.resize == "crop" and not spec.head.classifier:
        raise InputError(f"{origin}: only a classifier takes a centre crop. Correct the spec's 'resize:'.")
    resize, interpolation = hints.resize or spec.input.resize, hints.interpolation or spec.input.interpolation
    if resize == "crop" and interpolation == "opencv":
        raise InputError(f"{origin}: a centre crop needs 'interpolation: bilinear' or 'bicubic' in the spec.")
    keys = ("resize", "crop_pct", "interpolation", "channels", "scale", "pad")
    given = {key: getattr(hints, key) for key in keys}
    spec = _overridden(
        spec,
        names=hints.names,
        input=_overridden(spec.input, **given),
        defaults=_overridden(spec.defaults, conf=hints.conf, iou=hints.iou),
    )
    return spec.resized(*hints.imgsz) if hints.imgsz else spec


def _key_not_built_in(built: InputSpec, hints: Hints) -> str | None:
    if hints.channels and (hints.channels == "gray") != (built.channels == "gray"):
        return "channels"
    for key, given, used in (("mean", hints.mean, built.mean), ("std", hints.std, built.std)):
        if given and not (used and used in (given, given * 3)):
            return key
    return None


def _overridden(struct: _Struct, **values: Any) -> _Struct:
    return replace(struct, **{key: value for key, value in values.items() if value is not None})


def names_file_of(spec: Path) -> Path | None:
    """The file that a spec takes its class names from, if it does."""
    from edge_yolo.core.yaml_files import read_yaml

    names = read_yaml(spec).get("names")
    return spec.parent / names if isinstance(names, str) and names not in BUILT_IN_NAMES else None


def _read_spec_file(path: Path) -> Hints:
    from edge_yolo.core.yaml_files import read_yaml

    document = read_yaml(path)
    if isinstance(timm := document.get("pretrained_cfg"), dict):  # a timm model's config.json
        resize = "crop" if timm.get("crop_mode", "center") == "center" else "stretch"
        if timm.get("crop_mode") == "border" or (resize == "stretch" and str(timm.get("crop_pct")) != "1.0"):
            raise InputError(
                f"{path}: edge-yolo has no crop_mode {timm['crop_mode']!r}. Write a spec instead."
            )
        document = {"task": "classify", "resize": resize, "names": document.get("label_names")}
        document |= {key: timm.get(key) for key in ("mean", "std", "crop_pct", "interpolation")}
    if str(document.get("version", SPEC_FILE_VERSION)) != str(SPEC_FILE_VERSION):
        raise InputError(f"{path}: version {document['version']!r} of the spec needs a newer edge-yolo.")
    keys = Hints.__struct_fields__
    known = {key: value for key, value in document.items() if key in keys and value is not None}
    for key in (key for key in document if key not in (*keys, *_REPORT_KEYS, *_TRAINERS_KEYS, "nc")):
        meant = difflib.get_close_matches(str(key).lower(), keys, 1, 0.8)
        if meant or "nc" not in document:  # a trainer's YAML has keys of its own
            advice = f"Did you mean {meant[0]!r}?" if meant else f"The keys are {', '.join(keys)}."
            raise InputError(f"{path}: {key!r} is not a key of a spec. {advice}")
    for key in known.keys() & {"family", "task", "resize", "channels", "layout"}:
        known[key] = str(known[key]).lower().replace("grey", "gray")
    if "family" in known and known["family"] not in FAMILIES:
        raise InputError(f"{path}: the family is {known['family']!r}; use one of {', '.join(FAMILIES)}.")
    for key in ("mean", "std"):
        if isinstance(known.get(key), int | float | str):  # one number, or a tuple copied from Python
            known[key] = [part.strip() for part in str(known[key]).strip("()").split(",")]
    if isinstance(known.get("scale"), str):
        with suppress(ValueError, ArithmeticError):  # as in 1/255; anything else is reported below
            above, _, below = known["scale"].partition("/")
            known["scale"] = float(above) / float(below)

    anchors = known.get("anchors")
    if isinstance(anchors, str) and anchors in ANCHOR_PRESETS:
        family, anchors = ANCHOR_PRESETS[anchors]
        known.setdefault("family", family)
    if anchors is not None:
        known["anchors"] = _read_anchors(anchors, path)
    if "nc" in document:  # a YOLOv5 model YAML
        known.setdefault("classes", document["nc"])
        if anchors:
            known.setdefault("family", "yolov5")
    if "imgsz" in known:
        try:
            known["imgsz"] = parse_size(known["imgsz"])
        except InputError as error:
            raise InputError(f"{path}: imgsz: {error}") from None
    if isinstance(names := known.get("names"), str):
        known["names"] = load_names(names_file_of(path) or names)
    elif names is not None:
        known["names"] = names_in_order(names, path)
    try:
        return msgspec.convert(known, Hints, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: {str(error).replace('$.', '')}.") from None


def _read_anchors(levels: Any, path: Path) -> Anchors:
    """Each level may be flat, as YOLOv5 writes it, or a list of pairs."""
    try:
        rows = msgspec.convert(levels, list[list[float | tuple[float, float]]], strict=False)
    except msgspec.ValidationError:
        rows = []
    flat = [[side for item in row for side in (item if isinstance(item, tuple) else [item])] for row in rows]
    in_pairs = flat and all(row and len(row) % 2 == 0 for row in flat)
    if not in_pairs or not all(0 < side < math.inf for row in flat for side in row):
        raise InputError(
            f"{path}: 'anchors' needs one list of widths and heights in pixels for each level, finest first, "
            f"such as [[10, 13, 16, 30], [30, 61, 62, 45]], or one of {', '.join(ANCHOR_PRESETS)}."
        )
    return paired_anchors(flat)
