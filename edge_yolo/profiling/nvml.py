"""A desktop GPU's power, clocks and throttling, from NVML."""

from collections.abc import Callable
from typing import Any

import pynvml

from edge_yolo.backends.gpu.cuda.device import pycuda
from edge_yolo.core.errors import SetupError
from edge_yolo.profiling.sensors import Reading, Throttling

_THROTTLING: dict[Throttling, int] = {
    "heat": pynvml.nvmlClocksEventReasonSwThermalSlowdown | pynvml.nvmlClocksEventReasonHwThermalSlowdown,
    "the power limit": pynvml.nvmlClocksEventReasonSwPowerCap,
    "over-current": pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown,
}


class NvmlSensors:
    is_jetson = False
    power_source = "the graphics card"

    def __init__(self) -> None:
        gpu = pycuda().Device(0)
        self.name: str = gpu.name()
        try:
            pynvml.nvmlInit()
            try:
                # NVML numbers the cards in another order than CUDA, and ignores CUDA_VISIBLE_DEVICES.
                self._handle = pynvml.nvmlDeviceGetHandleByPciBusId(gpu.pci_bus_id())
            except pynvml.NVMLError:
                self.close()
                raise
        except pynvml.NVMLError as error:
            raise SetupError(f"NVML cannot reach {self.name}: {error}") from None
        limit_mw = self._ask(pynvml.nvmlDeviceGetEnforcedPowerLimit)
        self.power_mode = f"{limit_mw / 1000:.0f} W limit" if limit_mw else None
        self.gpu_max_mhz: float | None = self._ask(pynvml.nvmlDeviceGetMaxClockInfo, pynvml.NVML_CLOCK_SM)

    def read(self) -> Reading:
        power_mw = self._ask(pynvml.nvmlDeviceGetPowerUsage)
        memory = self._ask(pynvml.nvmlDeviceGetMemoryInfo)
        reasons = self._ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons) or 0
        return Reading(
            watts=power_mw and power_mw / 1000,
            gpu_mhz=self._ask(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM),
            temperature_c=self._ask(pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU),
            memory_mb=None if memory is None else memory.used / 1e6,
            throttling=tuple(cause for cause, bits in _THROTTLING.items() if reasons & bits),
        )

    def close(self) -> None:
        pynvml.nvmlShutdown()

    def _ask(self, query: Callable[..., Any], *arguments: int) -> Any:
        """None for what this card does not measure."""
        try:
            return query(self._handle, *arguments)
        except pynvml.NVMLError:
            return None
