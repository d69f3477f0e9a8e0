"""One entry of `then`: a second model, the objects that it looks at, and how it is loaded."""

import re
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from edge_yolo.core.files import file_identity
from edge_yolo.core.options import HINTS, Options
from edge_yolo.models.references import model_inputs, names_an_engine

_CROPS_AT_ONCE = 8


class SecondOptions(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    model: Annotated[str, Meta(min_length=1)]
    classes: str | int | tuple[str | int, ...] | None = None  # the first model's
    every_s: Annotated[float, Meta(ge=0, le=1e9)] = 1.0
    conf: Annotated[float, Meta(ge=0, le=1)] | None = None
    spec: str | None = None
    names: str | tuple[str, ...] | None = None
    imgsz: int | str | tuple[int, int] | None = None
    resize: str | None = None

    @staticmethod
    def keys_of(text: str) -> dict[str, str]:
        """From MODEL[:CLASSES]. A file's name may hold a colon too, and so may a class's."""
        colons = [found.start() for found in re.finditer(":(?!//)", text)]
        ends = (end for end in (len(text), *colons) if file_identity(text[:end]))
        end = next(ends, colons[0] if colons else len(text))
        return {"model": text[:end]} | ({"classes": text[end + 1 :]} if text[end:] else {})

    @property
    def files(self) -> list[Path]:
        """Those that loading it may read."""
        return model_inputs(self.model, self.names, self._spec)

    def loading(self, first: Options) -> Options:
        """It runs where the first model does. What describes that one's file or frames is not for it."""
        keywords = {key: getattr(self, key) for key in HINTS} | {"spec": self._spec}
        exact = first.precision == "fp32" and not names_an_engine(self.model)
        return msgspec.structs.replace(
            Options.parse(keywords),
            backend=first.backend,
            precision="fp32" if exact else None,
            fit=first.fit is not False,
            cameras=_CROPS_AT_ONCE,
        )

    @property
    def _spec(self) -> str | None:
        """A flag has no room for a spec, so one beside the model serves."""
        beside = Path(self.model).parent / f"{Path(self.model).stem}.spec.yaml"
        return self.spec or (str(beside) if file_identity(beside) else None)
