"""Simulates the NCCL topology file of a VM."""

from pytest_fabric.simulator.machine import SimulatedMachine


def render_topology_file(machine: SimulatedMachine) -> str:
    """Render the file as clouds do, with a virtual bridge above each GPU and its adapters."""
    gpus = [machine.get_gpu_address(gpu) for gpu in machine.gpus]
    nics = dict.fromkeys(machine.rdma[port]["pci"] for port in machine.group.ports)
    lines = ['<system version="1">']
    for numa in sorted({machine.pci[gpu]["numa_node"] for gpu in gpus}):
        lines.append(
            f'  <cpu numaid="{numa}" affinity="ffffffff" arch="x86_64" vendor="GenuineIntel" '
            'familyid="6" modelid="106">'
        )
        for index, gpu in enumerate(gpus):
            if machine.pci[gpu]["numa_node"] == numa:
                link = f'link_speed="{machine.pci[gpu]["max_link_speed"]}" link_width="16"'
                local_nics = [nic for nic in nics if (nic[:4], nic[-4:]) == (gpu[:4], gpu[-4:])]
                lines.append(f'    <pci busid="ffff:ff:{index + 1:02x}.0" class="0x060400" {link}>')
                for leaf in (gpu, *local_nics):
                    lines.append(
                        f'      <pci busid="{leaf}" class="{machine.pci[leaf]["class"]}" {link}/>'
                    )
                lines.append("    </pci>")
        lines.append("  </cpu>")
    return "\n".join([*lines, "</system>\n"])
