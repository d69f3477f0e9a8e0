"""The files behind whatever names a model."""

import os
from contextlib import suppress
from pathlib import Path

from edge_yolo.core.errors import InputError, ModelError, one_line, require_extra
from edge_yolo.core.files import PathLike, file_identity, read_bytes
from edge_yolo.models.layouts.hints import names_file_of

ENGINE_SUFFIXES = (".engine", ".plan", ".trt")

_PACKAGE = Path(__file__).parents[1]
_LOCATION_KEY = b"\n\x08location"  # as protobuf writes it, in each tensor that lies in another file


def names_an_engine(reference: PathLike) -> bool:
    return os.fspath(reference).lower().endswith(ENGINE_SUFFIXES)


def model_path(reference: PathLike) -> Path:
    """The local file behind a path, "demo" or hf://owner/repo/file, which is downloaded if need be."""
    text = str(reference)
    if text.startswith("hf://"):
        return _from_hub(text)
    if text == "demo" and not Path(text).is_file():
        return _PACKAGE / "assets" / "demo.onnx"
    return Path(reference)


def model_inputs(reference: PathLike, names: object = None, spec: PathLike | None = None) -> list[Path]:
    """Every file that loading a model may read, for outputs to keep clear of. Nothing is downloaded."""
    path = Path(reference) if str(reference).startswith("hf://") else model_path(reference)
    # An engine's manifest, and the usual names of external weights, which a damaged model cannot tell.
    beside = [f"{name}{end}" for name in (path, path.resolve()) for end in ("", ".json", ".data", "_data")]
    files = [*beside, names, spec]
    with suppress(InputError):  # whoever loads the model reports this
        files += [*source_files(path), *_external_weights(path)]
    with suppress(InputError):
        files.append(spec and names_file_of(Path(spec)))
    return [Path(file) for file in files if isinstance(file, str | os.PathLike) and file_identity(file)]


def source_files(path: Path) -> list[Path]:
    """The model's file, then the files beside it that shape the result."""
    if path.suffix.lower() == ".cfg":
        from edge_yolo.models.darknet.files import companion_files

        return [path, *companion_files(path)]
    names = path.parent / f"{path.stem}.names"
    return [path, names] if names.is_file() else [path]


def _external_weights(path: Path) -> list[Path]:
    if names_an_engine(path) or not path.is_file():
        return []
    content = read_bytes(path)
    if _LOCATION_KEY not in content:  # so that a warm start imports no onnx
        return []
    from edge_yolo.models.onnx.loading import external_files

    return external_files(content, path)


def _from_hub(reference: str) -> Path:
    parts = reference.removeprefix("hf://").split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise InputError(f"{reference}: write a Hugging Face model as hf://owner/repo/file.onnx.")
    require_extra("hub", reference, "huggingface_hub")
    from huggingface_hub import hf_hub_download

    repo, _, revision = parts[1].partition("@")
    try:
        return Path(hf_hub_download(f"{parts[0]}/{repo}", parts[2], revision=revision or None))
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        cause = one_line(error)[:300]
        raise ModelError(
            f"{reference}: cannot be downloaded: {cause} Check the name and the network."
        ) from None
