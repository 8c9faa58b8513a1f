"""Simulated faults of Kubernetes nodes, operators and pod devices."""

from pytest_fabric.backends.kubernetes import pod_config
from pytest_fabric.backends.kubernetes.parse_koordinator import ALLOCATION_ANNOTATION
from pytest_fabric.backends.kubernetes.parse_nodes import CORDON_TAINT
from pytest_fabric.backends.kubernetes.parse_workloads import RESOURCE_NAME
from pytest_fabric.backends.kubernetes.pod_config import get_kubernetes_config
from pytest_fabric.backends.kubernetes.simulate import (
    block_pod_if_unschedulable,
    get_kubernetes_record,
)
from pytest_fabric.backends.kubernetes.simulate_objects import build_condition
from pytest_fabric.backends.kubernetes.state import ATTACHMENTS, POLICIES, PROBE_POD
from pytest_fabric.simulator.fault_registry import register_fault
from pytest_fabric.simulator.machine import Raw, SimulatedMachine

OKE, KOORDINATOR = "oke-a100", "koordinator-rdma"
VF_RESOURCE_KEY = "kubernetes.virtual_function_resource"


def add_taint(machine: SimulatedMachine, key: str, effect: str = "NoSchedule") -> None:
    get_kubernetes_record(machine)["node"]["spec"]["taints"].append({"key": key, "effect": effect})
    block_pod_if_unschedulable(machine)


def adjust_allocatable(machine: SimulatedMachine, resource: str, delta: int) -> None:
    allocatable = get_kubernetes_record(machine)["node"]["status"]["allocatable"]
    step = (
        pod_config.KOORDINATOR_UNITS_PER_DEVICE
        if get_kubernetes_config(machine.group).koordinator
        else 1
    )
    allocatable[resource] = str(int(allocatable[resource]) + delta * step)
    block_pod_if_unschedulable(machine)


def get_first_device(machine: SimulatedMachine) -> Raw:
    device: Raw = get_kubernetes_record(machine)["devices"]["spec"]["devices"][0]
    return device


@register_fault(
    "node-unlabelled",
    "kubernetes.node_count",
    target=OKE,
    target_defaults="kubernetes: {count: 4}",
    required_keys="kubernetes",
)
def inject_node_unlabelled(machine: SimulatedMachine) -> None:
    """The node lacks the label that the selector matches."""
    get_kubernetes_record(machine)["selected"] = False


@register_fault("node-not-ready", "kubernetes.ready", target=OKE, required_keys="kubernetes")
def inject_node_not_ready(machine: SimulatedMachine) -> None:
    """The kubelet has stopped reporting."""
    unknown_condition = build_condition(
        "Ready", "Unknown", "NodeStatusUnknown", "Kubelet stopped posting node status."
    )
    get_kubernetes_record(machine)["node"]["status"]["conditions"] = [unknown_condition]
    add_taint(machine, "node.kubernetes.io/unreachable", "NoExecute")


@register_fault("node-cordoned", "kubernetes.schedulable", target=OKE, required_keys="kubernetes")
def inject_node_cordoned(machine: SimulatedMachine) -> None:
    """The node is cordoned."""
    get_kubernetes_record(machine)["node"]["spec"]["unschedulable"] = True
    add_taint(machine, CORDON_TAINT)


@register_fault(
    "rdma-taint-stays", "kubernetes.schedulable", target=OKE, required_keys="kubernetes"
)
def inject_rdma_taint_stays(machine: SimulatedMachine) -> None:
    """The node's RDMA health check never removes its taint."""
    add_taint(machine, get_kubernetes_config(machine.group).wait_for_taints[0])


@register_fault(
    "node-os-wrong",
    "kubernetes.os",
    target=OKE,
    target_defaults="kubernetes: {os: Oracle Linux}",
    required_keys="kubernetes",
)
def inject_node_os_wrong(machine: SimulatedMachine) -> None:
    """The kubelet reports another distribution."""
    get_kubernetes_record(machine)["node"]["status"]["nodeInfo"]["osImage"] = (
        "CentOS Linux 7 (Core)"
    )


@register_fault(
    "device-plugin-crashing",
    "kubernetes.operator_pods",
    target=OKE,
    required_keys="kubernetes.operators.gpu",
)
def inject_device_plugin_crashing(machine: SimulatedMachine) -> None:
    """The GPU device plugin is in CrashLoopBackOff, so no GPU is allocatable."""
    waiting = {"reason": "CrashLoopBackOff", "message": "back-off 5m0s restarting failed container"}
    get_kubernetes_record(machine)["daemons"]["gpu"][0]["status"].update(
        conditions=[build_condition("Ready", "False")],
        containerStatuses=[{"state": {"waiting": waiting}}],
    )
    get_kubernetes_record(machine)["policies"][POLICIES["gpu"]] = "notReady"
    get_kubernetes_record(machine)["node"]["status"]["allocatable"][pod_config.GPU_RESOURCE] = "0"
    block_pod_if_unschedulable(machine)


@register_fault(
    "operator-pod-missing",
    "kubernetes.operator_pods",
    target=OKE,
    required_keys="kubernetes.operators.network",
)
def inject_operator_pod_missing(machine: SimulatedMachine) -> None:
    """One of the Network Operator's DaemonSets has no pod on the node."""
    get_kubernetes_record(machine)["daemons"]["network"].pop()


@register_fault(
    "gpu-operator-not-ready",
    "kubernetes.gpu_operator",
    target=OKE,
    required_keys="kubernetes.operators.gpu",
)
def inject_gpu_operator_not_ready(machine: SimulatedMachine) -> None:
    """The ClusterPolicy is not ready, though every node's pods are."""
    get_kubernetes_record(machine)["policies"][POLICIES["gpu"]] = "notReady"


@register_fault(
    "network-operator-error",
    "kubernetes.network_operator",
    target=OKE,
    required_keys="kubernetes.operators.network",
)
def inject_network_operator_error(machine: SimulatedMachine) -> None:
    """The NicClusterPolicy could not be applied."""
    get_kubernetes_record(machine)["policies"][POLICIES["network"]] = "error"


@register_fault(
    "mpi-operator-down",
    "kubernetes.mpi_operator",
    target=OKE,
    required_keys="kubernetes.operators.mpi",
)
def inject_mpi_operator_down(machine: SimulatedMachine) -> None:
    """The MPI Operator has no running pod."""
    get_kubernetes_record(machine)["stopped"].append("mpi")


@register_fault(
    "gpu-not-allocatable",
    "kubernetes.allocatable",
    target=OKE,
    required_keys="kubernetes gpus.count",
)
def inject_gpu_not_allocatable(machine: SimulatedMachine) -> None:
    """One GPU or MIG instance is not allocatable."""
    adjust_allocatable(machine, next(iter(pod_config.compute_gpu_resources(machine.group, 1))), -1)


@register_fault(
    "vf-not-allocatable", "kubernetes.allocatable", target=OKE, required_keys=VF_RESOURCE_KEY
)
def inject_vf_not_allocatable(machine: SimulatedMachine) -> None:
    """One virtual function is not allocatable."""
    adjust_allocatable(machine, next(iter(pod_config.compute_network_resources(machine.group))), -1)


@register_fault("vf-count-stale", "kubernetes.hardware", target=OKE, required_keys=VF_RESOURCE_KEY)
def inject_vf_count_stale(machine: SimulatedMachine) -> None:
    """The node advertises more virtual functions than it has."""
    adjust_allocatable(machine, next(iter(pod_config.compute_network_resources(machine.group))), 1)


@register_fault(
    "attachment-missing",
    "kubernetes.attachments",
    target=KOORDINATOR,
    required_keys="kubernetes.attachments",
)
def inject_attachment_missing(machine: SimulatedMachine) -> None:
    """The node's network attachment is not defined."""
    attachments = get_kubernetes_record(machine)[ATTACHMENTS]
    attachments[next(iter(attachments))] = None
    block_pod_if_unschedulable(machine)


@register_fault(
    "attachment-wrong-resource",
    "kubernetes.attachments",
    target=KOORDINATOR,
    required_keys="kubernetes.attachments",
)
def inject_attachment_wrong_resource(machine: SimulatedMachine) -> None:
    """The node's network attachment has a different resourceName than pods request."""
    attachment = next(iter(get_kubernetes_record(machine)[ATTACHMENTS].values()))
    attachment["metadata"]["annotations"][RESOURCE_NAME] = "intel.com/sriov_netdevice"
    block_pod_if_unschedulable(machine)


@register_fault(
    "pod-interface-missing",
    "kubernetes.pod_interfaces",
    target=OKE,
    required_keys="kubernetes.attachments",
)
def inject_pod_interface_missing(machine: SimulatedMachine, port: str) -> None:
    """Multus does not create one of the pod's interfaces."""
    del machine.network[machine.rdma.pop(port)["netdevs"][0]]


@register_fault(
    "pod-rdma-device-missing",
    "kubernetes.pod_rdma",
    target=OKE,
    required_keys="kubernetes.attachments",
)
def inject_pod_rdma_device_missing(machine: SimulatedMachine, port: str) -> None:
    """The pod has a virtual function's interface, but not its file in /dev/infiniband."""
    machine.rdma[port]["can_open"] = False


@register_fault(
    "pod-cannot-lock-memory", "host.locked_memory", target=OKE, required_keys="kubernetes rdma"
)
def inject_pod_cannot_lock_memory(machine: SimulatedMachine) -> None:
    """The pod was not granted IPC_LOCK."""
    machine.host.update(memlock=64 << 10, capabilities=f"{0:016x}")


@register_fault(
    "koordinator-device-stale",
    "kubernetes.koordinator_devices",
    target=KOORDINATOR,
    required_keys="kubernetes.koordinator",
)
def inject_koordinator_device_stale(machine: SimulatedMachine) -> None:
    """The Device object lists a GPU at an address where there is none."""
    get_first_device(machine)["topology"]["busID"] = "0000:ee:00.0"


@register_fault(
    "koordinator-device-unhealthy",
    "kubernetes.koordinator_devices",
    target=KOORDINATOR,
    required_keys="kubernetes.koordinator",
)
def inject_koordinator_device_unhealthy(machine: SimulatedMachine) -> None:
    """The Device object reports a GPU as unhealthy."""
    get_first_device(machine)["health"] = False


@register_fault(
    "koordinator-not-allocating",
    "kubernetes.joint_allocation",
    target=KOORDINATOR,
    required_keys="kubernetes.koordinator",
)
def inject_koordinator_not_allocating(machine: SimulatedMachine) -> None:
    """The pod runs with no allocation from Koordinator."""
    del get_kubernetes_record(machine)[PROBE_POD]["metadata"]["annotations"][ALLOCATION_ANNOTATION]


@register_fault(
    "koordinator-distant-nic",
    "kubernetes.joint_allocation",
    target=KOORDINATOR,
    required_keys="kubernetes.koordinator",
)
def inject_koordinator_distant_nic(machine: SimulatedMachine, port: str) -> None:
    """The pod's virtual function is under another PCIe switch than its GPU."""
    function = machine.pci[machine.rdma[port]["pci"]]
    new_bridges = [f"0020{hop[4:]}" for hop in function["above"]]
    for depth, (hop, old) in enumerate(zip(new_bridges, function["above"], strict=True)):
        machine.pci[hop] = {**machine.pci[old], "above": new_bridges[:depth]}
        machine.acs[hop] = machine.acs.get(old)
    function["above"] = machine.pci[function["physfn"]]["above"] = new_bridges
