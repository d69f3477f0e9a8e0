"""Cameras' names in files and in MQTT topics."""

import itertools
import re
from collections.abc import Iterable

_MAX_STEM = 50  # characters, of up to four bytes each


def plain_names(cameras: Iterable[str]) -> dict[str, str]:
    """For each camera, a distinct name that is safe in a path and in an MQTT topic."""
    names: dict[str, str] = {}
    for camera in cameras:
        plain = re.sub(r"[^\w.]+", "-", camera)[:_MAX_STEM].strip("-.") or "camera"
        taken = {name.casefold() for name in names.values()}
        choices = itertools.chain([plain], (f"{plain}-{number}" for number in itertools.count(2)))
        names[camera] = next(name for name in choices if name.casefold() not in taken)
    return names
