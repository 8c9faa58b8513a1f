"""Measures GEMM throughput, and HBM, H2D, D2H and P2P bandwidth."""

from pytest_fabric.core.registry import Registry


def pytest_fabric_register(registry: Registry) -> None:
    registry.workloads.add("gpu_stress", f"{__name__}.workload:GpuStressWorkload")
