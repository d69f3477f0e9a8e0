"""The TensorRT version and GPU that an engine is tied to."""

import msgspec

from edge_yolo.backends.gpu.cuda.device import Device
from edge_yolo.backends.gpu.engine.bindings import tensorrt_version
from edge_yolo.core.files import sha256


def gpu_name(device: Device) -> str:
    return "{} (compute capability {}.{})".format(device.name, *device.compute_capability)


class Target(msgspec.Struct, frozen=True):
    tensorrt: str
    gpu: str | None  # None: TensorRT-RTX built it with no GPU, for any of Ampere or later that it supports

    @classmethod
    def here(cls, device: Device | None) -> "Target":
        return cls(tensorrt_version(), gpu_name(device) if device else None)

    @property
    def digest(self) -> str:
        return sha256(msgspec.json.encode(self))[:32]

    def runs_on(self, machine: "Target") -> bool:
        return self.tensorrt == machine.tensorrt and self.gpu in (None, machine.gpu)

    def __str__(self) -> str:
        return f"{self.tensorrt} on {self.gpu}" if self.gpu else self.tensorrt
