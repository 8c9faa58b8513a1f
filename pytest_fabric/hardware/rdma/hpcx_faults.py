"""Faults of the HPC-X installation."""

from pytest_fabric.hardware.rdma.simulate_hpcx import add_hpcx
from pytest_fabric.simulator.expectations import get_expected
from pytest_fabric.simulator.fault_registry import register_fault
from pytest_fabric.simulator.machine import SimulatedMachine, make_command_result


@register_fault("hpcx-missing", "hpcx.loads", required_keys="hpcx")
def inject_hpcx_missing(machine: SimulatedMachine) -> None:
    """HPC-X is not installed."""
    path = get_expected(machine.group, "hpcx.path")
    del machine.files[f"{path}/VERSION"]
    for name in ("hpcx-init.sh", "mpirun", "ucx_info", "libnccl-net.so"):
        machine.command_results[name] = make_command_result(
            "", 1, f"bash: {path}/hpcx-init.sh: No such file or directory\n"
        )


@register_fault(
    "hpcx-old",
    "hpcx.version",
    target_defaults='expect: {hpcx: {version: ">=2.18"}}',
    required_keys="hpcx",
)
def inject_hpcx_old(machine: SimulatedMachine) -> None:
    """HPC-X is an obsolete release."""
    add_hpcx(machine, "1.9.7")


@register_fault("hpcx-odd", "hpcx.uniform", required_keys="hpcx")
def inject_hpcx_odd(machine: SimulatedMachine) -> None:
    """HPC-X has a different UCX version than on the other nodes."""
    ucx = machine.command_results["ucx_info"]
    ucx["stdout"] = ucx["stdout"].replace("1.18.0", "1.17.0")


@register_fault("hpcx-plugin-missing", "hpcx.components", required_keys="hpcx")
def inject_hpcx_plugin_missing(machine: SimulatedMachine) -> None:
    """HPC-X lacks its NCCL plugin."""
    machine.command_results["libnccl-net.so"] = make_command_result("", 1)
