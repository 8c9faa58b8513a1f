"""Builds the API objects of a healthy simulated node and of its operators."""

import json

from pytest_fabric.backends.kubernetes import pod_config
from pytest_fabric.backends.kubernetes.parse_koordinator import ALLOCATION_ANNOTATION
from pytest_fabric.backends.kubernetes.parse_workloads import RESOURCE_NAME
from pytest_fabric.backends.kubernetes.pod_config import get_kubernetes_config
from pytest_fabric.simulator.machine import Raw, SimulatedMachine

DAEMON_SETS = {
    "gpu": ("nvidia-device-plugin-daemonset", "nvidia-container-toolkit-daemonset"),
    "network": ("sriov-device-plugin", "kube-multus-ds"),
}


def build_named_object(name: str, **metadata: object) -> Raw:
    return {"metadata": {"name": name, **metadata}}


def build_condition(kind: str, status: str, reason: str = "", message: str = "") -> Raw:
    return {"type": kind, "status": status, "reason": reason, "message": message}


def build_node(machine: SimulatedMachine, gpu_count: int) -> Raw:
    group, settings = machine.group, get_kubernetes_config(machine.group)
    devices = {
        **pod_config.compute_gpu_resources(group, gpu_count),
        **pod_config.compute_network_resources(group),
    }
    allocatable = {"pods": "110", pod_config.GPU_RESOURCE: "0", **settings.resources}
    status = {
        "allocatable": allocatable | {name: str(count) for name, count in devices.items()},
        "conditions": [build_condition("DiskPressure", "False"), build_condition("Ready", "True")],
        "nodeInfo": {"osImage": settings.os or "Ubuntu 22.04.5 LTS"},
    }
    return {**build_named_object(machine.name), "spec": {"taints": []}, "status": status}


def build_daemon_pod(name: str, machine: SimulatedMachine) -> Raw:
    owner = {"kind": "DaemonSet", "name": name}
    return {
        **build_named_object(f"{name}-{machine.number:05x}", ownerReferences=[owner]),
        "spec": {"nodeName": machine.name},
        "status": {"phase": "Running", "conditions": [build_condition("Ready", "True")]},
    }


def build_attachment(name: str, resource: str | None) -> Raw:
    config = {"cniVersion": "0.3.1", "type": "sriov"}
    return {
        "apiVersion": "k8s.cni.cncf.io/v1",
        "kind": "NetworkAttachmentDefinition",
        **build_named_object(name, annotations={RESOURCE_NAME: resource} if resource else {}),
        "spec": {"config": json.dumps(config)},
    }


def build_koordinator_devices(machine: SimulatedMachine) -> Raw:
    def build_entry(kind: str, minor: int, name: str, address: str) -> Raw:
        numa = int(machine.pci[address]["numa_node"])
        topology = {
            "busID": address,
            "nodeID": numa,
            "pcieID": f"pci0000:{numa:02x}",
            "socketID": -1,
        }
        return {"type": kind, "minor": minor, "id": name, "health": True, "topology": topology}

    uuids = {machine.get_gpu_address(gpu): gpu["UUID"] for gpu in machine.gpus}
    gpus = [
        address for address, device in machine.pci.items() if device["class"].startswith("0x03")
    ]
    devices = [
        build_entry("gpu", n, uuids.get(gpu_address, f"GPU-{gpu_address}"), gpu_address)
        for n, gpu_address in enumerate(gpus)
    ]
    for minor, port in enumerate(machine.rdma.values()):
        adapter = machine.pci[port["pci"]].get("physfn", port["pci"])
        functions = [{"vfs": [{"busID": port["pci"], "minor": -1}]}]
        devices.append({**build_entry("rdma", minor, adapter, adapter), "vfGroups": functions})
    return {
        "apiVersion": "scheduling.koordinator.sh/v1alpha1",
        "kind": "Device",
        **build_named_object(machine.name),
        "spec": {"devices": devices},
    }


def build_probe_pod(machine: SimulatedMachine) -> Raw:
    allocation = {
        "gpu": [{"minor": minor} for minor in range(len(machine.gpus))],
        "rdma": [
            {"minor": minor, "extension": {"vfs": [{"minor": -1, "busID": port["pci"]}]}}
            for minor, port in enumerate(machine.rdma.values())
        ],
    }
    annotations = (
        {ALLOCATION_ANNOTATION: json.dumps(allocation)}
        if get_kubernetes_config(machine.group).koordinator
        else {}
    )
    return build_named_object(f"fabric-simulated-{machine.number}", annotations=annotations)
