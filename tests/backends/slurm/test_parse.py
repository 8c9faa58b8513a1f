"""Tests the parsers on captures of Slurm 20.11 to 26.05, and on corrupted output."""

import re
from collections import defaultdict
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_fabric.backends.slurm.config import SlurmConfig
from pytest_fabric.backends.slurm.parse_gres import (
    Gres,
    GresGpuType,
    parse_autodetect,
    parse_gres,
    parse_job_view,
)
from pytest_fabric.backends.slurm.parse_nodes import match_hosts, parse_nodes
from pytest_fabric.backends.slurm.rules import (
    build_matching_gres,
    check_schedulable,
    map_numa_to_sockets,
)
from pytest_fabric.core.errors import Unknown
from pytest_fabric.core.hosts import Host
from tests.corpus import list_captures

fast_settings = settings(derandomize=True, max_examples=100, deadline=None)
BALANCED = {"3g.40gb": 8, "2g.20gb": 8, "1g.10gb": 16}
A100 = "NVIDIA A100-SXM4-80GB"


def render_record(state="IDLE", extra_lines=""):
    return (
        "NodeName=n1 Arch=x86_64\n   CPUAlloc=0 CPUTot=64\n   Gres=gpu:8(S:0-1)\n"
        "   NodeAddr=10.0.0.1 NodeHostName=dgx1\n   RealMemory=1000 Sockets=2 Boards=1\n"
        f"   State={state} ThreadsPerCore=2\n   Partitions=batch,debug \n{extra_lines}"
    )


def parse_node(state="IDLE", extra_lines=""):
    return parse_nodes(render_record(state, extra_lines))["n1"]


@pytest.mark.parametrize(("path", "expect"), list_captures("slurm", "scontrol-node*"))
def test_captured_nodes(path, expect):
    nodes, actual = parse_nodes(path.read_text()), defaultdict(list)
    for entry in nodes.values():
        actual[f"{entry.state} {entry.gres}"].append(entry.name)
        assert min(entry.cpu_count, entry.memory_mib, entry.socket_count) > 0
    assert actual == expect["nodes_by_state_and_gres"]
    drained = {
        n.name: n.state_with_reason.partition(": ")[2] for n in nodes.values() if not n.in_service
    }
    assert drained == expect.get("drained", {})


@pytest.mark.parametrize(("path", "expect"), list_captures("slurm", "*mig.*"))
def test_captured_gres_lines(path, expect):
    gres = parse_gres(re.search(r"Gres=(\S+)", path.read_text())[1])
    assert gres.count_by_profile(()) == expect["gres"]
    assert build_matching_gres(gres, BALANCED, A100) == gres


@pytest.mark.parametrize(("path", "expect"), list_captures("slurm", "gres-*.conf"))
def test_captured_gres_conf(path, expect):
    assert parse_autodetect(path.read_text(), "n1") == expect.get("autodetect", "off")


@pytest.mark.parametrize(
    ("state", "keys", "severity"),
    [
        ("IDLE+CLOUD+PLANNED", {}, None),
        ("MIXED+COMPLETING", {}, None),
        ("IDLE+DRAIN", {}, "failed"),
        ("IDLE*", {}, "failed"),
        ("IDLE+INVALID_REG", {}, "failed"),
        ("IDLE+CLOUD+POWERED_DOWN", {}, "failed"),
        ("FUTURE", {}, "failed"),
        ("IDLE+MAINTENANCE+RESERVED", {}, "failed"),
        ("IDLE+MAINTENANCE+RESERVED", {"reservation": "new"}, None),
        ("IDLE+RESERVED", {}, "unknown"),
        ("ALLOCATED", {}, "unknown"),
        ("ALLOCATED", {"wait_for_busy": True}, None),
        ("IDLE", {"partition": "debug"}, None),
        ("IDLE", {"partition": "bat"}, "unknown"),
    ],
)
def test_unschedulable_states(state, keys, severity):
    actual = check_schedulable(parse_node(state), SlurmConfig(**keys))
    assert (actual and actual.severity) == severity


def test_a_reason_cannot_imitate_a_key():
    drained = parse_node(
        "IDLE+DRAIN", "   Reason=was State=IDLE Gres=gpu:1 [a b] [root@2026-01-01]\n"
    )
    assert drained.state_with_reason == "IDLE+DRAIN: was State=IDLE Gres=gpu:1 [a b]"
    assert (drained.in_service, drained.gres.total) == (False, 8)


def test_truncated_output_never_shows_drained_node_in_service():
    text = render_record("IDLE+DRAIN")
    for end in range(len(text)):
        with suppress(Unknown):
            assert not any(entry.in_service for entry in parse_nodes(text[:end]).values())


def test_nodes_are_found_by_host_name_address_or_short_name():
    hosts = [Host(name, name) for name in ("dgx1", "10.0.0.1", "n1.example.com", "n2")]
    assert list(match_hosts(parse_nodes(render_record()), hosts)) == [
        "dgx1",
        "10.0.0.1",
        "n1.example.com",
    ]


types = st.builds(
    GresGpuType, st.from_regex(r"|[a-z0-9][a-z0-9_.+-]{0,9}", fullmatch=True), st.integers(1, 64)
)


@fast_settings
@given(st.lists(types, max_size=4).map(tuple), st.sampled_from([(), ("shard:a100:4K",)]))
def test_gres_round_trip(gpus, others):
    assert parse_gres(str(Gres(gpus, others))) == Gres(gpus, others)


@fast_settings
@given(st.text("gpu:(S)0-9,a.", max_size=24))
def test_malformed_gres_is_unknown_or_parsed(text):
    with suppress(Unknown):
        assert parse_gres(f"gpu:{text}").gpus


@pytest.mark.parametrize(
    ("found", "devices", "right"),
    [
        ("gpu:8", BALANCED, "gpu:3g.40gb:8,gpu:2g.20gb:8,gpu:1g.10gb:16"),
        ("gpu:32,shard:64", BALANCED, "gpu:3g.40gb:8,gpu:2g.20gb:8,gpu:1g.10gb:16,shard:64"),
        ("gpu:3g:8,gpu:nvidia_a100_2g.20gb:8,gpu:1g.10gb:16", BALANCED, None),
        ("gpu:1g.10gb:56", {"": 8}, "gpu:8"),
        ("gpu:a100:7", {"": 8}, "gpu:a100:8"),
        ("gpu:h100:8", {"": 8}, "gpu:8"),
        ("gpu:a100_80gb:no_consume:4(S:0),gpu:tesla:4(S:1)", {"": 8}, None),
        ("(null)", {"": 8}, "gpu:8"),
    ],
)
def test_matching_gres(found, devices, right):
    gres = parse_gres(found)
    assert str(build_matching_gres(gres, devices, A100)) == (right or str(gres))


@pytest.mark.parametrize(
    ("text", "mode"),
    [
        ("# AutoDetect=nvml\n", "off"),
        ("autodetect = NVML # detected\r\n", "nvml"),
        ("NodeName=n[1-4] \\\n  AutoDetect=off Name=gpu\nAutoDetect=nvml\n", "off"),
        ("AutoDetect=nvml\nNodeName=n[2-4] AutoDetect=off\n", "nvml"),
    ],
)
def test_autodetect(text, mode):
    assert parse_autodetect(text, "n1") == mode


def test_an_included_file_leaves_autodetect_unknown():
    with pytest.raises(Unknown, match="includes"):
        parse_autodetect("AutoDetect=nvml\nInclude more.conf\n", "n1")


LISTING = (
    f"GPU 0: {A100} (UUID: GPU-a)\n  MIG 3g.40gb     Device  0: (UUID: MIG-b)\n"
    f"  MIG 1g.10gb     Device  1: (UUID: MIG-c)\nGPU 1: {A100} (UUID: GPU-d)\n"
)


@pytest.mark.parametrize(
    ("variable", "profiles"),
    [("", ["3g.40gb", "1g.10gb", ""]), ("=MIG-c", ["1g.10gb"]), ("=1", [""]), ("=NoDevFiles", [])],
)
def test_visible_devices(variable, profiles):
    view = parse_job_view(f"CUDA_VISIBLE_DEVICES{variable}\n{LISTING}status 0\n")
    assert [device.profile for device in view.visible] == profiles


def test_truncated_listing_is_unknown():
    text = f"CUDA_VISIBLE_DEVICES\n{LISTING}status 0\n"
    for end in range(len(text)):
        with pytest.raises(Unknown):
            parse_job_view(text[:end])


@pytest.mark.parametrize(
    ("numa_nodes", "sockets", "near"), [(2, 2, [{1}]), (8, 2, [{0}]), (2, 8, [{4, 5, 6, 7}])]
)
def test_the_sockets_of_the_second_numa_node(numa_nodes, sockets, near):
    assert map_numa_to_sockets([1], numa_nodes, sockets) == near
