"""`edge_yolo.evaluate`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from edge_yolo.accuracy.categories import CategoryMap, map_categories
from edge_yolo.accuracy.evaluation import LOWEST_CONF, Evaluation
from edge_yolo.accuracy.scoring import Flags, MaskOrKeypointScorer, Predictions, map50_ignoring_classes, score
from edge_yolo.accuracy.v1_loss import mean_v1_loss, require_v1
from edge_yolo.core.detections import Detections
from edge_yolo.core.errors import InputError
from edge_yolo.core.files import PathLike
from edge_yolo.core.frame import Frame
from edge_yolo.core.log import log
from edge_yolo.core.options import Options
from edge_yolo.core.settings import MAX_CANDIDATES, Settings
from edge_yolo.datasets.dataset import DataSet
from edge_yolo.datasets.reader import read_dataset
from edge_yolo.detector import Detector
from edge_yolo.media.images import read_image
from edge_yolo.media.sources import OnError, report_or_raise
from edge_yolo.models.layouts.hints import gather_hints
from edge_yolo.models.prepare import Prepared, prepare
from edge_yolo.models.references import names_an_engine

OnProgress = Callable[[int, int], object]

_BOXES_PER_LABEL = 3  # room for false alarms among the true boxes
_DEFAULTS = {"conf": LOWEST_CONF, "multi_label": True, "fit": False}
_SUSPECT_MAP50, _HOPELESS_MAP50 = 0.2, 0.02


def evaluate(
    model: PathLike,
    data: PathLike | DataSet,
    *,
    images: PathLike | None = None,
    split: str | None = None,
    loss: bool = False,
    on_error: OnError | None = None,
    on_progress: OnProgress | None = None,
    **keywords: Any,
) -> Evaluation:
    """COCO mAP of `model` on a COCO .json or a YOLO data set. Other keywords are the Detector's.

    Unless they say otherwise, conf is 0.001, multi_label is on and fit is off. An image that cannot be used
    raises InputError, or goes to `on_error` and is left out with its labels.
    """
    dataset = data if isinstance(data, DataSet) else read_dataset(data, images, split, on_error=on_error)
    if not any(Path(path).exists() for path in dataset.paths):
        raise InputError(
            f"{dataset.origin}: none of its images is there, such as {dataset.paths[0]}. "
            "Name their folder with --images."
        )
    keywords = _DEFAULTS | {key: value for key, value in keywords.items() if value is not None}
    v1_model = _prepared_v1(model, keywords) if loss else None
    with Detector(model, **keywords) as detector:
        if detector.spec.head.classifier:
            raise InputError(f"{model} is a classifier, and eval scores boxes. Pass a detector.")
        categories = map_categories(detector.spec, dataset, detector.settings.classes)
        task_scorer = MaskOrKeypointScorer.of(detector.spec.head, dataset)
        settings, baked = detector.settings, detector.spec.baked
        crowding = int(np.bincount(dataset.image[np.isin(dataset.class_id, categories.of_class)]).max())
        if crowding > settings.max_det and "max_det" not in keywords and not baked:
            room = min(_BOXES_PER_LABEL * crowding, MAX_CANDIDATES)
            settings = msgspec.structs.replace(settings, max_det=room)
        found, read = _detect(detector, settings, dataset, categories, task_scorer, on_error, on_progress)
        # The best threshold may lie below the one that was asked for, so it is sought in a run of its own.
        every, lowest_conf = found, baked.conf if baked else min(LOWEST_CONF, settings.conf)
        if lowest_conf < settings.conf:
            lowest = msgspec.structs.replace(settings, conf=lowest_conf)
            every, _ = _detect(detector, lowest, dataset, categories, None, _already_reported, on_progress)
    scored = read[dataset.image] & np.isin(dataset.class_id, categories.of_class)
    if not (scored & ~dataset.crowd).any():
        raise InputError(
            f"{dataset.origin}: no image with labels could be used, so there is nothing to score."
        )
    count = len(categories.names)
    scores = score(dataset, scored, found, count)
    evaluation = Evaluation(
        model=str(model),
        backend=detector.backend,
        settings=settings,
        dataset=dataset,
        categories=categories,
        scored=scored,
        precision=scores.precision,
        lowest_conf=lowest_conf,
        found=every,
        scores=scores if every is found else score(dataset, scored, every, count),
        task=detector.spec.head.task,
        most_labels=crowding,
        images=int(read.sum()),
        unreadable=dataset.unreadable + int((~read).sum()),
        task_maps=task_scorer.figures(scored, found, count) if task_scorer else {},
    )
    evaluation = replace(evaluation, diagnosis=_explain_low_score(evaluation, found))
    if v1_model is None:
        return evaluation
    frames = _frames(dataset, _already_reported)
    return replace(evaluation, loss=mean_v1_loss(v1_model, frames, dataset, categories, evaluation.wanted))


def _already_reported(error: InputError) -> None:
    """A later pass meets the same bad images as the first."""


def _prepared_v1(model: PathLike, keywords: dict[str, Any]) -> Prepared:
    if names_an_engine(model):
        raise InputError(
            f"{model}: the loss needs the network's raw outputs. Pass its .cfg or .onnx instead."
        )
    prepared = prepare(model, gather_hints(Options.parse(keywords)))
    require_v1(prepared.spec.head)
    return prepared


def _detect(
    detector: Detector,
    settings: Settings,
    dataset: DataSet,
    categories: CategoryMap,
    task_scorer: MaskOrKeypointScorer | None,
    on_error: OnError | None,
    on_progress: OnProgress | None,
) -> tuple[Predictions, Flags]:
    """Every detection of a scored class, and which images were read."""
    read = np.zeros(len(dataset.paths), bool)

    def each_image() -> Iterator[tuple[int, Detections]]:
        frames = _frames(dataset, on_error)
        for result in detector.stream(frames, conf=settings.conf, max_det=settings.max_det):
            image, found = result.frame.index, categories.scored(result.detections)
            read[image] = True
            if task_scorer:
                task_scorer.add(found)
            if on_progress:
                on_progress(image + 1, len(read))
            yield image, found

    return Predictions.of(each_image(), categories.of_class), read


def _frames(dataset: DataSet, on_error: OnError | None) -> Iterator[Frame]:
    for index, (path, (height, width)) in enumerate(zip(dataset.paths, dataset.sizes.tolist(), strict=True)):
        try:
            pixels = read_image(path)
            if pixels.shape[:2] != (height, width):
                turned = " once its EXIF turn is applied" if pixels.shape[:2] == (width, height) else ""
                raise InputError(
                    f"{path}: it is {pixels.shape[1]}x{pixels.shape[0]}{turned}, but its labels are for "
                    f"{width}x{height}. Use the images that were labelled, or correct the size in the labels."
                )
        except InputError as error:
            report_or_raise(error, on_error)
        else:
            yield Frame((pixels,), source=path, index=index)


def _explain_low_score(evaluation: Evaluation, found: Predictions) -> str | None:
    """A mix-up of classes or coordinates must not pass for a bad model."""
    if evaluation.map50 >= _SUSPECT_MAP50:
        return None
    placed = map50_ignoring_classes(evaluation.dataset, evaluation.scored, found)
    if placed > max(0.1, 4 * evaluation.map50):
        finding = (
            f"The boxes are found but their classes disagree: mAP50 is {evaluation.map50:.3f}, and "
            f"{placed:.3f} with classes ignored. Check the order of the model's names and the data set's."
        )
        if evaluation.categories.guessed:
            raise InputError(finding)
    elif evaluation.map50 < _HOPELESS_MAP50:
        finding = (
            f"Of {len(found.image)} detections, almost nothing matched. See the worst images with --html: "
            "the labels may belong to other images, or the model may expect another input."
        )
    else:
        return None
    log.warning("%s", finding)
    return finding
