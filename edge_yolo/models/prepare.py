"""From whatever names a model to its prepared ONNX. The result is cached, so a warm start imports no onnx."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from edge_yolo.core.cache import cached
from edge_yolo.core.errors import EdgeYoloError, ModelError
from edge_yolo.core.files import PathLike, read_bytes, sha256
from edge_yolo.core.log import log
from edge_yolo.core.names import load_names
from edge_yolo.core.spec import SPEC_METADATA_KEY, ModelSpec
from edge_yolo.models.layouts.hints import Hints, apply_hints
from edge_yolo.models.references import model_path, source_files

if TYPE_CHECKING:
    from edge_yolo.models.model import Model


@dataclass(frozen=True)
class Prepared:
    onnx: bytes
    spec: ModelSpec
    digest: str  # of the network alone, so that new class names cost no new engine
    reference: str = ""  # as the user named it; not cached, since equal files share an entry

    def model(self) -> "Model":
        import onnx

        from edge_yolo.models.model import Model

        return Model(onnx.load_model_from_string(self.onnx), self.spec)


def prepare(reference: PathLike, hints: Hints) -> Prepared:
    path = model_path(reference)
    sources = source_files(path)

    def make() -> tuple[Prepared, bool]:
        model, self_contained = _read_model(path, sources, hints)
        digest = sha256(model.proto.SerializeToString(deterministic=True))
        return Prepared(model.to_bytes(), model.spec, digest), self_contained

    companions = (os.fsencode(file.name) for file in sources[1:])  # a names file is chosen by its name
    key = [msgspec.json.encode(hints), *companions, *map(read_bytes, sources)]
    prepared = cached("prepared", key, Prepared, make)
    announce(prepared.spec)
    return replace(prepared, reference=os.fspath(reference))


def announce(spec: ModelSpec) -> None:
    for notice in spec.notices:
        log.info("%s", notice)


def _read_model(path: Path, sources: list[Path], hints: Hints) -> tuple["Model", bool]:
    """The model, and whether `sources` hold all of it."""
    if path.suffix.lower() == ".cfg":
        from edge_yolo.models.darknet.convert import convert

        return convert(path, sources[1], hints), True

    from edge_yolo.models.model import Model
    from edge_yolo.models.onnx.export import prepare_export
    from edge_yolo.models.onnx.loading import read_onnx, require_numbers, stored_model

    try:
        proto, self_contained = read_onnx(path)
        stored = next((entry.value for entry in proto.metadata_props if entry.key == SPEC_METADATA_KEY), None)
        model = prepare_export(proto, hints, path) if stored is None else stored_model(proto, stored, path)
        require_numbers(model.proto, path)
    except EdgeYoloError:
        raise
    except Exception as error:  # with one byte changed, a graph may parse and break any of ONNX's rules
        raise ModelError(
            f"{path}: its graph is damaged, or is of a form that edge-yolo cannot follow "
            f"({type(error).__name__}: {str(error)[:200]}). Copy or export it again. If ONNX Runtime runs "
            "it as it is, report a bug with what --debug prints."
        ) from error
    if model.spec.names is None and hints.names is None and sources[1:]:
        hints = msgspec.structs.replace(hints, names=load_names(sources[1]))
    return Model(model.proto, apply_hints(model.spec, hints, path)), self_contained
