"""What to make of a prepared model."""

from dataclasses import dataclass, field

from edge_yolo.core.errors import InputError
from edge_yolo.core.files import PathLike
from edge_yolo.core.options import Options, Thresholds
from edge_yolo.core.spec import Size


@dataclass(frozen=True)
class Recipe:
    precision: str = "fp16"
    post: str = "kernel"
    batch: int = 1
    fit: bool | Size = True  # a size is the frame's height and width
    calib: PathLike | None = None
    check: PathLike | None = None
    thresholds: Thresholds = field(default_factory=dict)  # only the plugin has them built in

    def __post_init__(self) -> None:
        if self.post == "plugin" and self.fit is True:  # its grids are built in too, so it has one size
            object.__setattr__(self, "fit", False)
        if self.calib is not None and self.precision != "int8":
            raise InputError("--calib is for --precision int8. Add that, or pass the images to --check.")

    @classmethod
    def of(cls, options: Options, calib: PathLike | None = None, check: PathLike | None = None) -> "Recipe":
        precision, batch = options.precision or "fp16", options.batch or 1
        return cls(precision, options.post, batch, options.fit, calib, check, options.thresholds)

    @property
    def check_source(self) -> PathLike | None:
        """None stands for the built-in pictures."""
        return self.calib if self.check is None else self.check
