"""Finds the nodes that are outside the NVLink domain of their rack.

NCCL uses the network between two nodes unless both cluster UUID and clique match.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

from pytest_fabric.core.hostlist import fold
from pytest_fabric.core.results import Finding, Severity
from pytest_fabric.hardware.nvidia.parse import Gpu, NvlinkDomain

NODES_PER_RACK = 18  # Compute trays of an NVL72.
_PROBLEM = "the node is in a different NVLink domain from other nodes of its rack"
_NEXT_STEP = (
    "Correct the partitions in the rack's Fabric Manager. If the nodes are meant to be in "
    "separate racks or partitions, state them in nccl.racks."
)

type NodesByDomain = dict[NvlinkDomain, list[str]]


def get_node_domain(gpus: Iterable[Gpu]) -> NvlinkDomain | None:
    """Return the multi-node domain of the registered GPUs, or None unless there is exactly one."""
    joined = [gpu for gpu in gpus if not gpu.fault and gpu.has_joined_fabric]
    domains = {gpu.nvlink_domain for gpu in joined if gpu.fabric_status == 0}
    return next((d for d in domains if len(domains) == 1 and not d.has_zero_uuid), None)


def check_domains(
    domain_by_node: Mapping[str, NvlinkDomain | None],
    rack_by_node: Mapping[str, str],
    unselected_nodes: Collection[str] = (),
) -> dict[str, Finding]:
    """Return a finding per misplaced node.

    `unselected_nodes`, and nodes whose domain is None, only count for the size of the cluster.
    """
    racks: dict[str | None, NodesByDomain] = defaultdict(lambda: defaultdict(list))
    for node, domain in domain_by_node.items():
        if domain:
            racks[rack_by_node.get(node)][domain].append(node)
    unassigned = racks.pop(None, {})
    unassigned_count = sum(
        node not in rack_by_node for node in (*domain_by_node, *unselected_nodes)
    )
    findings: dict[str, Finding] = {}
    for rack, domains in racks.items():
        findings.update(_check_rack(domains, f"nccl.racks: {rack}"))
    if unassigned_count <= NODES_PER_RACK:
        source = f"without nccl.racks, up to {NODES_PER_RACK} nodes are one rack"
        findings.update(_check_rack(unassigned, source))
    else:
        findings.update(_check_inferred_racks(unassigned, are_sizes_known=not unselected_nodes))
    return findings


def _check_inferred_racks(
    domains: NodesByDomain, *, are_sizes_known: bool
) -> Iterator[tuple[str, Finding]]:
    """Treat each cluster UUID as a rack, unless two of them would fit in one."""
    racks: dict[str | None, NodesByDomain] = defaultdict(dict)
    for domain, nodes in domains.items():
        racks[domain.cluster_uuid][domain] = nodes
    sizes = {uuid: sum(map(len, rack.values())) for uuid, rack in racks.items()}
    for uuid, rack in racks.items():
        if len(rack) > 1:
            yield from _check_rack(rack, "the nodes with the same cluster UUID")
            continue
        for other_uuid, other_rack in racks.items() if are_sizes_known else ():
            other_size = sizes[other_uuid]
            if other_uuid != uuid and sizes[uuid] <= other_size <= NODES_PER_RACK - sizes[uuid]:
                source = f"both domains fit in one rack of {NODES_PER_RACK} nodes"
                (domain,) = rack
                finding = _create_finding(domain, rack | other_rack, source, "unknown")
                yield from ((node, finding) for node in rack[domain])
                break


def _check_rack(domains: NodesByDomain, source: str) -> Iterator[tuple[str, Finding]]:
    """Yield a finding for each node outside the largest domain. In a tie, all nodes fail."""
    for domain, nodes in domains.items():
        if any(len(domains[other]) >= len(nodes) for other in domains if other != domain):
            finding = _create_finding(domain, domains, source, "failed")
            yield from ((node, finding) for node in nodes)


def _create_finding(
    domain: NvlinkDomain, domains: NodesByDomain, source: str, severity: Severity
) -> Finding:
    largest = max((other for other in domains if other != domain), key=lambda d: len(domains[d]))
    problem = _PROBLEM if severity == "failed" else _PROBLEM.replace(" is ", " may be ")
    actual = f"{domain} on {fold(domains[domain])}"
    expected = f"one domain; {largest} on {fold(domains[largest])}"
    return Finding(
        problem, actual, expected, source, _NEXT_STEP, severity=severity, code="rack-domain-split"
    )
