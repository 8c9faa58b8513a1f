"""Checks that an NCCL topology file is valid and matches the node.

NCCL silently ignores an entry that matches no device, so a wrong file only lowers bandwidth.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from pytest_fabric.core.results import Finding, Severity
from pytest_fabric.hardware.pci.parse_topology import NcclTopology, TopologyEntry

_BUS_ID = re.compile(r"[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
# NCCL matches these as prefixes, and defaults to Gen3, which is correct for "8.0 GT/s".
_LINK_SPEEDS = (
    *(f"{speed} GT/s" for speed in ("2.5", "5", "8", "8.0", "16", "32")),
    *(f"{speed}.0 GT/s PCIe" for speed in (5, 16, 32, 64)),
)
_NAME_BY_KIND = {"gpu": "GPU", "nic": "NIC", "other": "device"}
_REPLACE_FILE = "Install the topology file for this instance type, or correct this one."


@dataclass(frozen=True)
class PciEndpoint:
    """A GPU or NIC in the node's PCI tree."""

    address: str
    kind: Literal["gpu", "nic"]
    name: str
    numa: int | None
    switch: str | None  # The outermost upstream PCI switch. A VM often has none.
    is_fabric: bool  # A GPU, or a NIC that the target lists as a fabric port.


TopologyRule = Callable[[NcclTopology, Sequence[PciEndpoint], str], list[Finding]]


def matches_node(topology: NcclTopology, endpoints: Sequence[PciEndpoint]) -> bool:
    """Return whether no comparison of `topology` with a node's `endpoints` fails."""
    return not any(
        finding.severity == "failed"
        for rule in (check_devices, check_numa, check_locality)
        for finding in rule(topology, endpoints, "")
    )


def check_format(topology: NcclTopology, source: str, *, for_nccl: bool = True) -> list[Finding]:
    """Return the findings that do not depend on a node."""
    findings = [
        _create_entry_finding(
            "busid-invalid",
            entry,
            "topology file has a busid that NCCL cannot match",
            repr(entry.busid),
            "lower case with a 4-digit domain, such as 0000:0a:00.0",
            source,
        )
        for entry in topology.devices
        if not _BUS_ID.fullmatch(entry.busid)
    ]
    if topology.is_for_rccl:
        problem = "topology file is for AMD's RCCL, and NCCL rejects it"
        severity: Severity = "failed" if for_nccl else "warning"
        findings.append(
            _create_finding("rccl-file", problem, "version 2", "version 1", source, severity)
        )
    if not topology.gpus and not any(entry.is_untyped for entry in topology.devices):
        problem = "topology file lists no GPU"
        findings.append(
            _create_finding("no-gpu", problem, "no GPU", "every GPU of the node", source)
        )
    entries = sorted(topology.devices + topology.bridges, key=lambda entry: entry.line)
    return [*findings, *_check_duplicates(entries, source), *_check_link_speeds(entries, source)]


def _check_duplicates(entries: Iterable[TopologyEntry], source: str) -> Iterator[Finding]:
    first_by_busid: dict[str, TopologyEntry] = {}
    for entry in entries:
        if first_by_busid.setdefault(entry.busid, entry) is not entry:
            problem = "topology file has a duplicate busid"
            actual = f"{entry.busid}, as on line {first_by_busid[entry.busid].line}"
            yield _create_entry_finding(
                "busid-duplicate", entry, problem, actual, "each busid once", source
            )


def _check_link_speeds(entries: Sequence[TopologyEntry], source: str) -> Iterator[Finding]:
    # An empty link_speed is valid: NCCL writes one if sysfs has no speed.
    first_entry_by_speed = {entry.link_speed: entry for entry in reversed(entries)}
    for speed, entry in first_entry_by_speed.items():
        if speed and not speed.startswith(_LINK_SPEEDS):
            problem = "topology file has an unrecognized link_speed, which NCCL treats as Gen3"
            expected = "a value that NCCL recognizes, such as '16 GT/s' or '32.0 GT/s PCIe'"
            yield _create_entry_finding(
                "link-speed-unrecognized", entry, problem, repr(speed), expected, source, "warning"
            )


def check_devices(
    topology: NcclTopology, endpoints: Sequence[PciEndpoint], source: str
) -> list[Finding]:
    """Report entries with no device, and GPUs and fabric NICs with no entry."""
    entry_by_device = _match_entries(topology, endpoints)
    present = {entry.busid for entry in entry_by_device.values()}
    findings = [
        _create_entry_finding(
            "entry-without-device",
            entry,
            f"topology file lists a {_NAME_BY_KIND[entry.kind]} that the node does not have",
            f"no GPU or NIC at {entry.busid}",
            f"a {_NAME_BY_KIND[entry.kind]} there",
            source,
        )
        for entry in topology.devices
        if (entry.kind != "other" or entry.is_untyped) and entry.busid not in present
    ]
    for device in endpoints:
        kind_name, entry = _NAME_BY_KIND[device.kind], entry_by_device.get(device)
        if entry is None and device.is_fabric:
            problem = f"{kind_name} is missing from the topology file"
            expected = f"an entry for {device.address}"
            findings.append(
                _create_device_finding(
                    "device-without-entry", device, problem, "no entry", expected, source
                )
            )
        elif entry and entry.kind != device.kind and not entry.is_untyped:
            problem = f"topology file has the wrong PCI class for a {kind_name}"
            actual = f"a {_NAME_BY_KIND[entry.kind]} of class {entry.pci_class} (line {entry.line})"
            findings.append(
                _create_device_finding(
                    "wrong-class", device, problem, actual, f"a {kind_name}", source
                )
            )
    return [*findings, *_check_nic_names(topology, entry_by_device, source)]


def _check_nic_names(
    topology: NcclTopology, entry_by_device: dict[PciEndpoint, TopologyEntry], source: str
) -> Iterator[Finding]:
    """Report a <net> name under the wrong entry. NCCL matches a NIC by name before busid."""
    by_name = {name: entry for entry in topology.devices for name in entry.nets}
    for device, entry in entry_by_device.items():
        named_entry = by_name.get(device.name.partition(":")[0], entry)
        is_same_location = named_entry.numa == entry.numa and named_entry.bridges == entry.bridges
        if device.is_fabric and not is_same_location:
            problem = "topology file assigns a NIC's name to another device"
            actual = f"the name under {named_entry.busid} (line {named_entry.line})"
            yield _create_device_finding(
                "wrong-nic-name", device, problem, actual, f"under {entry.busid}", source
            )


def check_numa(
    topology: NcclTopology, endpoints: Sequence[PciEndpoint], source: str
) -> list[Finding]:
    """Compare each entry's NUMA node with that in sysfs, if sysfs reports one."""
    return [
        _create_device_finding(
            "wrong-numa-node",
            device,
            f"topology file assigns a {_NAME_BY_KIND[device.kind]} to the wrong NUMA node",
            f"NUMA node {-1 if entry.numa is None else entry.numa} (line {entry.line})",
            f"NUMA node {device.numa}, as the node reports",
            source,
            "failed" if device.is_fabric else "warning",
        )
        for device, entry in _match_entries(topology, endpoints).items()
        if device.numa not in (None, -1, entry.numa)
    ]


def check_locality(
    topology: NcclTopology, endpoints: Sequence[PciEndpoint], source: str
) -> list[Finding]:
    """Check GPU-NIC affinity. By default, GPUDirect RDMA needs a common PCI switch or C2C."""
    if any(device.switch for device in endpoints):
        return list(_check_against_switches(_match_entries(topology, endpoints), source))
    by_busid = {
        entry.busid: device for device, entry in _match_entries(topology, endpoints).items()
    }
    kinds = {
        entry: by_busid[entry.busid].kind if entry.busid in by_busid else entry.kind
        for entry in topology.devices
    }
    nics = [entry for entry, kind in kinds.items() if kind == "nic"]
    if not nics or not topology.bridges:
        return []
    return [
        _create_missing_nic_finding(
            by_busid[gpu.busid].name if gpu.busid in by_busid else gpu.busid, gpu, source
        )
        for gpu, kind in kinds.items()
        if kind == "gpu" and not any(_supports_gpudirect(gpu, nic) for nic in nics)
    ]


def _check_against_switches(
    entry_by_device: dict[PciEndpoint, TopologyEntry], source: str
) -> Iterator[Finding]:
    """Compare with the node's PCI switches. A file may split one switch into GPU-NIC pairs."""
    gpus = [device for device in entry_by_device if device.kind == "gpu"]
    nics = [device for device in entry_by_device if device.kind == "nic" and device.is_fabric]
    paired: set[PciEndpoint] = set()
    reported: set[PciEndpoint] = set()
    for gpu in gpus:
        local_nics = [nic for nic in nics if gpu.switch and nic.switch == gpu.switch]
        listed_nics = [
            nic for nic in nics if _has_common_bridge(entry_by_device[gpu], entry_by_device[nic])
        ]
        paired.update(listed_nics)
        if not set(listed_nics) <= set(local_nics):
            problem = "topology file pairs a GPU with a NIC that is not on its PCI switch"
            actual = f"{_format_names(listed_nics)} (line {entry_by_device[gpu].line})"
            yield _create_device_finding(
                "wrong-nic-pairing",
                gpu,
                problem,
                actual,
                f"{_format_names(local_nics)}, as on the node",
                source,
            )
            reported.update(local_nics)
        elif local_nics and not listed_nics:
            yield _create_missing_nic_finding(gpu.name, entry_by_device[gpu], source)
            reported.update(local_nics)
    for nic in nics:
        local_gpus = [gpu for gpu in gpus if nic.switch and gpu.switch == nic.switch]
        if local_gpus and nic not in paired | reported:
            problem = "topology file separates a NIC from the GPUs on its PCI switch"
            actual = f"no GPU under a common bridge (line {entry_by_device[nic].line})"
            yield _create_device_finding(
                "nic-without-gpu",
                nic,
                problem,
                actual,
                f"{_format_names(local_gpus)}, as on the node",
                source,
            )


def check_counts(
    topology: NcclTopology, gpu_count: int | None, port_count: int | None, source: str
) -> list[Finding]:
    """Check that the file has `gpu_count` GPUs, and enough NICs for `port_count` fabric ports."""
    untyped_count = sum(entry.is_untyped for entry in topology.devices)
    if untyped_count and (gpu_count is not None or port_count is not None):
        problem = "topology file has no PCI classes, so GPUs and NICs cannot be counted"
        next_step = "Check the file on a node, where sysfs provides the classes."
        actual = f"{untyped_count} devices without a class"
        return [
            Finding(
                problem, actual, "", source, next_step, severity="unknown", code="class-missing"
            )
        ]
    findings = []
    if gpu_count is not None and len(topology.gpus) != gpu_count:
        problem = "topology file lists the wrong number of GPUs"
        findings.append(
            _create_finding(
                "wrong-gpu-count", problem, str(len(topology.gpus)), str(gpu_count), source
            )
        )
    if port_count is not None:
        findings += _check_port_count(topology, port_count, source)
    return findings


def _check_port_count(topology: NcclTopology, port_count: int, source: str) -> list[Finding]:
    minimum_port_count = sum(len(entry.nets) or 1 for entry in topology.nics)
    dual_port_count = sum(len(entry.nets) or 2 for entry in topology.nics)
    matches_if_dual_port = dual_port_count == port_count
    if minimum_port_count >= port_count or (
        matches_if_dual_port and len(topology.nics) >= len(topology.gpus)
    ):
        return []
    return [
        _create_finding(
            "too-few-nics",
            "topology file lists too few NICs"
            + (", unless each has two ports" if matches_if_dual_port else ""),
            f"{len(topology.nics)} NICs",
            f"NICs for {port_count} fabric ports",
            source,
            "unknown" if matches_if_dual_port else "failed",
        )
    ]


def _match_entries(
    topology: NcclTopology, endpoints: Sequence[PciEndpoint]
) -> dict[PciEndpoint, TopologyEntry]:
    """Return the topology entry of each of `endpoints` that has one."""
    by_busid = {entry.busid: entry for entry in reversed(topology.devices)}
    entry_by_device = {}
    for device in endpoints:
        entry = by_busid.get(device.address)
        if entry is None and device.kind == "nic":
            # NCCL merges a NIC's ports into function 0, and its virtual functions into device 0.
            merged = by_busid.get(device.address[:-1] + "0")
            merged = merged or by_busid.get(device.address[:-4] + "00.0")
            entry = merged if merged and (merged.kind == "nic" or merged.is_untyped) else None
        if entry:
            entry_by_device[device] = entry
    return entry_by_device


def _has_common_bridge(first: TopologyEntry, second: TopologyEntry) -> bool:
    return bool(first.bridges) and first.bridges[:1] == second.bridges[:1]


def _supports_gpudirect(gpu: TopologyEntry, nic: TopologyEntry) -> bool:
    return _has_common_bridge(gpu, nic) or (gpu.has_c2c and gpu.numa == nic.numa)


def _format_names(devices: Sequence[PciEndpoint]) -> str:
    return ", ".join(device.name for device in devices) or "none"


def _create_missing_nic_finding(name: str, gpu: TopologyEntry, source: str) -> Finding:
    common_parent = "CPU" if gpu.has_c2c else "PCI bridge"
    return Finding(
        f"topology file has no NIC under a GPU's {common_parent}",
        f"no local NIC (line {gpu.line})",
        f"a NIC under the same {common_parent}, without which NCCL disables GPUDirect RDMA",
        source,
        _REPLACE_FILE,
        device=name,
        part=gpu.busid,
        code="gpu-without-nic",
    )


def _create_finding(
    code: str, problem: str, actual: str, expected: str, source: str, severity: Severity = "failed"
) -> Finding:
    return Finding(problem, actual, expected, source, _REPLACE_FILE, severity=severity, code=code)


def _create_entry_finding(
    code: str,
    entry: TopologyEntry,
    problem: str,
    actual: str,
    expected: str,
    source: str,
    severity: Severity = "failed",
) -> Finding:
    actual = f"{actual} (line {entry.line})"
    finding = _create_finding(code, problem, actual, expected, source, severity)
    return replace(finding, device=entry.busid)


def _create_device_finding(
    code: str,
    device: PciEndpoint,
    problem: str,
    actual: str,
    expected: str,
    source: str,
    severity: Severity = "failed",
) -> Finding:
    finding = _create_finding(code, problem, actual, expected, source, severity)
    return replace(finding, device=device.name, part=device.address)
