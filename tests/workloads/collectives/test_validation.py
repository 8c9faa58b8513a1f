"""Validation of a run's ranks, data check and network transport."""

import re
from dataclasses import replace

import pytest

from pytest_fabric.workloads.collectives import plan, validation
from pytest_fabric.workloads.collectives.evaluation import verify_rail_traffic
from pytest_fabric.workloads.collectives.parse.reader import parse_log
from pytest_fabric.workloads.collectives.rails import GpuRail
from tests.corpus import CORPUS, list_captures, needs_corpus
from tests.running import CHECKOUT
from tests.workloads.collectives.harness import (
    create_target,
    evaluate_log,
    plan_first_spec,
    simulate_log,
    summarize_findings,
)
from tests.workloads.collectives.logs import remove_lines

H100 = CHECKOUT / "tests/data" / "h100"


@pytest.fixture(scope="module")
def ring(tmp_path_factory):
    target = create_target(tmp_path_factory.mktemp("ring"))
    spec = plan_first_spec(target, "pairs")
    return target, spec, simulate_log(target, spec)


def summarize_transport(result):
    return {
        node: summarize_findings(findings) for node, findings in result.transport_findings.items()
    }


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        ("nccl-socket-fallback", "NCCL fell back to sockets"),
        ("nccl-no-gpudirect", "NCCL does not use GPUDirect RDMA"),
        ("nccl-rail-unused", "NCCL did not use a rail"),
        ("topology-not-loaded", "NCCL did not load the topology file"),
    ],
)
def test_wrong_transport_fails_its_node_and_skips_busbw(ring, fault, problem):
    target, spec, _ = ring
    result = evaluate_log(spec, simulate_log(target, spec, f"{fault}@gpu02"))
    assert summarize_transport(result) == {"gpu02": [("failed", problem)]}
    assert (result.passed, result.findings, result.ineligible_nodes) == (None, (), {"gpu02"})


def test_cards_without_nvlink_may_send_without_gpudirect(tmp_path):
    target = create_target(tmp_path, expect={"gpus": {"model": "L40S"}})
    spec = plan_first_spec(target, "pairs")
    send = "gpu02:4000:4000 [0] NCCL INFO Channel 09/0 : 8[0] -> 0[0] [send] via NET/IB/0\n"
    result = evaluate_log(spec, simulate_log(target, spec) + send)
    assert summarize_transport(result) == {
        "gpu02": [("warning", "NCCL does not use GPUDirect RDMA")]
    }


@pytest.mark.parametrize("lost", ["NCCL INFO", "via NET", "NCCL_TOPO_FILE"])
def test_log_without_lines_of_one_node_is_unknown(ring, lost):
    _, spec, log = ring
    result = evaluate_log(spec, remove_lines(log, f"^gpu02.*{lost}"))
    assert result.passed is None
    assert [
        (node, finding.severity)
        for node, findings in result.transport_findings.items()
        for finding in findings
    ] == [("gpu02", "unknown")]


def test_port_outside_the_fabric_is_named(ring):
    _, spec, log = ring
    findings = evaluate_log(spec, log.replace("mlx5_8:1", "mlx5_0:1")).transport_findings["gpu01"]
    assert [(finding.device, finding.problem) for finding in findings] == [
        ("mlx5_0:1", "NCCL sent data over a port outside the fabric"),
        ("mlx5_8:1", "NCCL cannot use a fabric port"),
    ]


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        (lambda log: log.replace("     gpu02 device", "     gpu01 device"), "the expected ranks"),
        (lambda log: remove_lines(log, "Rank 15"), "is incomplete"),
        (lambda log: remove_lines(log, "^ +1073741824"), "is incomplete"),
        (lambda log: re.sub(r"(\.\d\d) {7}0\b", r"\1     N/A", log), "data check was disabled"),
    ],
)
def test_another_run_than_the_intended_one_is_unknown(ring, edit, problem):
    _, spec, log = ring
    result = evaluate_log(spec, edit(log))
    assert result.passed is None
    assert problem in result.findings[0].problem


def test_wrong_data_fails_at_any_speed(ring):
    target, spec, _ = ring
    result = evaluate_log(spec, simulate_log(target, spec, "wrong-data@gpu02"), status=1)
    assert summarize_findings(result.findings) == [
        ("failed", "data corruption: all_reduce (Ring) returned wrong values")
    ]


def test_build_without_mpi_is_unknown(ring):
    target, spec, _ = ring
    single_node_log = simulate_log(target, replace(spec, node_count=1))
    result = evaluate_log(spec, single_node_log + single_node_log.replace("gpu01", "gpu02"))
    assert summarize_findings(result.findings) == [("unknown", "the ranks ran as separate jobs")]
    assert "MPI=1" in result.findings[0].next


def test_rail_counts_only_on_its_own_port_by_log_and_counter(ring):
    target, ring_spec, _ = ring
    spec = plan.plan_rail_measurement(ring_spec.group, GpuRail("mlx5_3:1", 2))
    log = simulate_log(target, spec)
    result = evaluate_log(spec, log)
    assert verify_rail_traffic(result, {"gpu01": 200 << 30, "gpu02": None}).passed
    assert verify_rail_traffic(result, {"gpu01": 200 << 30, "gpu02": 4096}).passed is None
    assert evaluate_log(spec, log.replace("mlx5_3", "mlx5_4")).passed is None


def evaluate_h100_capture(directory, name, rdma=None, status=0, **expect):
    """Evaluate a real capture of two ranks on one GPU as two nodes over sockets."""
    target = create_target(
        directory,
        "hgx-h100",
        expect={"gpus": {"count": 1}, **({} if rdma else {"rdma": None}), **expect},
        nccl={"tests": [{"min_busbw": {"64M": 1}, "sizes": {"min": "1M", "max": "64M"}}]},
    )
    return evaluate_log(
        plan_first_spec(target), (H100 / name).read_text(), ("vm", "vm"), status=status
    )


def test_real_run_over_sockets_passes_only_if_no_rdma_is_expected(tmp_path):
    assert evaluate_h100_capture(tmp_path, "debug-socket.log").passed
    fell_back = [("failed", "NCCL fell back to sockets")]
    result = evaluate_h100_capture(tmp_path, "debug-socket.log", rdma=True)
    assert summarize_transport(result) == {"gpu01": fell_back, "gpu02": fell_back}


def test_real_missing_topology_file_fails(tmp_path):
    file = {"file": "/etc/crusoe/nccl_topo/missing.xml"}
    result = evaluate_h100_capture(tmp_path, "missing-topo-file.log", topology=file)
    assert summarize_transport(result)["gpu02"] == [
        ("failed", "NCCL did not load the topology file")
    ]


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("unchecked.log", "the run's data check was disabled"),
        ("one-rank.log", "the run did not have the expected ranks"),
        ("four-64m.log", "the run did not have the expected ranks"),
        ("split.log", "the ranks were split into several communicators"),
        ("alltoall.log", "the run measured a different collective"),
    ],
)
def test_real_run_of_another_kind_is_unknown(tmp_path, name, problem):
    result = evaluate_h100_capture(tmp_path, name)
    assert result.passed is None
    assert ("unknown", problem) in summarize_findings(result.findings)


def test_real_run_with_no_debug_lines_proves_no_transport(tmp_path):
    result = evaluate_h100_capture(tmp_path, "pair-64m.log")
    assert (result.passed, result.bad_transport_nodes) == (None, {"gpu01", "gpu02"})


@pytest.mark.parametrize("path", sorted(H100.glob("fail-*.log")), ids=lambda path: path.name)
def test_no_real_failure_passes_even_with_exit_status_zero(tmp_path, path):
    result = evaluate_h100_capture(tmp_path, path.name)
    assert not result.passed
    assert result.findings[0].next


@pytest.mark.parametrize(
    ("path", "expect"), [*list_captures("nccl"), *list_captures("nccl-failures")]
)
def test_no_public_log_passes_for_a_run_on_our_nodes(ring, path, expect):
    result = evaluate_log(ring[1], path.read_text(errors="replace"))
    assert not result.passed
    assert result.findings or result.transport_findings


def check_public_transport(directory, name, **rdma):
    log = parse_log((CORPUS / name).read_text(errors="replace").splitlines(keepends=True))
    spec = plan_first_spec(create_target(directory, "hgx-h100", expect={"rdma": rdma}))
    by_host = {}
    for process in log.processes:
        by_host.setdefault(process.host, []).append(process)
    findings = [
        finding
        for processes in by_host.values()
        for finding in (
            validation.check_inter_node_network(processes, spec),
            *validation.check_transport(processes, spec, "unknown"),
        )
    ]
    return {finding.problem for finding in findings if finding}


@needs_corpus
@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("nccl-failures/gdr-disabled-by-distance.log", "NCCL does not use GPUDirect RDMA"),
        ("nccl-failures/gdr-disabled-for-hca.log", "NCCL does not use GPUDirect RDMA"),
        ("nccl-failures/no-ib-device-socket-fallback.log", "NCCL fell back to sockets"),
        ("nccl/aws-p5-h100-2n-all_reduce-tag-midrow.log", "NCCL used an unexpected network"),
    ],
)
def test_public_wrong_transport_is_found(tmp_path, name, problem):
    assert problem in check_public_transport(tmp_path, name)


@needs_corpus
@pytest.mark.parametrize("name", ["all_reduce-info-midrow", "reduce_scatter"])
def test_healthy_public_run_over_infiniband_is_proven(tmp_path, name):
    path = f"nccl/h100-ib-2n-{name}.log"
    processes = parse_log((CORPUS / path).read_text().splitlines(keepends=True)).processes
    ports = {port for names in processes[0].adapters.values() for port in names}
    assert not check_public_transport(
        tmp_path, path, devices=sorted(port.split(":")[0] for port in ports)
    )
