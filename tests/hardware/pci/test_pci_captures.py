"""Runs the agent and the checks on sysfs trees that are derived from lspci captures."""

import pytest

from tests.corpus import list_captures
from tests.hardware.pci_listings import from_lspci
from tests.lab.hardware import needs_gcc

pytestmark = needs_gcc
GENERATIONS = {"2.5": 1, "8.0": 3, "16.0": 4, "32.0": 5}
BARE_METAL = list_captures("pci", "*h100x8-baremetal*")


def build_harness(bench, path):
    """Make each Mellanox function a fabric port, and give NVML lspci's link of each GPU."""
    pci, acs = from_lspci(path)
    nvidia = [address for address, device in pci.items() if device["vendor"] == "0x10de"]
    gpus = [address for address in nvidia if pci[address]["class"].startswith("0x03")]
    nics = [a for a, d in pci.items() if d["vendor"] == "0x15b3" and d["class"].startswith("0x02")]
    expect = {"gpus": {"count": len(gpus) or 1}}
    if nics:
        expect["rdma"] = {"devices": [f"mlx5_{n}" for n in range(len(nics))]}
    harness = bench(expect=expect)
    machine = harness.machine
    machine.pci, machine.acs = pci if gpus else {**machine.pci, **pci}, acs
    machine.host["hypervisor"] = "Virtual Function" in path.read_text()
    for port, address in zip(machine.rdma.values(), nics, strict=True):
        port["pci"] = address
    for gpu, address in zip(machine.gpus, gpus, strict=False):
        gpu["PciInfo"]["busId"] = f"0000{address.upper()}"
        for prefix, call in (("max", "MaxPcieLink"), ("current", "CurrPcieLink")):
            if speed := pci[address].get(f"{prefix}_link_speed"):
                gpu[f"{call}Generation"] = GENERATIONS[speed.split()[0]]
                gpu[f"{call}Width"] = int(pci[address][f"{prefix}_link_width"])
    return harness


@pytest.mark.parametrize(("path", "expect"), list_captures("pci", "lspci-vvv-*"))
def test_healthy_and_idle_links_have_no_finding(make_harness, path, expect):
    harness = build_harness(make_harness, path)
    node = harness.read_node()
    assert len(node.pci.list_devices("gpu")) == (expect["gpus"] or 1)  # At least a simulated one.
    assert len(node.pci.list_devices("nvswitch")) == expect.get("nvswitches", 0)
    assert len(node.ports) == expect["mellanox_functions"]
    linkless = sum(n for state, n in expect["mellanox_lnksta"].items() if "Width x0" in state)
    assert sum(not node.pci[port.address].has_link for port in node.ports.values()) == linkless
    controls = harness.sections["acs"]["found"]
    redirecting = [address[5:] for address, bits in controls.items() if bits and bits & 0x4]
    assert redirecting == expect["acs_reqredir_on"]
    assert harness.list_findings(("pcie.",)) == {}
    assert {harness.get_result(f"pcie.{check}").outcome for check in ("width", "speed")} == {
        "passed"
    }


@pytest.mark.parametrize(("path", "expect"), BARE_METAL)
def test_acs_counts_only_above_gpus_and_adapters(make_harness, path, expect):
    harness = build_harness(make_harness, path)
    node = harness.read_node()
    assert harness.get_result("pcie.acs").outcome == "passed"
    port = node.pci[node.gpus[3].address].upstream_bridges[-1]
    harness.machine.acs[port] = 0x1D
    harness.read_node()
    assert harness.list_findings(("pcie.",)) == {("pcie.acs", "failed"): [port]}


@pytest.mark.parametrize(("path", "expect"), BARE_METAL)
def test_downgraded_uplink_is_reported_once(make_harness, path, expect):
    harness = build_harness(make_harness, path)
    bridges = harness.machine.pci[harness.machine.get_gpu_address(harness.machine.gpus[3])]["above"]
    for end in bridges[:2]:
        harness.machine.pci[end]["current_link_width"] = "8"
    harness.read_node()
    assert harness.list_findings(("pcie.",)) == {("pcie.width", "failed"): ["GPU3"]}
    assert bridges[1] in harness.get_result("pcie.width").findings[0].found


@pytest.mark.parametrize(("path", "expect"), list_captures("pci", "lspci-gb200*"))
def test_bridges_of_nvidia_and_mellanox_are_no_gpus_or_adapters(make_harness, path, expect):
    tree = build_harness(make_harness, path).read_node().pci
    assert (len(tree.list_devices("gpu")), tree.list_devices("nvswitch")) == (expect["gpus"], [])
    classes = [nic.readings.get_text("class") for nic in tree.list_devices("nic")]
    assert classes.count("0x020700") == expect["infiniband_controllers"]
