"""Compares the discovered fabric with the cabling plan, and with a rail-optimized layout."""

from collections import Counter
from collections.abc import Iterator

from pytest_fabric.core.errors import Unknown
from pytest_fabric.core.hostlist import fold
from pytest_fabric.core.results import Finding
from pytest_fabric.hardware.node import Node
from pytest_fabric.hardware.rdma.cabling_plan import (
    CableEndpoint,
    PlannedCable,
    create_node_endpoint,
)
from pytest_fabric.hardware.rdma.fabric_topology import FabricTopology, HostPort, get_port_address
from pytest_fabric.hardware.rdma.parse import RdmaPort
from pytest_fabric.hardware.rdma.parse_subnet import PortAddress

# A port that is alone on its leaf is miscabled if the node's median leaf has this many nodes.
_MIN_NODES_PER_LEAF = 3


def check_host_cable(topology: FabricTopology, node: Node, port: RdmaPort) -> Iterator[Finding]:
    """Check that `port` of `node` is connected to its planned switch port."""
    address = get_port_address(port)
    planned = topology.plan.get(create_node_endpoint(node.name, port.name))
    if planned is None:
        raise Unknown("the cabling plan has no entry for the port", "Add it to the plan.")
    yield from _compare_with_plan(topology, address, planned)


def check_switch_cable(topology: FabricTopology, endpoint: CableEndpoint) -> Iterator[Finding]:
    """Check that the switch port `endpoint` is connected to its planned peer."""
    planned = topology.plan[endpoint]
    if address := topology.resolve_endpoint(endpoint):
        yield from _compare_with_plan(topology, address, planned)
    else:
        yield Finding(
            "planned switch was not discovered",
            "no such switch",
            f"a cable to {planned.remote}",
            planned.source,
            "Check its power and its cables, and its name in the plan.",
            code="switch-missing",
        )


def _compare_with_plan(
    topology: FabricTopology, address: PortAddress, planned: PlannedCable
) -> Iterator[Finding]:
    remote = planned.remote
    actual, expected = topology.get_remote_port(address), topology.resolve_endpoint(remote)
    if actual is not None and actual == expected:
        return
    if expected is None:
        next_step = f"No switch '{remote.display_name}' was discovered. Check it, and the plan."
    elif (current_peer := topology.get_remote_port(expected)) is None:
        next_step = f"Connect it to {remote}, which has no link. If it is connected, replace it."
    else:
        next_step = f"Move it to {remote}, now connected to {topology.format_port(current_peer)}."
    yield Finding(
        "cable is connected to the wrong port" if actual else "planned cable has no link",
        topology.format_port(actual),
        str(remote),
        planned.source,
        next_step,
        code="miscabled" if actual else "link-down",
    )


def check_rail(
    topology: FabricTopology, node: Node, port: RdmaPort, source: str
) -> Iterator[Finding]:
    """Check that `port` of `node` is on a leaf switch of its own rail."""
    leaf_port = topology.get_leaf_port(get_port_address(port))
    if mismatch := _find_rail_mismatch(topology, HostPort(node, port), leaf_port):
        reason, is_conclusive = mismatch
        yield Finding(
            "port is not connected to a leaf switch of its rail"
            if is_conclusive
            else "rails are mixed, and no majority identifies the wrong cable",
            f"{topology.format_port(leaf_port)}, {reason}",
            f"the leaf switch of {port.name} on the neighboring nodes",
            source,
            "Move the cable. If rails are meant to share a leaf, set cabling.rails_per_leaf.",
            severity="failed" if is_conclusive else "unknown",
            code="wrong-rail" if is_conclusive else "rails-mixed",
        )


def _find_rail_mismatch(
    topology: FabricTopology, host_port: HostPort, leaf_port: PortAddress
) -> tuple[str, bool] | None:
    """Return why the leaf is wrong, and whether the cable of `host_port` is the proven cause."""
    node, rails_per_leaf = host_port.node, topology.settings.rails_per_leaf
    peers = [
        peer
        for peer in topology.host_ports_by_leaf[leaf_port.guid]
        if len(peer.node.group.ports) == len(node.group.ports)
    ]
    port_counts = Counter(peer.rail for peer in peers)
    port_count = port_counts.pop(host_port.rail, 0)
    competing_rails = [rail for rail, count in port_counts.items() if count >= port_count]
    if len(competing_rails) >= rails_per_leaf:
        is_minority = sum(count > port_count for count in port_counts.values()) >= rails_per_leaf
        exceeds_leaf_share = sum(peer.node is node for peer in peers) > rails_per_leaf
        names = fold(node.group.ports[rail] for rail in competing_rails)
        return f"which serves the rail of {names}", is_minority or exceeds_leaf_share
    subnets = topology.count_rail_subnets(host_port)
    same_subnet_count = subnets[topology.find_subnet(get_port_address(host_port.port).guid)]
    if len(subnets) > 1 and same_subnet_count <= subnets.most_common(2)[1][1]:
        is_minority = same_subnet_count < max(subnets.values())
        return "on another subnet than the rest of its rail", is_minority
    if len(peers) == 1 and topology.compute_median_nodes_per_leaf(node) >= _MIN_NODES_PER_LEAF:
        return "which serves no other node", True
    return None
