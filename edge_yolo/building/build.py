"""`edge_yolo.build`: a model to a checked TensorRT engine, or to the ONNX file that one is built from."""

from collections.abc import Sequence
from pathlib import Path

from typing_extensions import Unpack

from edge_yolo.backends.gpu.availability import device_for_building
from edge_yolo.backends.gpu.engine.manifest import CheckReport
from edge_yolo.backends.gpu.engine.plugin import how_to_load, plugin_library
from edge_yolo.backends.gpu.engine.store import manifest_path
from edge_yolo.building.engine import make_engine, make_onnx
from edge_yolo.building.int8_speed import note_int8_speed
from edge_yolo.building.recipe import Recipe
from edge_yolo.core.errors import InputError
from edge_yolo.core.files import PathLike, require_writable
from edge_yolo.core.log import log
from edge_yolo.core.outputs import refuse_overwriting
from edge_yolo.core.overrides import Overrides, require_known
from edge_yolo.core.spec import Size, parse_size
from edge_yolo.models.layouts.hints import gather_hints
from edge_yolo.models.prepare import Prepared, prepare
from edge_yolo.models.references import ENGINE_SUFFIXES, model_inputs, names_an_engine


def build(
    model: PathLike,
    output: PathLike | None = None,
    *,
    precision: str = "fp16",
    calib: PathLike | None = None,
    check: PathLike | None = None,
    imgsz: int | str | Size | None = None,
    fit: bool | str = True,
    batch: int = 1,
    post: str = "kernel",
    onnx_only: bool = False,
    names: PathLike | Sequence[str] | None = None,
    spec: PathLike | None = None,
    resize: str | None = None,
    **thresholds: Unpack[Overrides],
) -> Path:
    """Write OUT.engine and OUT.engine.json, or with `onnx_only` one ONNX file, and return the path.

    The keywords mirror `edge-yolo build`. `fit` is True for frames of every shape, a frame size such as
    "1920x1080", or False for the exported size. A build that fails its check against the original model
    raises CheckError, and leaves any earlier file in place.
    """
    if names_an_engine(model):
        raise InputError(
            f"{model}: this is an engine already. Build from the ONNX file that it was made from."
        )
    recipe = Recipe(
        precision,
        post,
        batch,
        fit if isinstance(fit, bool) else parse_size(fit)[::-1],
        calib,
        check,
        thresholds,
    )
    require_known(thresholds)
    if post != "plugin" and (given := [name for name, value in thresholds.items() if value is not None]):
        raise InputError(f"Only --post plugin builds {given[0]} into an engine. Pass it to detect instead.")
    if onnx_only and post == "plugin":
        raise InputError("--post plugin is part of an engine, so it cannot go with --onnx-only. Drop one.")
    path = _output_path(model, output, f".{precision}.onnx" if onnx_only else ".engine")
    refuse_overwriting([path, manifest_path(path)], [*model_inputs(model, names, spec), calib, check])
    _require_suffix(path, (".onnx",) if onnx_only else ENGINE_SUFFIXES)
    prepared = prepare(model, gather_hints(spec=spec, names=names, imgsz=imgsz, resize=resize))
    require_writable(path.parent)  # before a build that may take minutes
    report = (make_onnx if onnx_only else _write_engine)(prepared, model, recipe, path)
    if not report.found or (recipe.check_source is None and model != "demo"):
        log.warning("real images, with objects that the model knows, would check more: pass them to --check")
    return path


def _write_engine(prepared: Prepared, reference: PathLike, recipe: Recipe, path: Path) -> CheckReport:
    device = device_for_building()
    manifest = make_engine(prepared, reference, recipe, device, path)
    if recipe.post == "plugin":
        log.info("%s", how_to_load(path, plugin_library(device.compute_capability if device else None, path)))
    if manifest.first_load_check:
        log.info(
            "there is no GPU here, so the engine will be checked when it is first loaded; for that, %s holds "
            "small copies of %d check images",
            manifest_path(path).name,
            len(manifest.first_load_check.jpegs),
        )
    elif device and recipe.precision == "int8":
        note_int8_speed(prepared, reference, recipe, device, path)
    return manifest.check


def _output_path(model: PathLike, output: PathLike | None, ending: str) -> Path:
    """By default beside the model, or here if the model is not a file of the user's."""
    given = Path(model)
    if output is None:
        output = given.parent if given.is_file() else Path()
    elif not Path(output).is_dir() and not str(output).endswith("/"):
        return Path(output)
    return Path(output) / f"{given.stem}{ending}"


def _require_suffix(path: Path, suffixes: tuple[str, ...]) -> None:
    if path.suffix.lower() not in suffixes:
        hint = " To write ONNX, add --onnx-only." if path.suffix.lower() == ".onnx" else ""
        raise InputError(f"{path}: the output's name must end in {' or '.join(suffixes)}.{hint}")
