"""An export in plain form, with all that is known of it before its outputs are read."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from edge_yolo.core.spec import ModelSpec, Size
from edge_yolo.models.layouts.hints import Hints
from edge_yolo.models.layouts.inputs import InputFacts, Range, with_input
from edge_yolo.models.layouts.metadata import Metadata
from edge_yolo.models.layouts.trial import probe_pictures
from edge_yolo.models.model import INPUT_NAME
from edge_yolo.models.onnx.builtin_nms import BuiltInSelection
from edge_yolo.models.onnx.network import Arrays, Network, Shape


class Reading(NamedTuple):
    """A network whose outputs are those that its spec reads, and the shapes of its input and outputs."""

    network: Network
    shapes: Mapping[str, Shape]
    spec: ModelSpec


class PlainExport(NamedTuple):
    path: Path
    hints: Hints
    metadata: Metadata
    network: Network
    selection: BuiltInSelection
    facts: InputFacts
    file_size: Size | None  # of a fixed input that the graph itself resized

    def with_input(self, spec: ModelSpec) -> ModelSpec:
        facts = self.facts
        if self.metadata.get("author") == "Ultralytics" and not facts.scale:  # all of its models take 0 to 1
            facts = facts._replace(ranges=tuple(Range))
            unit = replace(spec.input, channels="rgb", scale=1 / 255, mean=None, std=None)
            spec = replace(spec, input=unit)
        return with_input(spec, facts, self.hints, self.path)

    def probed(self, network: Network, input_shape: Shape, spec: ModelSpec | None = None) -> list[Arrays]:
        """One frame's outputs for each probe picture. With no spec yet, the pictures' range is a guess."""
        scale, mean, std = 1.0 if self.facts.ranges == (Range.BYTES,) else 1 / 255, None, None
        scale = self.hints.scale or self.facts.scale or scale
        if spec:
            scale, mean, std = spec.input.scale, spec.input.mean, spec.input.std
        run, batch, probes = network.runner(), input_shape[0], []
        # A blank picture shows a grid's cells, and gives queries nothing to choose by.
        for picture in probe_pictures((input_shape[2], input_shape[3]))[self.selection.has_queries :]:
            pixels = (picture.T * (255 * scale) - (mean or 0)) / (std or 1)
            outputs = run({INPUT_NAME: np.stack([pixels.T.astype(np.float32)] * batch)})
            probes.append({name: first_frame(values, batch) for name, values in outputs.items()})
        return probes


def first_frame(values: np.ndarray, batch: int) -> np.ndarray:
    """Some exports have no batch axis."""
    return np.ascontiguousarray(values[0] if values.ndim > 1 and len(values) == batch else values)
