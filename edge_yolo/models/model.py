"""A prepared model: a network cut back to its raw heads, with the spec that reads them."""

from dataclasses import dataclass

import onnx

from edge_yolo.core.spec import SPEC_METADATA_KEY, ModelSpec

INPUT_NAME = "images"


@dataclass(frozen=True)
class Model:
    """Passes take a Model and return a new one; none edits the proto that it was given.

    The one input is INPUT_NAME, float NCHW. Its batch is symbolic if `spec.input.batchable`, and its height
    and width are if `spec.input.multiple` is set. The outputs are `spec.head.tensors`, batch first.
    """

    proto: onnx.ModelProto
    spec: ModelSpec

    def copy_proto(self) -> onnx.ModelProto:
        proto = onnx.ModelProto()
        proto.CopyFrom(self.proto)
        return proto

    def to_bytes(self) -> bytes:
        """The prepared ONNX file, which carries the spec in its metadata."""
        proto = self.copy_proto()
        onnx.helper.set_model_props(proto, {SPEC_METADATA_KEY: self.spec.to_json()})
        content: bytes = proto.SerializeToString(deterministic=True)
        return content
