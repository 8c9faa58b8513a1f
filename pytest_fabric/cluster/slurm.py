"""The public API for checks of Slurm."""

from pytest_fabric.backends.slurm.collect import SlurmView
from pytest_fabric.backends.slurm.parse_gres import (
    Gres,
    GresGpuType,
    JobDevice,
    count_schedulable_devices,
    parse_autodetect,
)
from pytest_fabric.backends.slurm.rules import (
    build_expected_gres,
    build_matching_gres,
    check_schedulable,
    map_numa_to_sockets,
)

__all__ = [
    "Gres",
    "GresGpuType",
    "JobDevice",
    "SlurmView",
    "build_expected_gres",
    "build_matching_gres",
    "check_schedulable",
    "count_schedulable_devices",
    "map_numa_to_sockets",
    "parse_autodetect",
]
