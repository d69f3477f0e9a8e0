"""What to make of a prepared model."""

from dataclasses import dataclass, field

from edge_yolo.core.errors import InputError
from edge_yolo.core.files import PathLike
from edge_yolo.core.overrides import Overrides
from edge_yolo.core.spec import Size

PRECISIONS = ("fp16", "fp32", "int8")
POST_STAGES = ("kernel", "plugin")
MOST_FRAMES = 256


def require_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name} is {value!r}; it must be one of {', '.join(choices)}.")


@dataclass(frozen=True)
class Recipe:
    precision: str = "fp16"
    post: str = "kernel"
    batch: int = 1
    fit: bool | Size = True  # a size is the frame's height and width
    calib: PathLike | None = None
    check: PathLike | None = None
    thresholds: Overrides = field(default_factory=Overrides)  # only the plugin has them built in

    def __post_init__(self) -> None:
        require_choice("precision", self.precision, PRECISIONS)
        require_choice("post", self.post, POST_STAGES)
        if self.batch not in range(1, MOST_FRAMES + 1):
            raise InputError(f"batch is {self.batch!r}; it must be a whole number from 1 to {MOST_FRAMES}.")
        object.__setattr__(self, "batch", int(self.batch))  # NumPy's numbers cannot go into a manifest
        if self.post == "plugin" and self.fit is True:  # its grids are built in too, so it has one size
            object.__setattr__(self, "fit", False)
        if self.calib is not None and self.precision != "int8":
            raise InputError("--calib is for --precision int8. Add that, or pass the images to --check.")

    @property
    def check_source(self) -> PathLike | None:
        """None stands for the built-in pictures."""
        return self.calib if self.check is None else self.check
