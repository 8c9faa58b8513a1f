"""RDMA adapters, their fabric and its software."""

from pytest_fabric.core.registry import Registry


def pytest_fabric_register(registry: Registry) -> None:
    for name in ("infiniband", "roce"):
        registry.network_providers.add(name, f"{__name__}.{name}:PROVIDER")
    registry.collectors.add("rdma", f"{__name__}.collect:RDMA_COLLECTOR")
    registry.collectors.add("hpcx", f"{__name__}.collect:HPCX_COLLECTOR")
    registry.collectors.add("topology", f"{__name__}.collect:TOPOLOGY_COLLECTOR")
