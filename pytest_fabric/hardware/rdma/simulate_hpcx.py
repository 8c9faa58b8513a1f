"""Simulates an HPC-X installation."""

from pytest_fabric.simulator.expectations import get_expected
from pytest_fabric.simulator.machine import SimulatedMachine, make_command_result


def add_hpcx(machine: SimulatedMachine, version: str) -> None:
    path = get_expected(machine.group, "hpcx.path")
    machine.files[f"{path}/VERSION"] = (
        f"HPC-X v{version}\nnccl_rdma_sharp_plugin-0000000  2.7 (0000000)\n"
        "ucx-0000000  1.18.0 (0000000)\nLinux: ubuntu22.04\nCUDA: V12.6.68\n"
    )
    machine.command_results.update(
        {
            "hpcx-init.sh": make_command_result(f"{path}\n"),
            "mpirun": make_command_result(f"{path}/ompi/bin/mpirun\nmpirun (Open MPI) 4.1.7rc1\n"),
            "ucx_info": make_command_result(
                f"{path}/ucx/bin/ucx_info\n# Library version: 1.18.0\n# Configured with: "
                "--with-cuda\n"
            ),
            "libnccl-net.so": make_command_result(
                f"{path}/nccl_rdma_sharp_plugin/lib/libnccl-net.so\n"
            ),
        }
    )
