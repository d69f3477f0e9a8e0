"""A prepared model in the precision that was asked for."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

import numpy as np
import onnx
from msgspec.structs import replace
from numpy.typing import NDArray

from edge_yolo.backends.gpu.engine.manifest import CheckReport
from edge_yolo.backends.gpu.engine.shape_profile import Profile
from edge_yolo.building.check.compare import changed_share, faults_in
from edge_yolo.building.check.images import built_in_frames, check_frames, frames_in
from edge_yolo.building.check.verdict import SelfCheck
from edge_yolo.building.precision.half import halved, is_halved, layer_name, with_half_scales
from edge_yolo.building.precision.prequantised import (
    WAY_OUT,
    dequantised,
    is_quantised,
    suits_tensorrt,
    with_float_biases,
)
from edge_yolo.building.precision.quantise import input_limits, quantisable, quantised
from edge_yolo.building.precision.ranges import Ranges, measure
from edge_yolo.building.recipe import Recipe
from edge_yolo.building.tensorrt_graph import with_kernel_shapes
from edge_yolo.core.errors import CheckError, InputError, ModelError
from edge_yolo.core.frame import Frame
from edge_yolo.core.log import log
from edge_yolo.core.spec import InputSpec
from edge_yolo.models.model import Model
from edge_yolo.models.onnx.network import Network, Shape
from edge_yolo.models.onnx.splits import without_splits
from edge_yolo.models.prepare import Prepared
from edge_yolo.ops.geometry import fitted_size
from edge_yolo.ops.letterbox import letterbox

_DEMO_CALIBRATION_FRAMES = 16


def converted(prepared: Prepared, recipe: Recipe, profile: Profile) -> tuple[Model, SelfCheck]:
    """The model as TensorRT gets it, and the check that it has yet to pass."""
    model, check = _in_precision(prepared, recipe, profile)
    # This comes last, so that the parts of a convolution are rounded exactly as the whole was.
    return Model(without_splits(Network(model.proto)).proto, model.spec), check


def _in_precision(prepared: Prepared, recipe: Recipe, profile: Profile) -> tuple[Model, SelfCheck]:
    original, reference = with_kernel_shapes(prepared.model()), prepared.reference
    frames = check_frames(recipe.check_source, prepared.spec.input)
    check = SelfCheck.of(prepared.onnx, prepared.spec, profile, frames, reference)
    if is_halved(original):  # written by --onnx-only; FP16 is also what is asked for when nothing is
        if recipe.precision not in ("fp16", precision_of(original)):
            raise InputError(
                f"{reference}: this file is prepared in {precision_of(original).upper()} already. For "
                f"{recipe.precision.upper()}, build from the export that it was made from."
            )
        return original, check
    if is_quantised(original):
        if kept := with_own_qdq(original, recipe.precision, frames, check):
            return kept, check
        original = recovered(original, check)
        check = SelfCheck.of(original.to_bytes(), original.spec, profile, frames, reference)
    samples: Iterable[Frame] = frames
    if recipe.calib is not None:
        samples = frames_in(recipe.calib)
    elif recipe.precision == "int8" and reference == "demo":  # the built-in scene is its world
        samples = built_in_frames(_DEMO_CALIBRATION_FRAMES)
    elif recipe.precision == "int8":
        raise InputError(
            f"{reference}: INT8 needs pictures like those that the model will see. Run edge-yolo build with "
            "--precision int8 --calib FOLDER_OR_VIDEO, and use the file that it writes."
        )
    return with_precision(original, recipe.precision, samples, check), check


def precision_of(model: Model) -> str:
    """The lowest that the graph computes in. A file's own Q/DQ make it INT8 whatever was asked for."""
    return "int8" if is_quantised(model) else "fp16" if is_halved(model) else "fp32"


Layers = list[onnx.NodeProto]

_MOST_DRIFT = 0.05
_GPU_MARGIN = 1.1  # an engine rounds differently, and must not fail its check by a hair
_FLOAT_SHARES = (0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.65, 0.8)  # of the layers, tried in turn
_RANKING_PICTURES = 3
_UNTHINNED = 256
_TELLING_BOXES = 10


def with_own_qdq(model: Model, precision: str, frames: Iterable[Frame], check: SelfCheck) -> Model | None:
    """A quantised file with the rest in `precision`. None if TensorRT or the check would refuse that."""
    if not suits_tensorrt(model):
        return None
    model = with_float_biases(model)
    if precision != "fp32":
        model = with_half_scales(model)
        model = _in_fp16(model, _ranges(model, frames), _shapes(model))
    # Any change in arithmetic rounds a quantised network anew, and a coarse one then gives other results.
    if faults := faults_in(check.compare_onnx(model), "int8"):
        log.info("the file's own Q/DQ are too coarse to give steady results: %s", "; ".join(faults))
        return None
    return _noted(model, "The file's own INT8 Q/DQ are kept.")


def recovered(model: Model, check: SelfCheck) -> Model:
    """The float network behind a quantised file. It lacks the file's noise, so only gross change fails."""
    floats = dequantised(model)
    report = check.compare_onnx(floats)
    many_change = report.found >= _TELLING_BOXES and changed_share(report) > 0.5
    if many_change or (report.head_error or 0) >= 1:
        raise CheckError(
            f"TensorRT cannot take this file's quantisation, and the model does not work without it "
            f"({report}). {WAY_OUT}"
        )
    result = _noted(
        floats,
        "The file's quantisation does not suit TensorRT, so its rounded weights are turned back into "
        f"floats. Against the file: {report}.",
    )
    if faults_in(report, "int8"):
        log.warning("the file's own rounding is coarse, so scores will differ from its results on a CPU")
    return result


def with_precision(model: Model, precision: str, samples: Iterable[Frame], check: SelfCheck) -> Model:
    """`model` is FP32. `samples` are read once, a frame at a time."""
    if precision == "fp32":
        return model
    if precision == "fp16":
        return _in_fp16(model, _ranges(model, samples), _shapes(model))
    model = with_half_scales(model)
    shapes = _shapes(model)
    layers = quantisable(model, shapes)
    if not layers:
        raise ModelError("This model has no convolution that INT8 could serve. Use --precision fp16.")
    log.info("calibrating")
    ranges = _ranges(model, samples, {layer.input[0] for layer in layers})
    return _in_fp16(_in_int8(model, layers, ranges, shapes, check), ranges, shapes)


def _shapes(model: Model) -> dict[str, Shape]:
    return Network(model.proto).traced_shapes((1, 3, *model.spec.input.size))


def _in_fp16(model: Model, ranges: Ranges, shapes: Mapping[str, Shape]) -> Model:
    model, out_of_range = halved(model, ranges.peaks, shapes)
    if out_of_range:
        return _noted(model, f"FP16 cannot hold the values of {', '.join(out_of_range)}, which stay FP32.")
    return _noted(model, f"No layer comes near FP16's limit on {ranges.pictures} pictures.")


def _ranges(model: Model, samples: Iterable[Frame], counted: Collection[str] = ()) -> Ranges:
    ranges = measure(Network(model.proto), _pictures(samples, model.spec.input), counted)
    if not ranges.pictures:
        raise InputError("There are no pictures to calibrate on. Name an image, a folder or a video.")
    if not all(math.isfinite(ranges.peaks[name]) for name in counted):
        raise ModelError(
            "The model computes infinite values even in FP32. Check its weights, and export again."
        )
    return ranges


def _pictures(samples: Iterable[Frame], spec: InputSpec) -> Iterator[NDArray[np.float32]]:
    """A long video is thinned more the longer it gets, so that all of it is seen in little time."""
    for index, frame in enumerate(samples):
        if index % (1 << (index // _UNTHINNED).bit_length()) == 0:
            yield letterbox(frame, spec, fitted_size(spec, frame.size))[0]


def _in_int8(
    model: Model, layers: Layers, ranges: Ranges, shapes: Mapping[str, Shape], check: SelfCheck
) -> Model:
    network = Network(model.proto)
    limits, convolutions = input_limits(network, ranges), network.of_type("Conv")

    def trial(chosen: Layers) -> CheckReport:
        return check.compare_onnx(halved(quantised(model, chosen, limits), ranges.peaks, shapes).model)

    def harm(layer: onnx.NodeProto) -> float:
        # The raw heads give thousands of values from a few pictures; boxes would need many more.
        report = check.compare_onnx(quantised(model, [layer], limits), _RANKING_PICTURES)
        return _drift(report) if report.head_error is None else report.head_error

    chosen, spared = layers, layers[:0]
    if not _is_close(report := trial(layers)):
        log.info("INT8 throughout falls short (%s). Trying its %d layers one by one", report, len(layers))
        chosen, spared = _sparing_first(sorted(layers, key=harm, reverse=True), trial)
    share = _multiplications(chosen, shapes) / _multiplications(convolutions, shapes)
    result = _noted(
        quantised(model, chosen, limits),
        f"{len(chosen)} of {len(convolutions)} convolutions, with {share:.0%} of the "
        f"multiplications, are INT8, calibrated on {ranges.pictures} pictures.",
    )
    if names := ", ".join(map(layer_name, spared)):
        result = _noted(result, f"The most sensitive layers stay float, worst first: {names}.")
    return result


def _sparing_first(ranked: Layers, trial: Callable[[Layers], CheckReport]) -> tuple[Layers, Layers]:
    """The layers to quantise, and as few from the front of `ranked` as must stay float."""
    for count in sorted({min(math.ceil(share * len(ranked)), len(ranked) - 1) for share in _FLOAT_SHARES}):
        if _is_close(report := trial(ranked[count:])):
            return ranked[count:], ranked[:count]
    raise CheckError(
        f"INT8 strays too far from the original model, even with {count} of {len(ranked)} layers in float "
        f"({report}). Calibrate on pictures like those that it will see, or use --precision fp16."
    )


def _drift(report: CheckReport) -> float:
    return changed_share(report) + report.score_shift + 1 - report.overlap


def _is_close(report: CheckReport) -> bool:
    """Stricter than the self-check, whose limits are there to catch broken builds."""
    on_a_gpu = replace(report, head_error=report.head_error and report.head_error * _GPU_MARGIN)
    return _drift(report) <= _MOST_DRIFT and not faults_in(on_a_gpu, "int8")


def _multiplications(layers: Layers, shapes: Mapping[str, Shape]) -> int:
    return sum(math.prod((*shapes[layer.input[1]], *shapes[layer.output[0]][2:])) for layer in layers)


def _noted(model: Model, note: str) -> Model:
    log.info("%s", note)
    return Model(model.proto, model.spec.noting(note))
