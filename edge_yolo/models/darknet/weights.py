"""A Darknet .weights file, which is a short header and then floats in the order of the cfg's layers."""

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edge_yolo.core.errors import ModelError
from edge_yolo.core.files import read_bytes
from edge_yolo.core.limits import MAX_FILE_BYTES
from edge_yolo.models.darknet.cfg import Section
from edge_yolo.ops.fields import Floats

_VERSION = struct.Struct("<3i")


class Parameters(NamedTuple):
    """One layer's share of the file."""

    values: Floats
    transposed: bool  # the earliest files store a [connected] matrix as inputs x outputs


def header_version(path: Path) -> tuple[int, ...]:
    """Of a file that `read_weights` has accepted."""
    with path.open("rb") as file:
        return _VERSION.unpack(file.read(_VERSION.size))


def read_weights(path: Path, needs: Sequence[tuple[Section, int]]) -> list[Parameters]:
    """Split the file by each section's number of floats. It must hold exactly their sum."""
    total = 4 * sum(count for _, count in needs)
    if total > MAX_FILE_BYTES:
        largest = max(needs, key=lambda need: need[1])[0]
        raise largest.error(f"brings the weights to {total:,} bytes, and an ONNX file holds 2 GiB at most.")
    content = read_bytes(path)
    if content.startswith((b"version https://git-lfs", b"<!", b"<html")):
        raise ModelError(f"{path}: this is a web page or a Git LFS pointer, not weights. Download it again.")
    major, minor, _ = _VERSION.unpack(content[: _VERSION.size].ljust(_VERSION.size, b"\0"))
    transposed = major > 1000 or minor > 1000
    # The count of images seen has 64 bits from version 0.2. In transposed files the forks disagree.
    wide_count = len(content) == total + 20 if transposed else major * 10 + minor >= 2
    start = 20 if wide_count else 16
    sizes = f"it has {len(content):,} bytes, and the cfg needs {start + total:,}"

    shares = []
    for section, count in needs:
        if start + 4 * count > len(content):
            raise ModelError(
                f"{path}: too short: {sizes}. It ends in the [{section.kind}] at {section.place()}. The "
                "download was cut off, or these are the weights of another cfg or of its backbone alone."
            )
        shares.append(Parameters(np.frombuffer(content, "<f4", count, start), transposed))
        start += 4 * count
    if start < len(content):
        raise ModelError(
            f"{path}: too long: {sizes}. Values remain after the last layer, at {needs[-1][0].place()}. "
            "Use the cfg that it was trained with; classes and filters are the usual difference."
        )
    for (section, _), share in zip(needs, shares, strict=True):
        if not np.isfinite(share.values).all():
            raise ModelError(
                f"{path}: the weights of the [{section.kind}] at {section.place()} include NaN or infinity. "
                "Training diverged or the file is damaged; use an earlier checkpoint."
            )
    return shares
