"""Which of a data set's categories each of a model's classes stands for."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edge_yolo.core.detections import Detections
from edge_yolo.core.errors import InputError
from edge_yolo.core.log import log
from edge_yolo.core.spec import ModelSpec
from edge_yolo.datasets.dataset import DataSet

# VOC's and Darknet's spellings of COCO's classes, beyond spaces and case.
_SYNONYMS = {
    "aeroplane": "airplane",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "tvmonitor": "tv",
    "doughnut": "donut",
    "hairdryer": "hairdrier",
}
NO_CATEGORY = -1


@dataclass(frozen=True, eq=False)
class CategoryMap:
    names: tuple[str, ...]  # of the data set's categories
    of_class: NDArray[np.int64]  # by the model's class id; NO_CATEGORY for a class that is not scored
    unmatched: tuple[str, ...]  # categories that have labels, but no class in the model
    guessed: bool  # paired by order, for want of names that agree

    def scored(self, found: Detections) -> Detections:
        """Those whose class has a category."""
        return found.take(self.of_class[found.class_id] != NO_CATEGORY)


def map_categories(spec: ModelSpec, dataset: DataSet, only: Sequence[int] | None = None) -> CategoryMap:
    """`only` limits scoring to those of the model's classes."""
    labels, names = spec.labels, dataset.names
    if names is None or _are_ids(names):
        if (highest := int(dataset.class_id.max())) >= len(labels):
            raise InputError(
                f"The labels have no names and use class {highest}, but the model has only {len(labels)} "
                "classes. List the data set's names in its data.yaml or classes.txt."
            )
        log.info("the labels have no names, so their ids are taken as the model's.")
        names, of_class, guessed = labels, np.arange(len(labels)), True
    else:
        of_class = _by_name(labels, names)
        # Some trainers make a class of a parent category, and others skip it.
        skipped = dataset.parent_categories if len(labels) != len(names) else ()
        candidates = np.setdiff1d(np.arange(len(names)), skipped)
        guessed = _are_ids(labels) or (len(labels) == len(candidates) == 1 and of_class[0] == NO_CATEGORY)
        if guessed:
            of_class = candidates[_by_order(len(labels), [names[at] for at in candidates])]
    labelled = np.unique(dataset.class_id[~dataset.crowd])
    unmatched = tuple(names[category] for category in np.setdiff1d(labelled, of_class))
    if len(unmatched) == len(labelled):
        raise InputError(
            f"No labelled category ({_some(unmatched)}) has the name of one of the model's classes "
            f"({_some(labels)}). Give the model the data set's spellings with --names."
        )
    if unmatched:
        log.warning(
            "the model has no class for %d of the %d labelled categories, which are not scored: %s. "
            "If only the spelling differs, pass --names.",
            *(len(unmatched), len(labelled), _some(unmatched)),
        )
    if only is not None:
        of_class = np.where(np.isin(np.arange(len(labels)), only), of_class, NO_CATEGORY)
        if not np.isin(of_class, labelled).any():
            raise InputError("The data set has no labels of the classes given to --classes.")
    return CategoryMap(names, of_class, unmatched, guessed)


def _are_ids(names: Sequence[str]) -> bool:
    """Exporters fill in 0, 1, ... or class0, class1, ... for missing names."""
    return all(_key(name).removeprefix("class") == str(number) for number, name in enumerate(names))


def _by_name(labels: Sequence[str], names: Sequence[str]) -> NDArray[np.int64]:
    exact = {name: category for category, name in enumerate(names)}
    # A loose spelling never takes a category that one of the classes names exactly.
    claimed = set(labels)
    loose = {_key(name): category for name, category in exact.items() if name not in claimed}
    return np.array([exact.get(label, loose.get(_key(label), NO_CATEGORY)) for label in labels], np.int64)


def _by_order(class_count: int, names: Sequence[str]) -> NDArray[np.int64]:
    if class_count != len(names):
        raise InputError(
            f"The model has no names for its {class_count} classes, and the data set has {len(names)} "
            "categories, so they cannot be paired. Pass --names FILE, --names coco or --names voc."
        )
    log.warning(
        "the model has no names to match, so its classes are taken as the data set's, in order (%s). "
        "Pass --names to be sure.",
        _some(names),
    )
    return np.arange(class_count)


def _key(name: str) -> str:
    plain = "".join(
        c for c in unicodedata.normalize("NFKC", name).casefold() if not (c.isspace() or c in "_-")
    )
    return _SYNONYMS.get(plain, plain)


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:5])) + (", ..." if len(names) > 5 else "")
