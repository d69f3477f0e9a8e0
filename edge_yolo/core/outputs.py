"""The one guard against an output that would replace an input, or another output."""

from collections.abc import Iterable
from pathlib import Path

from edge_yolo.core.errors import InputError
from edge_yolo.core.files import PathLike, file_identity

STDOUT = "-"


def refuse_overwriting(outputs: Iterable[PathLike | None], inputs: Iterable[PathLike | None]) -> None:
    """Call this before the work starts. Links and other spellings of one file count as that file."""
    named = [Path(output) for output in outputs if output is not None and output != STDOUT]
    for path in named:
        if path.is_dir():
            raise InputError(f"{path}: this is a folder. Name a file for the output.")
    files = [path for path in named if path.is_file() or not path.exists()]  # many may share /dev/null
    if len({file_identity(path) or path.resolve() for path in files}) < len(files):
        raise InputError(f"Two outputs would be one file ({', '.join(map(str, named))}). Name them apart.")
    existing = {file_identity(path): path for path in files if path.exists()}
    for source in inputs if existing else ():
        if source is not None and (path_in_use := existing.get(file_identity(source))):
            raise InputError(f"{path_in_use}: this is one of the inputs. Choose another name for the output.")
