"""The nodes of a GB200 rack must reach each other over multi-node NVLink."""

import pytest

from pytest_fabric.simulator.injection import create_simulated_cluster
from pytest_fabric.workloads.collectives import simulate
from tests.workloads.collectives.harness import create_target, plan_first_spec
from tests.workloads.collectives.logs import inspect_log, list_findings, read_case, remove_lines

TWO_RACKS = {"a": "gpu[01-02]", "b": "GPU[03-04]"}
LOW_THRESHOLD = [{"min_busbw": {"2G": 100}}]


def simulate_cliques(directory, clique_ids):
    """Return the log of a run on one node for each clique ID."""
    target = create_target(directory, "gb200-nvl72", f"gpu[01-{len(clique_ids):02}]")
    machines = list(create_simulated_cluster(target, []).machines.values())
    for machine, clique_id in zip(machines, clique_ids, strict=True):
        for gpu in machine.gpus:
            gpu["GpuFabricInfo"]["cliqueId"] = clique_id
    request = plan_first_spec(target, nodes=len(machines)).build_request([target.nodes])
    return simulate.simulate_run(machines, request, 1)["log"]


def find_split_hosts(cli, directory, log, **nccl):
    nccl = {"tests": LOW_THRESHOLD, **nccl}
    status, report = inspect_log(cli, directory, log, extends="gb200-nvl72", nccl=nccl)
    findings = list_findings(report, "problem", "device")
    hosts = [host for problem, host in findings if "MNNVL" in problem]
    assert status == bool(hosts), findings
    return hosts


@pytest.mark.parametrize(
    ("clique_ids", "racks", "expected_hosts"),
    [
        ([1, 1, 1, 1], {}, []),
        ([1, 1, 2, 1], {}, ["gpu03"]),
        ([1, 1, 2, 2], {}, ["gpu01", "gpu02", "gpu03", "gpu04"]),
        ([1, 1, 2, 2], TWO_RACKS, []),
        ([1, 1, 2, 3], TWO_RACKS, ["gpu03", "gpu04"]),
        ([1] * 18 + [2] * 2, {}, []),
    ],
)
def test_via_net_fails_only_within_rack(cli, tmp_path, clique_ids, racks, expected_hosts):
    log = simulate_cliques(tmp_path, clique_ids)
    assert ("via NET" in log) == (len(set(clique_ids)) > 1)
    assert find_split_hosts(cli, tmp_path, log, racks=racks) == expected_hosts


@pytest.mark.parametrize("removed", ["^$", "via NET", "MNNVL"])
@pytest.mark.parametrize("racks", [{}, {"a": "gpu[01-04]"}])
def test_disabled_mnnvl_fails_despite_low_threshold(cli, tmp_path, removed, racks):
    log = remove_lines(read_case("slow-rack-without-nvlink.log"), removed)
    assert len(find_split_hosts(cli, tmp_path, log, racks=racks)) == 4


def test_disabled_mnnvl_fails_if_racks_list_addresses(cli, tmp_path):
    log = read_case("slow-rack-without-nvlink.log")
    assert len(find_split_hosts(cli, tmp_path, log, racks={"a": "10.0.0.[1-4]"})) == 4


def test_target_that_disables_mnnvl_expects_gpudirect_instead(cli, tmp_path):
    log, env = read_case("slow-rack-without-nvlink.log"), {"NCCL_MNNVL_ENABLE": 0}
    assert find_split_hosts(cli, tmp_path, log, env=env) == []
    nccl = {"env": env, "tests": LOW_THRESHOLD}
    log = log.replace("/GDRDMA", "")
    _, report = inspect_log(cli, tmp_path, log, extends="gb200-nvl72", nccl=nccl)
    assert set(list_findings(report, "problem")) == {("NCCL does not use GPUDirect RDMA",)}
