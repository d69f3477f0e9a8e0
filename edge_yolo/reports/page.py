"""The HTML reports' common frame: one page that loads nothing else."""

from pathlib import Path
from typing import Any

import jinja2
from numpy.typing import NDArray


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(**values)


def polyline(xs: NDArray[Any], ys: NDArray[Any]) -> str:
    """Shares from 0 to 1, as an SVG polyline's points in a 100 x 100 square."""
    return " ".join(f"{100 * x:.1f},{100 - 100 * y:.1f}" for x, y in zip(xs, ys, strict=True))
