"""Tests how a port selects its network provider, including one that a site registers."""

import pytest

from pytest_fabric.core.errors import NotApplicable, Unknown
from pytest_fabric.core.raw_data import RawData
from pytest_fabric.core.registry import activate_registry
from pytest_fabric.hardware.counter_rules import check_port_counters
from pytest_fabric.hardware.growth_limit import GrowthLimit
from pytest_fabric.hardware.rdma.fabric_topology import get_port_address
from pytest_fabric.hardware.rdma.infiniband import InfinibandProvider
from pytest_fabric.hardware.rdma.parse import RdmaPort
from pytest_fabric.hardware.rdma.provider import PortCounter, get_provider, list_link_names

SITE_COUNTERS = {
    "rx_drops": PortCounter("hw_counters/rx_drops", 64, GrowthLimit(10), "Replace it.")
}


class SiteProvider(InfinibandProvider):
    name = display_name = "site"
    link_layer = "Unknown"
    has_subnet_manager = False
    counters = SITE_COUNTERS


SITE_PROVIDER = SiteProvider()


@pytest.fixture
def site_provider():
    def register(registry):
        registry.network_providers.add("site", f"{__name__}:SITE_PROVIDER")

    deactivate = activate_registry([register])
    yield SITE_PROVIDER
    deactivate()


def create_port(link_layer, **readings):
    return RdmaPort("hca0:1", RawData({"link_layer": link_layer, "state": "4: ACTIVE", **readings}))


@pytest.mark.parametrize(
    ("link_layer", "link"),
    [("InfiniBand", "infiniband"), ("Ethernet", "roce"), ("Ethernet", "ethernet")],
)
def test_link_layer_selects_provider(link_layer, link):
    assert create_port(link_layer).provider is get_provider(link)


def test_unregistered_link_layer_is_unknown_but_keeps_standard_counters():
    port = create_port("Unknown", **{"counters/link_downed": "3"})
    with pytest.raises(Unknown, match="link_layer"):
        _ = port.provider
    assert port.get_counter("link_downed") == 3


def test_registered_provider_claims_its_ports(site_provider):
    port = create_port("Unknown")
    assert "site" in list_link_names()
    assert port.provider is get_provider("site") is site_provider
    with pytest.raises(NotApplicable, match="does not support site"):
        get_port_address(port)


@pytest.mark.parametrize(("count", "expected_codes"), [(10, []), (11, ["growth-rx-drops"])])
def test_registered_provider_supplies_counter_limits(site_provider, count, expected_codes):
    before, after = (
        create_port("Unknown", **{"hw_counters/rx_drops": str(value)}) for value in (0, count)
    )
    assert [
        finding.code for finding in check_port_counters(before, after, 60, {})
    ] == expected_codes


@pytest.mark.parametrize(
    ("nccl_env", "expected_arguments"),
    [
        ({}, ["-x", "3"]),
        ({"NCCL_IB_GID_INDEX": "11", "NCCL_IB_TC": "106"}, ["-x", "11", "--tclass=106"]),
        ({"NCCL_IB_GID_INDEX": "1"}, ["-x", "3"]),
    ],
)
def test_roce_perftest_uses_a_routable_gid(nccl_env, expected_arguments):
    gids = {
        index: {"gid": prefix + ":0000" * 7, "type": "RoCE v2", "netdev": "eth0"}
        for index, prefix in (("1", "fe80"), ("11", "2001"), ("3", "2001"))
    }
    port = create_port("Ethernet", gids=gids)
    assert port.provider.build_perftest_arguments(port, nccl_env) == expected_arguments
