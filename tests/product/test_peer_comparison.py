"""Defects that only peers reveal: slow PCIe links, lost NVLinks, split NVLink domains."""

from datetime import date

import pytest

from pytest_fabric.hardware.nvidia.simulate import join_rack
from pytest_fabric.hardware.pci.simulate import format_link_speed
from pytest_fabric.runner.cluster import Cluster
from pytest_fabric.runner.target_loading import open_target
from pytest_fabric.simulator.cluster import SimulatedCluster
from pytest_fabric.simulator.faults import FAULTS
from tests.hardware.evidence import UnjournalledEvidence
from tests.running import write_target

TWO_RACKS = {"racks": {"a": "gpu[01-03]", "b": "gpu[04-06]"}}


@pytest.fixture
def create_cluster(tmp_path):
    """Return the simulated machines, and a function from a check to its results by node."""

    def create(node_count=3, **keys):
        path = write_target(tmp_path, nodes=f"gpu[01-{node_count:02}]", **keys)
        target = open_target(str(path))
        simulated = SimulatedCluster(target)
        evidence = UnjournalledEvidence(simulated, lambda _, response: response)
        evaluator = Cluster(target, evidence, date.today(), "standard").evaluator

        def evaluate(check):
            return {node: evaluator.get_result(check, node) for node in target.nodes}

        return simulated.machines, evaluate

    return create


def get_alarms(results):
    return {node: result.outcome for node, result in results.items() if result.outcome != "passed"}


def downgrade_gpus(machine, gpus=None):
    for gpu in gpus or machine.gpus:
        FAULTS["gpu-pcie-downgraded"].inject(machine, gpu)


@pytest.mark.parametrize(
    "keys",
    [
        {"extends": "hgx-h200"},
        {"extends": "hgx-h200", "expect": {"gpus": {"pcie_generation": 4}}},
        {"extends": "crusoe-a100"},
        {"description": "no expectations"},
    ],
)
def test_one_downgraded_gpu_fails(create_cluster, keys):
    machines, evaluate = create_cluster(**keys)
    machines["gpu02"].gpus[5]["MaxPcieLinkGeneration"] -= 1
    results = evaluate("pcie.speed")
    assert get_alarms(results) == {"gpu02": "failed"}
    assert [finding.device for finding in results["gpu02"].findings] == ["GPU5"]


def test_downgraded_nodes_fail_even_in_majority(create_cluster):
    machines, evaluate = create_cluster(extends="hgx-h200")
    downgrade_gpus(machines["gpu01"])
    downgrade_gpus(machines["gpu02"])
    assert get_alarms(evaluate("pcie.speed")) == {"gpu01": "failed", "gpu02": "failed"}


def test_uniform_gen4_platform_passes_with_warning(create_cluster):
    machines, evaluate = create_cluster(extends="hgx-h200")
    for machine in machines.values():
        downgrade_gpus(machine)
    assert get_alarms(evaluate("pcie.speed")) == dict.fromkeys(machines, "warning")
    assert get_alarms(evaluate("load.cuda_host_copies")) == {}


def test_downgraded_gpu_keeps_h2d_threshold_of_peers(create_cluster):
    machines, evaluate = create_cluster(extends="hgx-h200", skip={"pcie.speed": "not in scope"})
    downgrade_gpus(machines["gpu02"], machines["gpu02"].gpus[5:6])
    (finding,) = evaluate("load.cuda_host_copies")["gpu02"].findings
    assert (finding.device, finding.expected) == ("GPU5", "at least 38.4 GB/s")


def test_narrow_slot_fails_without_expected_width(create_cluster):
    machines, evaluate = create_cluster(description="no expectations")
    machines["gpu02"].gpus[5].update(MaxPcieLinkWidth=8, CurrPcieLinkWidth=8)
    assert get_alarms(evaluate("pcie.width")) == {"gpu02": "failed"}


@pytest.mark.parametrize("is_virtual", [False, True])
def test_adapter_in_downgraded_slot_fails(create_cluster, is_virtual):
    machines, evaluate = create_cluster(extends="hgx-h200")
    for machine in machines.values():
        machine.host["hypervisor"] = is_virtual
    machine = machines["gpu02"]
    adapter = machine.pci[next(iter(machine.rdma.values()))["pci"]]
    adapter["current_link_speed"] = format_link_speed(4)
    machine.pci[adapter["above"][-1]]["max_link_speed"] = format_link_speed(4)
    assert get_alarms(evaluate("pcie.speed")) == {"gpu02": "failed"}


@pytest.mark.parametrize(("gpu_count", "outcome"), [(1, "failed"), (8, "warning")])
def test_inactive_nvlink_fails_unless_identical_on_all_gpus(create_cluster, gpu_count, outcome):
    machines, evaluate = create_cluster(1, description="no expectations")
    for gpu in machines["gpu01"].gpus[:gpu_count]:
        FAULTS["nvlink-down"].inject(machines["gpu01"], gpu)
    assert get_alarms(evaluate("nvlink.links")) == {"gpu01": outcome}


def test_nvlink_down_on_all_gpus_of_nvswitch_board_fails(create_cluster):
    board = create_cluster(1, extends="dgx-a100")[0]["gpu01"]
    machines, evaluate = create_cluster(1, description="no expectations")
    machine = machines["gpu01"]
    machine.pci, machine.nvml, machine.processes = board.pci, board.nvml, board.processes
    for gpu in machine.gpus:
        FAULTS["nvlink-down"].inject(machine, gpu)
    assert get_alarms(evaluate("nvlink.links")) == {"gpu01": "failed"}


@pytest.mark.parametrize(("node_count", "nccl"), [(18, {}), (20, {}), (54, {}), (6, TWO_RACKS)])
def test_whole_racks_pass(create_cluster, node_count, nccl):
    _, evaluate = create_cluster(node_count, extends="gb200-nvl72", nccl=nccl)
    assert get_alarms(evaluate("nvlink.fabric")) == {}


@pytest.mark.parametrize(
    ("node_count", "nccl", "difference", "outcome"),
    [
        (6, {}, "clique", "failed"),
        (6, {}, "uuid", "failed"),
        (6, TWO_RACKS, "clique", "failed"),
        (6, TWO_RACKS, "uuid", "failed"),
        (36, {}, "clique", "failed"),
        (36, {}, "uuid", "unknown"),
    ],
)
def test_node_outside_rack_domain_is_named(create_cluster, node_count, nccl, difference, outcome):
    machines, evaluate = create_cluster(node_count, extends="gb200-nvl72", nccl=nccl)
    if difference == "clique":
        FAULTS["nvlink-domain-split"].inject(machines["gpu05"])
    else:
        join_rack(machines["gpu05"], "other")
    results = evaluate("nvlink.fabric")
    assert get_alarms(results) == {"gpu05": outcome}
    assert results["gpu05"].findings[0].found.endswith("on gpu05")


def test_even_split_fails_both_halves(create_cluster):
    machines, evaluate = create_cluster(4, extends="gb200-nvl72")
    for node in ("gpu03", "gpu04"):
        FAULTS["nvlink-domain-split"].inject(machines[node])
    results = evaluate("nvlink.fabric")
    assert get_alarms(results) == dict.fromkeys(machines, "failed")
    assert results["gpu01"].findings[0].expected.endswith("clique 2 on gpu[03-04]")


@pytest.mark.parametrize(
    "fields",
    [{"state": 2}, {"status": 27}, {"clusterUuid": "00000000-0000-0000-0000-000000000000"}],
)
def test_incomplete_registration_fails_only_its_nodes(create_cluster, fields):
    machines, evaluate = create_cluster(extends="gb200-nvl72")
    for gpu in (*machines["gpu01"].gpus, *machines["gpu02"].gpus):
        gpu["GpuFabricInfo"].update(fields, cliqueId=0)
    assert get_alarms(evaluate("nvlink.fabric")) == {"gpu01": "failed", "gpu02": "failed"}


def test_route_warning_of_driver_570_does_not_hide_split(create_cluster):
    machines, evaluate = create_cluster(extends="gb200-nvl72")
    FAULTS["nvlink-domain-split"].inject(machines["gpu02"])
    for gpu in machines["gpu02"].gpus:
        gpu["GpuFabricInfo"]["healthMask"] = 0x9A
        del gpu["GpuFabricInfo"]["healthSummary"]
    assert get_alarms(evaluate("nvlink.fabric")) == {"gpu02": "failed"}


def test_hgx_nodes_may_have_different_cliques(create_cluster):
    machines, evaluate = create_cluster(extends="hgx-b200")
    for gpu in machines["gpu02"].gpus:
        gpu["GpuFabricInfo"]["cliqueId"] = 7
    assert get_alarms(evaluate("nvlink.fabric")) == {}
