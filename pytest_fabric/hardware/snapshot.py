"""The parsed response to one probe of one node."""

from functools import cached_property
from typing import Any, cast

from pytest_fabric.core.errors import Unknown
from pytest_fabric.core.raw_data import RawData, read_section, require_response
from pytest_fabric.core.registry import get_registry
from pytest_fabric.core.requests import Response
from pytest_fabric.hardware.host.parse import HostSystem, NetworkInterface
from pytest_fabric.hardware.host.parse_kernel_log import KernelEvent, parse_kernel_log
from pytest_fabric.hardware.host.parse_kernel_ring import KernelRing
from pytest_fabric.hardware.nvidia.parse import Driver, Gpu
from pytest_fabric.hardware.nvidia.parse_driver_module import DriverModule, parse_driver_version
from pytest_fabric.hardware.pci.parse import PciTree
from pytest_fabric.hardware.rdma.parse import RdmaPort


class NodeSnapshot:
    """Each property raises Unknown if its section is missing from `response`, or invalid."""

    def __init__(self, response: Response) -> None:
        self.response = response
        self._readings: dict[str, Any] = {}

    def read(self, collector_name: str) -> Any:
        """Return what the collector registered as `collector_name` parses from the response."""
        if collector_name not in self._readings:
            collectors = get_registry().collectors
            if collector_name not in collectors:
                raise Unknown(
                    f"no collector named '{collector_name}' is registered",
                    f"Install its plugin, or use one of: {', '.join(collectors)}.",
                )
            if (reading := collectors[collector_name].parse(self)) is None:
                raise Unknown(
                    f"the collector '{collector_name}' returned None",
                    "Make its `parse` return a reading, or raise Unknown or NotApplicable.",
                )
            self._readings[collector_name] = reading
        return self._readings[collector_name]

    def get_section(self, name: str, description: str) -> RawData:
        """Return the raw section `name`. Error messages refer to it as `description`."""
        return read_section(self.response, name, description)

    @property
    def node_time(self) -> float:
        """The Unix time of the probe, by the node's clock."""
        return require_response(self.response, "the node").get_list("clock", float, 4)[1]

    @cached_property
    def machine(self) -> HostSystem:
        return cast(HostSystem, self.read("host"))

    @cached_property
    def interfaces(self) -> dict[str, NetworkInterface]:
        return cast(dict[str, NetworkInterface], self.read("network"))

    @cached_property
    def driver(self) -> Driver:
        return cast(Driver, self.read("nvidia"))

    @cached_property
    def driver_module(self) -> DriverModule | None:
        """The NVIDIA kernel module, or None in a container that has no /proc/driver."""
        path, readings = "/proc/driver/nvidia/version", self.machine.readings
        return None if readings.is_absent(path) else parse_driver_version(readings.get_text(path))

    @cached_property
    def gpus(self) -> list[Gpu]:
        """The GPUs. An empty list raises Unknown, so that a loop over it cannot pass vacuously."""
        if gpus := self.driver.gpus:
            return gpus
        raise Unknown("NVML lists no GPU")

    def find_gpu(self, uuid: str) -> Gpu:
        """Return the GPU with `uuid`. Indices shift between snapshots when a GPU is lost."""
        for gpu in self.gpus:
            if gpu.readings.raw.get("UUID") == uuid:
                return gpu
        raise Unknown(f"NVML does not list {uuid}")

    @cached_property
    def pci(self) -> PciTree:
        return cast(PciTree, self.read("pci"))

    @cached_property
    def ports(self) -> dict[str, RdmaPort]:
        """All RDMA ports by name, including those that the target does not list."""
        return cast(dict[str, RdmaPort], self.read("rdma"))

    @cached_property
    def kernel_ring(self) -> KernelRing:
        return cast(KernelRing, self.read("kernel_log"))

    @property
    def kernel_records(self) -> list[str]:
        return self.kernel_ring.records

    @cached_property
    def kernel_events(self) -> tuple[KernelEvent, ...]:
        return parse_kernel_log(self.kernel_records).events
