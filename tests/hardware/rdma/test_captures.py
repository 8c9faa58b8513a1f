"""Runs the agent's readers and the checks on sysfs trees built from captures of RDMA ports."""

import pytest

from tests.corpus import list_captures
from tests.hardware.rdma import listings
from tests.lab.hardware import needs_gcc

pytestmark = needs_gcc
CAPTURES_WITH_RATE = [
    capture
    for pattern in ("ibstat*", "sysfs-h100*", "sysfs-procfs*", "sysfs-node*", "sysfs-qlogic*")
    for capture in list_captures("rdma", pattern)
]


def load_ports(path):
    return getattr(listings, f"from_{path.name.partition('-')[0]}")(path.read_text())


def create_node(bench, ports, fabric, **expectations):
    harness = bench(
        expect={"gpus": {"count": 1}, "rdma": {"devices": list(fabric), **expectations}}
    )
    harness.machine.rdma = ports
    return harness


def normalize_port_names(names):
    return sorted(name if ":" in name else f"{name}:1" for name in names)


@pytest.mark.parametrize(("path", "expect"), CAPTURES_WITH_RATE)
def test_states_and_rates(make_harness, path, expect):
    """The fabric is the largest set of identical ports, plus the down ports of a faulty capture."""
    kinds = {
        kind: normalize_port_names(names)
        for kind, names in expect["active_by_layer_and_gbps"].items()
    }
    down = normalize_port_names(expect["not_active"])
    kind = max(kinds, key=lambda kind: len(kinds[kind]), default="InfiniBand 40")
    layer, gbps = kind.split()
    broken = down if expect["healthy"] is False else []
    link = "roce" if layer == "Ethernet" else "infiniband"
    harness = create_node(
        make_harness, load_ports(path), kinds.get(kind, []) + broken, link=link, rate=int(gbps)
    )

    ports, active = harness.read_node().ports, {}
    for name, port in sorted(ports.items()):
        if port.is_active:
            active.setdefault(f"{port.link_layer} {port.rate_gbps:g}", []).append(name)
    assert (len(ports), active) == (expect["ports"], kinds)
    assert sorted(name for name, port in ports.items() if not port.is_active) == down
    for name in normalize_port_names(expect.get("vfs", ())):
        assert ports[name].guid is None
    alarms = harness.list_findings(("rdma.devices", "rdma.port_", "rdma.link_layer"))
    assert alarms == ({("rdma.port_state", "failed"): broken} if broken else {})
    assert harness.get_result("rdma.port_rate").outcome == ("unknown" if broken else "passed")


@pytest.mark.parametrize(("path", "expect"), list_captures("rdma", "*no-sm*"))
def test_init_state_points_to_subnet_manager(make_harness, path, expect):
    harness = create_node(make_harness, load_ports(path), expect["not_active"])
    harness.read_node()
    assert "subnet manager" in harness.get_result("rdma.port_state").findings[0].next


@pytest.mark.parametrize(("path", "expect"), list_captures("rdma", "sysfs-h100*"))
@pytest.mark.parametrize(("limit", "severity"), [(None, None), (5, "failed"), (1000, "unknown")])
def test_saturated_counter_is_reported_only_with_max_errors(
    make_harness, path, expect, limit, severity
):
    fabric = expect["active_by_layer_and_gbps"]["InfiniBand 400"]
    limits = {"max_errors": {"link_downed": limit}} if limit else {}
    harness = create_node(make_harness, load_ports(path), fabric, **limits)
    ports = harness.read_node().ports
    assert sorted({port.firmware for port in ports.values()}) == expect["firmware"]
    saturated = [name for name in fabric if ports[name].is_counter_saturated("link_downed")]
    assert saturated == list(expect["link_downed"])
    # The capture has no GUIDs.
    alarms = {
        key: devices
        for key, devices in harness.list_findings().items()
        if key[0] != "rdma.distinct"
    }
    assert alarms == ({("rdma.error_counters", severity): saturated} if limit else {})


@pytest.mark.parametrize(("path", "expect"), list_captures("rdma", "*iwarp*"))
def test_unavailable_counter_is_unknown(make_harness, path, expect):
    harness = create_node(make_harness, load_ports(path), ["i40iw0"], max_errors={"link_downed": 5})
    harness.read_node()
    assert harness.list_findings(("rdma.error_counters",)) == {
        ("rdma.error_counters", "unknown"): ["i40iw0:1"]
    }


@pytest.mark.parametrize(("path", "expect"), list_captures("rdma", "ibv_devinfo*"))
def test_ports_by_number(make_harness, path, expect):
    harness = create_node(make_harness, load_ports(path), expect["ports"])
    read = {name: f"PORT_{p.state} {p.link_layer}" for name, p in harness.read_node().ports.items()}
    assert read == {name: text.partition(" mtu")[0] for name, text in expect["ports"].items()}
    down = [name for name, text in read.items() if "DOWN" in text]
    alarms = harness.list_findings(("rdma.port_state", "rdma.gids"))
    assert {key: sorted(devices) for key, devices in alarms.items()} == (
        {("rdma.port_state", "failed"): down} if down else {}
    )


@pytest.mark.parametrize(("path", "expect"), list_captures("rdma", "show_gids*"))
def test_gids(make_harness, path, expect):
    harness = create_node(make_harness, load_ports(path), [expect["device"]])
    (port,) = harness.read_node().fabric_ports
    usable = [gid.index for gid in port.gids if gid.is_roce_v2 and gid.is_routable]
    assert (len(port.gids), usable) == (expect["gids"], [expect["roce_v2_ipv4_index"]])
    assert port.netdevs == [expect["netdev"]]
    assert harness.get_result("rdma.gids").outcome == "passed"


@pytest.mark.parametrize(("path", "expect"), list_captures("rdma", "ibdev2netdev*"))
def test_names_of_adapters_and_their_interfaces(make_harness, path, expect):
    captured = load_ports(path)
    harness = create_node(make_harness, captured, captured)
    for port, address in zip(captured.values(), harness.machine.pci, strict=False):
        port["pci"] = address
    ports = harness.read_node().ports
    assert {name: port.netdevs for name, port in ports.items()} == {
        name: port["netdevs"] for name, port in captured.items()
    }
    down = harness.list_findings(("rdma.port_state",))["rdma.port_state", "failed"]
    assert sorted(down) == normalize_port_names(expect.get("down") or expect["vfs_down"])
