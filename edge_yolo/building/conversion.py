"""The ONNX graph that an engine is built from: a prepared model in the wanted precision."""

from collections.abc import Iterable

from edge_yolo.backends.gpu.engine.shape_profile import Profile
from edge_yolo.building.check.images import built_in_frames, check_frames, frames_in
from edge_yolo.building.check.verdict import SelfCheck
from edge_yolo.building.input_shapes import with_kernel_shapes
from edge_yolo.building.precision.convert import recovered, with_own_qdq, with_precision
from edge_yolo.building.precision.half import is_halved
from edge_yolo.building.precision.prequantised import is_quantised
from edge_yolo.building.recipe import Recipe
from edge_yolo.core.errors import InputError
from edge_yolo.core.files import PathLike
from edge_yolo.core.frame import Frame
from edge_yolo.models.model import Model
from edge_yolo.models.prepare import Prepared

_DEMO_CALIBRATION_FRAMES = 16


def converted(
    prepared: Prepared, reference: PathLike, recipe: Recipe, profile: Profile
) -> tuple[Model, SelfCheck]:
    """The model in the recipe's precision, and the check that it has yet to pass."""
    original = with_kernel_shapes(prepared.model())
    frames = check_frames(recipe.check_source, prepared.spec.input)
    check = SelfCheck(prepared.onnx, prepared.spec, profile, frames, reference)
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
        check = SelfCheck(original.to_bytes(), original.spec, profile, frames, reference)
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
