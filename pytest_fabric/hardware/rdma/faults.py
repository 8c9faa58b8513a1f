"""Faults of RDMA ports and network interfaces, and of NCCL's selection of them."""

from pytest_fabric.hardware.host.faults import get_first_expected, get_other_node_number
from pytest_fabric.hardware.rdma.simulate import add_port, format_rate, simulate_mlxlink
from pytest_fabric.simulator.fault_registry import register_fault
from pytest_fabric.simulator.machine import ABSENT, SimulatedMachine
from pytest_fabric.workloads.collectives.device_selection import select_devices

ROCE_TARGET = "hgx-h100-roce"


@register_fault("rdma-device-missing", "rdma.devices")
def inject_rdma_device_missing(machine: SimulatedMachine, port: str) -> None:
    """An adapter is missing from sysfs and from the PCI bus."""
    del machine.pci[machine.rdma.pop(port)["pci"]]


@register_fault("rdma-port-down", "rdma.port_state")
def inject_rdma_port_down(machine: SimulatedMachine, port: str) -> None:
    """A port has no link."""
    machine.rdma[port].update(state="1: DOWN", phys_state="2: Polling", rate=format_rate(10))


@register_fault("rdma-no-subnet-manager", "rdma.port_state")
def inject_rdma_no_subnet_manager(machine: SimulatedMachine, port: str) -> None:
    """A port has a link, but no subnet manager has configured it."""
    machine.rdma[port]["state"] = "2: INIT"


@register_fault("rdma-wrong-link-layer", "rdma.link_layer", required_keys="rdma.link")
def inject_rdma_wrong_link_layer(machine: SimulatedMachine, port: str) -> None:
    """A port is set to the other link layer."""
    is_roce = machine.rdma[port]["link_layer"] == "Ethernet"
    machine.rdma[port]["link_layer"] = "InfiniBand" if is_roce else "Ethernet"


@register_fault("rdma-port-slow", "rdma.port_rate", required_keys="rdma.rate")
def inject_rdma_port_slow(machine: SimulatedMachine, port: str) -> None:
    """A port has trained to two lanes, and stays active."""
    machine.rdma[port]["rate"] = format_rate(
        float(machine.rdma[port]["rate"].split()[0]) / 2, lanes=2
    )


@register_fault(
    "nic-firmware-old", "rdma.firmware", target_defaults='expect: {rdma: {firmware: ">=20.31"}}'
)
def inject_nic_firmware_old(machine: SimulatedMachine, port: str) -> None:
    """An adapter has old firmware."""
    machine.rdma[port]["fw_ver"] = "12.17.2020"


@register_fault("nic-firmware-odd", "rdma.uniform")
def inject_nic_firmware_odd(machine: SimulatedMachine, port: str) -> None:
    """An adapter has a different firmware version than the others."""
    machine.rdma[port]["fw_ver"] += ".1"


@register_fault("guid-cloned", "rdma.distinct")
def inject_guid_cloned(machine: SimulatedMachine, port: str) -> None:
    """An adapter has the GUID of one in the first node."""
    machine.rdma[port]["node_guid"] = f"0002:c903:{get_other_node_number(machine):04x}:0000"


@register_fault(
    "ofed-missing",
    "rdma.ofed",
    target_defaults='expect: {rdma: {ofed: ">=5.4"}}',
    required_keys="rdma",
)
def inject_ofed_missing(machine: SimulatedMachine) -> None:
    """The inbox mlx5 driver is loaded instead of OFED's."""
    machine.host["/sys/module/mlx5_core/version"] = ABSENT


@register_fault("roce-no-address", "rdma.gids", target=ROCE_TARGET)
def inject_roce_no_address(machine: SimulatedMachine, port: str) -> None:
    """A RoCE port's interface has no IP address."""
    gids = machine.rdma[port]["gids"]
    machine.rdma[port]["gids"] = {
        index: gid for index, gid in gids.items() if gid["gid"].startswith("fe80")
    }


@register_fault(
    "gid-index-moved",
    "nccl.gid_index",
    target=ROCE_TARGET,
    target_defaults="nccl: {env: {NCCL_IB_GID_INDEX: 3}}",
)
def inject_gid_index_moved(machine: SimulatedMachine, port: str) -> None:
    """A RoCE port's routable GID has moved to a higher index."""
    gids = machine.rdma[port]["gids"]
    machine.rdma[port]["gids"] = {
        str(int(index) + 2 * (int(index) > 1)): gid for index, gid in gids.items()
    }


@register_fault("mtu-small", "rdma.mtu", target_defaults="expect: {rdma: {mtu: 4092}}")
def inject_mtu_small(machine: SimulatedMachine, port: str) -> None:
    """A port's interface has a small MTU."""
    machine.network[machine.rdma[port]["netdevs"][0]]["mtu"] = "1280"


@register_fault("pkey-missing", "rdma.pkeys", target_defaults="expect: {rdma: {pkeys: [0x8001]}}")
def inject_pkey_missing(machine: SimulatedMachine, port: str) -> None:
    """A port is not in the tenant's partition."""
    machine.rdma[port]["pkeys"] = {"0": "0x7ffe"}


@register_fault(
    "port-history",
    "rdma.error_counters",
    target_defaults="expect: {rdma: {max_errors: {link_downed: 5}}}",
)
def inject_port_history(machine: SimulatedMachine, port: str) -> None:
    """A port's link_downed counter is saturated."""
    machine.rdma[port]["counters/link_downed"] = "255"


@register_fault("dirty-optics", "rdma.signal", target_defaults="expect: {tools: {mlxlink: true}}")
def inject_dirty_optics(machine: SimulatedMachine, port: str) -> None:
    """A port has bit errors that FEC cannot correct."""
    machine.command_results[f"mlxlink {port}"] = simulate_mlxlink("3E-9")


@register_fault("peermem-missing", "rdma.gpudirect", required_keys="rdma")
def inject_peermem_missing(machine: SimulatedMachine) -> None:
    """Neither nvidia_peermem nor the open driver is loaded."""
    machine.host["modules"]["nvidia_peermem"] = False


@register_fault(
    "bond-leg-down", "rdma.ethernet", target_defaults="expect: {ethernet: {bond0: {rate: 100}}}"
)
def inject_bond_leg_down(machine: SimulatedMachine) -> None:
    """A bond is up, but one of its members is down."""
    bond = machine.network[get_first_expected(machine, "ethernet")]
    machine.network["eth9"] = {**bond, "operstate": "down"}
    bond["legs"] = ["eth9"]


@register_fault("nic-firmware-error", "rdma.kernel_log")
def inject_nic_firmware_error(machine: SimulatedMachine, port: str) -> None:
    """The kernel has logged a fatal error of an adapter's firmware."""
    machine.log(
        f"mlx5_core {machine.rdma[port]['pci']}: poll_health:812:(pid 0): Fatal error 1 detected"
    )


@register_fault("hca-selects-storage", "nccl.hca", required_keys="rdma nccl.env.NCCL_IB_HCA")
def inject_hca_selects_storage(machine: SimulatedMachine) -> None:
    """The node has one more port, which NCCL_IB_HCA selects too."""
    add_port(
        machine, f"{machine.group.ports[0].partition(':')[0]}9:1", "0000:00:06.0", 100, roce=False
    )


@register_fault(
    "interface-down", "nccl.interface", target_defaults="nccl: {env: {NCCL_SOCKET_IFNAME: eth0}}"
)
def inject_interface_down(machine: SimulatedMachine) -> None:
    """The interface that NCCL_SOCKET_IFNAME names has no IP address."""
    for name in select_devices(machine.group.nccl.env["NCCL_SOCKET_IFNAME"], machine.network):
        machine.network[name]["ipv4"] = None
