"""Class names: the built-in lists, and users' files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from edge_yolo.core.errors import InputError
from edge_yolo.core.files import PathLike, read_text

BUILT_IN_NAMES = {
    "coco": (
        "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,stop sign,"
        "parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,backpack,umbrella,"
        "handbag,tie,suitcase,frisbee,skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,"
        "surfboard,tennis racket,bottle,wine glass,cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,"
        "broccoli,carrot,hot dog,pizza,donut,cake,chair,couch,potted plant,bed,dining table,toilet,tv,laptop,"
        "mouse,remote,keyboard,cell phone,microwave,oven,toaster,sink,refrigerator,book,clock,vase,scissors,"
        "teddy bear,hair drier,toothbrush"
    ),
    "voc": (
        "aeroplane,bicycle,bird,boat,bottle,bus,car,cat,chair,cow,diningtable,dog,horse,motorbike,person,"
        "pottedplant,sheep,sofa,train,tvmonitor"
    ),
}


def load_names(given: PathLike | Sequence[str]) -> tuple[str, ...]:
    """From "coco" or "voc", a file with one name a line, a data set's YAML, or the names themselves."""
    if isinstance(given, Sequence) and not isinstance(given, str):
        return tuple(map(str, given))
    if str(given) in BUILT_IN_NAMES:
        return tuple(BUILT_IN_NAMES[str(given)].split(","))
    path = Path(given)
    if path.suffix.lower() in (".yaml", ".yml"):
        from edge_yolo.core.yaml_files import read_yaml

        return names_in_order(read_yaml(path).get("names"), path)
    return tuple(name for line in read_text(path).splitlines() if (name := line.strip()))


def names_in_order(names: Any, origin: object) -> tuple[str, ...]:
    """From a list, or a mapping of class id to name, as YAML and ONNX metadata hold them."""
    if isinstance(names, dict):
        by_id = {str(key): name for key, name in names.items()}
        if set(by_id) == set(map(str, range(len(by_id)))):
            names = [by_id[str(class_id)] for class_id in range(len(by_id))]
    if not isinstance(names, list | tuple) or not names:
        raise InputError(f"{origin}: 'names' must be a list, or map every class id from 0 up to a name.")
    return tuple(map(str, names))
