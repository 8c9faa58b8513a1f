"""Tests the cabling checks on captures of ibnetdiscover and on incomplete output."""

import re
from collections import Counter, defaultdict

import pytest

from pytest_fabric.core.errors import Unknown
from pytest_fabric.hardware.rdma.parse_subnet import parse_subnet
from pytest_fabric.simulator import cluster as simulated
from pytest_fabric.simulator.machine import make_command_result
from tests.corpus import list_captures

RAILS = ("HCA-1", "HCA-2", "HCA-5", "HCA-6")


@pytest.mark.parametrize(("path", "expect"), list_captures("rdma", "ibnetdiscover-ndr*"))
def test_capture_parses_and_truncated_capture_is_unknown(path, expect):
    text = path.read_text()
    subnet = parse_subnet(text)
    kinds = Counter(device.is_switch for device in subnet.devices.values())
    assert (kinds[True], kinds[False]) == (expect["switches"], expect["cas"])
    assert Counter(link.speed for link in subnet.links.values()) == expect["port_lines_by_speed"]
    for length in (*range(0, len(text), 20_011), text.rindex("\n[") + 1, len(text.rstrip()) - 3):
        with pytest.raises(Unknown):
            parse_subnet(text[:length])


@pytest.mark.parametrize(("path", "expect"), list_captures("rdma", "ibnetdiscover-ports*"))
def test_port_list_is_rejected_as_topology(path, expect):
    with pytest.raises(Unknown, match="expected a topology"):
        parse_subnet(path.read_text())


@pytest.mark.parametrize(("path", "expect"), list_captures("rdma", "ibnetdiscover-ndr*"))
def test_crossed_rails_are_detected_in_real_capture(run_cabling_checks, monkeypatch, path, expect):
    text, guids = path.read_text(), defaultdict(dict)
    for guid, host, rail in re.findall(r'^Ca\s+1 "H-(\w+)"\s+# "(\S+) (HCA-\d)"', text, re.M):
        guids[host][rail] = ":".join(re.findall("....", guid))
    hosts = [host for host, guid_by_rail in guids.items() if guid_by_rail.keys() == set(RAILS)]
    build = simulated.build_machine

    def build_with_real_guids(name, *arguments):
        machine = build(name, *arguments)
        for rail in RAILS:
            machine.rdma[f"{rail}:1"]["node_guid"] = guids[name][rail]
        return machine

    monkeypatch.setattr(simulated, "build_machine", build_with_real_guids)
    expect = {"rdma": {"devices": RAILS, "rate": 400}}
    run = run_cabling_checks(
        discover=lambda *_: make_command_result(text), extends=None, nodes=hosts, expect=expect
    )
    assert len(hosts) == 92
    assert [finding["device"] for *_, finding in run.get_findings()] == ["HCA-5:1", "HCA-6:1"]
    assert len(run.get_results("failed")) == 1
    assert not run.get_results("unknown")


@pytest.fixture
def run_with_mutation(run_cabling_checks, monkeypatch):
    def run(mutate):
        def discover(machine, spec, machines):
            text = healthy(machine, spec, machines)["ibnetdiscover"]["stdout"]
            return {"ibnetdiscover": mutate(text, machine.name)}

        healthy = simulated._READERS["cabling.discover"]
        monkeypatch.setitem(simulated._READERS, "cabling.discover", discover)
        return run_cabling_checks()

    return run


@pytest.mark.parametrize(
    ("mutate", "reason"),
    [
        (lambda text, _: make_command_result(text[: text.rindex("\n\n") + 1]), "truncated"),
        (
            lambda text, _: make_command_result(text.replace("c90300030004", "c90300990004")),
            "does not list gpu03",
        ),
        (lambda text, _: make_command_result("", 127), "not installed"),
        (
            lambda text, _: make_command_result("", 255, "can't open UMAD port"),
            "can't open UMAD port",
        ),
        (lambda text, _: make_command_result(text) | {"stopped": "timeout"}, "did not end in time"),
    ],
)
def test_incomplete_discovery_passes_no_check(run_with_mutation, mutate, reason):
    run = run_with_mutation(mutate)
    assert (run.verdict, run.get_results("passed")) == ("incomplete", {})
    assert all(reason in finding["problem"] for *_, finding in run.get_findings("unknown"))


def test_ibnetdiscover_on_one_node_is_sufficient(run_with_mutation):
    run = run_with_mutation(
        lambda text, node: (
            make_command_result(text) if node == "gpu03" else make_command_result("", 127)
        )
    )
    assert len(run.get_results("passed")) == 5


def test_down_port_is_not_reported_twice(run_cabling_checks):
    run = run_cabling_checks("--fabric-fault=rdma-port-down@gpu01/mlx5_1")
    assert {node for _, node in run.get_results("unknown")} == {"gpu01"}
    assert not [check for check, *_ in run.get_findings() if check.startswith("cabling")]


def test_crossed_rails_on_two_nodes_are_inconclusive(run_cabling_checks):
    run = run_cabling_checks("--fabric-nodes=gpu[01-02]", "--fabric-fault=rails-crossed@gpu02")
    assert (run.verdict, run.get_findings()) == ("incomplete", [])
