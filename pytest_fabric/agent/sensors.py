"""Reads a GPU's sensors while it is under load."""

from typing import Optional

import pynvml

from pytest_fabric.agent.nvml import NvmlReader


class GpuSensors:
    def __init__(self, index: int) -> None:
        pynvml.nvmlInit()
        self._gpu = NvmlReader(pynvml, pynvml.nvmlDeviceGetHandleByIndex(index))

    def read(self, name: str, *arguments: int) -> Optional[int]:
        """Return the sensor's value, or None if NVML cannot read it on this GPU."""
        try:
            return int(self._gpu.query(name, *arguments))
        except pynvml.NVMLError:
            return None
