"""The operating system, CPUs, memory, drives, BMC and kernel log of a node."""

from pytest_fabric.core.registry import Registry


def pytest_fabric_register(registry: Registry) -> None:
    registry.collectors.add("host", f"{__name__}.collect:HOST_COLLECTOR")
    registry.collectors.add("network", f"{__name__}.collect:NETWORK_COLLECTOR")
    registry.collectors.add("kernel_log", f"{__name__}.collect:KERNEL_LOG_COLLECTOR")
    registry.collectors.add("nvme", f"{__name__}.collect:NVME_COLLECTOR")
    registry.collectors.add("bmc", f"{__name__}.collect:BMC_COLLECTOR")
