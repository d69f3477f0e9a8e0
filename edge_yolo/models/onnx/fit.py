"""Freeing a cut network's batch, height and width, as far as running it shows to be sound."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge_yolo.core.spec import Size
from edge_yolo.models.model import INPUT_NAME
from edge_yolo.models.onnx.network import Arrays, Network, Shape, float_tensor
from edge_yolo.models.onnx.reshapes import UnknownPatternError, with_free_shapes
from edge_yolo.models.onnx.session import RunError


class Freed(NamedTuple):
    network: Network
    resizable: bool
    batchable: bool


def freed(network: Network, shapes: Mapping[str, Shape], multiple: int) -> Freed:
    """`shapes` are those of a run at the exported size, and the network's outputs are NCHW grids."""
    original = _Trial(network, shapes, multiple)
    as_it_is = original.freedoms()
    if (as_it_is.resizable and as_it_is.batchable) or any(side % multiple for side in original.size):
        return as_it_is
    try:
        rewritten = _Trial(with_free_shapes(network, shapes, multiple), shapes, multiple)
    except (UnknownPatternError, RunError):
        return as_it_is
    pictures = _noise(shapes[INPUT_NAME][0], original.size)
    if not _same(rewritten.heads(pictures), original.heads(pictures)):
        return as_it_is
    return max(as_it_is, rewritten.freedoms(), key=lambda result: (result.resizable, result.batchable))


class _Trial:
    def __init__(self, network: Network, shapes: Mapping[str, Shape], multiple: int) -> None:
        self._network, self._shapes, self._multiple = network, shapes, multiple
        self.size = shapes[INPUT_NAME][2], shapes[INPUT_NAME][3]
        self._run = network.rebuilt(inputs=[float_tensor(INPUT_NAME, [None, 3, None, None])]).runner()

    def heads(self, pictures: NDArray[np.float32]) -> Arrays | None:
        """The outputs, if the network runs and every grid has followed the input's shape."""
        try:
            heads = self._run({INPUT_NAME: pictures})
        except RunError:
            return None
        batch, _, height, width = pictures.shape
        for name, values in heads.items():
            _, channels, rows, columns = self._shapes[name]
            grid = rows * height // self.size[0], columns * width // self.size[1]
            if values.shape != (batch, channels, *grid):
                return None
        return heads

    def freedoms(self) -> Freed:
        # Odd multiples are the hardest to divide, and one cell is the least that a thin frame can need.
        sizes = [(rows * self._multiple, columns * self._multiple) for rows, columns in ((1, 7), (5, 3))]
        exported_batch = self._shapes[INPUT_NAME][0]
        divides = not any(side % self._multiple for side in self.size)
        resizable = divides and all(self.heads(_noise(exported_batch, size)) for size in sizes)
        pictures = _noise(3, sizes[1] if resizable else self.size)
        together = self.heads(pictures)
        last = together and {name: values[-1:] for name, values in together.items()}
        batchable = _same(last, self.heads(pictures[-1:]))
        return Freed(self._network, resizable, batchable)


def _noise(batch: int, size: Size) -> NDArray[np.float32]:
    return np.random.default_rng(0).random((batch, 3, *size), np.float32)


def _same(first: Arrays | None, second: Arrays | None) -> bool:
    if not first or not second:
        return False
    return all(np.allclose(first[name], second[name], rtol=1e-3, atol=1e-3) for name in first)
