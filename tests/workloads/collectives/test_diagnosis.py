"""Diagnosis of real failure logs, and no diagnosis for healthy ones."""

import os
import re
import shutil
import subprocess

import pytest

from pytest_fabric.workloads.collectives.diagnosis import diagnose_log, load_known_failures
from tests.corpus import list_captures
from tests.workloads.collectives.test_parse import FINISHED, read_capture

WARN = "gpu07:41:52 [0] transport/net_ib.cc:1296 NCCL WARN "
TEST = "gpu07: Test CUDA failure common.cu:1030 "


def diagnose_text(text):
    return diagnose_log(text.splitlines(keepends=True))


def list_cause_names(text):
    return [cause.name for cause in diagnose_text(text)]


def format_info(host, *messages):
    return "".join(f"{host}:41:52 [0] NCCL INFO {message}\n" for message in messages)


@pytest.mark.parametrize(("path", "expect"), list_captures("nccl-failures"))
def test_published_failure_lists_its_cause_first(path, expect):
    causes = diagnose_text(path.read_text())
    if expect["category"] == "harmless":
        assert causes == ()
        return
    first = causes[0]
    assert (first.name, first.layer) == (expect["category"], expect["layer"])
    assert first.fatal == bool(expect["fatal"])
    assert expect["evidence"] in first.line
    assert not first.secondary


@pytest.mark.parametrize(("path", "expect"), list_captures("nccl"))
def test_public_run_has_a_fatal_cause_only_if_it_failed(path, expect):
    causes = diagnose_text(path.read_text())
    failed = expect.get("reason") in ("crash", "wrong_values")
    assert any(cause.fatal for cause in causes) == failed
    assert not (expect["valid"] and causes)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("fail-duplicate-gpu.log", "duplicate_gpu"),
        ("fail-no-ib.log", "net_plugin_missing"),
        ("fail-no-interface.log", "no_socket_interface"),
        ("fail-too-many-gpus.log", "too_few_gpus"),
    ],
)
@pytest.mark.parametrize("prefix", ["", "[1,1]<stderr>:", " 3: ", "\x1b[31m"])
def test_captured_failures_are_diagnosed(name, cause, prefix):
    first, *rest = diagnose_log(f"{prefix}{line}\r\n" for line in read_capture(name).splitlines())
    assert (first.name, first.hosts, first.fatal, first.launch) == (cause, ("vm",), True, True)
    assert rest
    assert all(consequence.secondary for consequence in rest)


@pytest.mark.parametrize("name", [*FINISHED, "fail-killed.log"])
def test_logs_without_an_error_give_only_what_their_debug_lines_show(name):
    expected_names = {
        "debug-socket.log": ["socket_fallback"],
        "missing-topo-file.log": ["socket_fallback", "topology_file_missing"],
    }
    assert list_cause_names(read_capture(name)) == expected_names.get(name, [])
    assert not any(cause.fatal for cause in diagnose_text(read_capture(name)))


@pytest.mark.parametrize(
    ("text", "name", "hosts"),
    [
        (WARN + "Call to ibv_reg_mr failed with error Cannot allocate memory", "memlock", "gpu07"),
        (WARN + "Call to ibv_reg_mr failed with error Bad address", "gdr_registration", "gpu07"),
        (WARN + "Call to ibv_modify_qp failed with error Invalid argument", "gid_index", "gpu07"),
        (
            WARN + "Call to ibv_modify_qp failed with 110 Connection timed out",
            "roce_no_route",
            "gpu07",
        ),
        (
            WARN + "NET/IB: Got completion from peer 10.0.0.8<41> with status=12 opcode=0",
            "ib_retry_exceeded",
            "10.0.0.8 gpu07",
        ),
        (
            WARN + "NET/IB: Got completion from peer ::1<41> with status=IBV_WC_RETRY_EXC_ERR(12) ",
            "ib_retry_exceeded",
            "::1 gpu07",
        ),
        (
            WARN + "NET/IB: Got completion from peer 10.0.0.8<41> with status=5 opcode=129",
            "rdma_completion_error",
            "gpu07",
        ),
        (
            WARN + "NET/IB : mlx5_3:1 Got non-fatal async event: port error(10)",
            "ib_port_down",
            "gpu07",
        ),
        (
            WARN + "socketPollConnect: connect to 10.0.0.8<41> returned No route to host, exceeded",
            "connection_refused",
            "10.0.0.8",
        ),
        (WARN + "Error: failed to extend /dev/shm/nccl-a to 9 bytes", "shm_too_small", "gpu07"),
        (WARN + "Multiple Ranks are using the same GPU/Partition.", "duplicate_gpu", "gpu07"),
        (WARN + "Failed to bind NVLink SHARP (NVLS) Multicast memory", "nvls_bind", "gpu07"),
        (WARN + "Could not open XML topology file /t.xml : No", "topology_file_missing", "gpu07"),
        (WARN + "XML Parse error : expecting '<', got '?'", "topology_file_invalid", "gpu07"),
        (WARN + "Cuda failure 2 'out of memory'", "gpu_out_of_memory", "gpu07"),
        (TEST + "'system not yet initialized'", "fabric_manager", "gpu07"),
        (TEST + "'uncorrectable ECC error encountered'", "gpu_fault", "gpu07"),
        (TEST + "'invalid device ordinal'", "too_few_gpus", "gpu07"),
        ("invalid option '?'\nUSAGE: all_reduce_perf \n", "bad_arguments", ""),
        ("x: error while loading shared libraries: libnccl.so.2: cannot", "library_not_found", ""),
        ("bash: line 1: prted: command not found", "orted_not_found", ""),
        ("sh: 1: /opt/all_reduce_perf: not found", "program_not_found", ""),
        ("ubuntu@gpu08: Permission denied (publickey).", "ssh_denied", "gpu08"),
        ("ssh: connect to host gpu08 port 22: Connection refused", "ssh_unreachable", "gpu08"),
        ("ssh: Could not resolve hostname gpu08: Name or service", "ssh_unreachable", "gpu08"),
        (
            "prterun noticed that process rank 0 with PID 8834 on node gpu08 exited on\n"
            "signal 9 (Killed).",
            "rank_killed",
            "gpu08",
        ),
        ("srun: error: gpu08: task 3: Segmentation fault (core dumped)", "rank_killed", "gpu08"),
        (
            "prterun was unable to launch the specified application as it could not\n"
            "access an executable:\n\n   Executable: /no/such\n   Node: gpu08\n",
            "program_not_found",
            "gpu08",
        ),
        (
            "A daemon failed to report back after being spawned. This could\n\n"
            "  Local host:    gpu01\n  Remote host:   gpu08\n",
            "daemon_failed",
            "gpu08",
        ),
    ],
)
def test_one_message_gives_one_cause(text, name, hosts):
    assert [(cause.name, " ".join(cause.hosts)) for cause in diagnose_text(text)] == [(name, hosts)]


def test_secondary_causes_come_last_with_their_own_hosts():
    secondary_line = (
        "gpu01:4:5 [0] misc/socket.cc:50 NCCL WARN Connection closed by remote peer gpu07<4>\n"
    )
    causes = diagnose_text(secondary_line * 3 + TEST + "'uncorrectable ECC error encountered'")
    assert [(cause.name, cause.hosts, cause.secondary, cause.launch) for cause in causes] == [
        ("gpu_fault", ("gpu07",), False, False),
        ("peer_gone", ("gpu01",), True, False),
    ]


@pytest.mark.parametrize(
    ("networks", "expected"),
    [
        (["IB", "IB", "Socket"], [("mixed_networks", ("gpu2",))]),
        (["IBext_v8", "IB"], [("plugin_on_some_nodes", ("gpu1",))]),
        (["IB", "IBext_v8", "IB"], [("plugin_on_some_nodes", ("gpu1",))]),
        (["IB", "IB"], []),
        (["Socket", "Socket"], []),
    ],
)
def test_nodes_that_disagree_on_the_network(networks, expected):
    text = "".join(
        format_info(f"gpu{index}", f"Using network {name}") for index, name in enumerate(networks)
    )
    assert [(cause.name, cause.hosts) for cause in diagnose_text(text)] == expected


@pytest.mark.parametrize(
    "text",
    [
        format_info("a", "NET/IB : No device found.", "Using network AWS Libfabric"),
        format_info(
            "a",
            "NET/IB : No device found.",
            "Using network Socket",
            "comm 0x1 rank 0 nRanks 8 nNodes 1 localRanks 8",
        ),
        format_info(
            "a",
            "GPU Direct RDMA Disabled for GPU 81000 / HCA 3 (distance 6 > 4)",
            "Channel 00/0 : 0[0] -> 8[0] [send] via NET/IB/0/GDRDMA",
        ),
        format_info("a", "Call to ibv_reg_mr failed with error Bad address"),
        "Warning: Permanently added 'gpu02' (ED25519) to the list of known hosts.",
        "ls: cannot access '/opt/x': No such file or directory",
        "# Out of bounds values : 0 OK",
    ],
)
def test_harmless_lines(text):
    assert list_cause_names(text) == []


def test_failure_table_is_well_formed():
    for entry in load_known_failures():
        assert entry.summary.endswith("."), entry.name
        assert entry.next.endswith("."), entry.name
        assert isinstance(entry.when, list), entry.name
        assert all(isinstance(text, str) and len(text) > 6 for text in entry.when), entry.name
        assert set(re.compile(entry.match).groupindex) <= {"host", "peer"}, entry.name
    order = [(entry.secondary, not entry.fatal) for entry in load_known_failures()]
    assert order == sorted(order)


@pytest.mark.skipif(not shutil.which("orted") and not shutil.which("prted"), reason="no Open MPI")
@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (["-H", "localhost:1", "-n", "2", "true"], "not_enough_slots"),
        (["-n", "1", "/no/such/program"], "program_not_found"),
        (["-n", "1", "no-such-program"], "program_not_found"),
        (["--no-such-option", "-n", "1", "true"], "mpirun_option"),
        (["--hostfile", "/no/such/file", "-n", "1", "true"], "hostfile"),
        # mpirun may not report a rank that dies while it is still being launched.
        (["-n", "1", "sh", "-c", "sleep 1; kill -9 $$"], "rank_killed"),
    ],
)
def test_errors_of_the_installed_mpirun_are_diagnosed(arguments, name):
    as_root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    process = subprocess.run(
        ["mpirun", *arguments],
        env=os.environ | as_root,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert list_cause_names(process.stdout + process.stderr)[0] == name
