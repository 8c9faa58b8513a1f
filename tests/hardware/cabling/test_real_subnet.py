"""Injects cabling faults into ibsim, with a real OpenSM and the real ibnetdiscover."""

from dataclasses import replace

import pytest

from pytest_fabric.simulator.machine import make_command_result
from tests.lab import ibsim
from tests.lab.common import wait_until, write
from tests.lab.ibsim import IbsimCable, IbsimSubnet
from tests.real_hosts.harness import SshHarness, start_lab

SKIP_REASON = ibsim.get_skip_reason()
pytestmark = [pytest.mark.server, pytest.mark.skipif(bool(SKIP_REASON), reason=str(SKIP_REASON))]
NODES, RAILS = (1, 2, 3, 4), (1, 2)
RDMA = {"rdma": {"devices": "mlx5_[1-2]", "link": "infiniband", "rate": 200}}
# The node descriptions contain no host names, as on hosts that never set them.
GUIDS = {f"hca{n}{r}": f"0002c903{n:04x}{r - 1:04x}" for n in NODES for r in RAILS}
HOST_CABLES = [IbsimCable(f"hca{n}{r}", 1, f"leaf{r}", n) for n in NODES for r in RAILS]
SWITCH_CABLES = [IbsimCable(f"leaf{r}", 32 + s, f"spine{s}", r) for r in RAILS for s in (1, 2)]


def move_cables(**destinations):
    return [
        IbsimCable(cable.near, 1, *destinations[cable.near])
        if cable.near in destinations
        else cable
        for cable in HOST_CABLES
    ]


def write_plan(directory, node="gpu0", switch_cables=SWITCH_CABLES):
    rows = [f"{node}{n},mlx5_{r},leaf{r},{n}\n" for n in NODES for r in RAILS]
    rows += [f"{c.near},{c.near_port},{c.far},{c.far_port}\n" for c in switch_cables]
    return write(directory / "plan.csv", "".join(["from,from port,to,to port\n", *rows]))


@pytest.fixture
def run_on_fabric(run_cabling_checks, tmp_path):
    def run(cables, console="", **cabling):
        with IbsimSubnet(tmp_path / "ibsim", cables, GUIDS) as subnet:
            if console:
                subnet.send_console_command(console)
                wait_until(lambda: subnet.run("ibnetdiscover").stdout.count("[33]") < 4, console)
            result = subnet.run("ibnetdiscover")
        response = make_command_result(result.stdout, result.returncode, result.stderr)
        return run_cabling_checks(
            discover=lambda *_: response, cabling=cabling, extends=None, expect=RDMA
        )

    return run


def summarize_findings(run, *keys):
    return [(check, node, *map(finding.get, keys)) for check, node, finding in run.get_findings()]


def test_healthy_fabric_passes_despite_slow_link_of_other_tenant(run_on_fabric, tmp_path):
    other_tenant_cable = IbsimCable("other leaf", 1, "spine1", 9, "1xSDR")
    run = run_on_fabric(
        [*HOST_CABLES, *SWITCH_CABLES, other_tenant_cable], plan=write_plan(tmp_path)
    )
    assert (len(run.get_results("passed")), run.status) == (10, 0), run.output


def test_both_swapped_cables_are_reported(run_on_fabric, tmp_path):
    cables = [*move_cables(hca21=("leaf1", 3), hca31=("leaf1", 2)), *SWITCH_CABLES]
    assert summarize_findings(
        run_on_fabric(cables, plan=write_plan(tmp_path)), "device", "found", "next"
    ) == [
        (
            *("cabling.plan", f"gpu0{n}", "mlx5_1:1", f"leaf1 port {other}"),
            f"Move it to leaf1 port {n}, now connected to gpu0{other} mlx5_1:1.",
        )
        for n, other in ((2, 3), (3, 2))
    ]


@pytest.mark.parametrize(
    ("switch", "reason"),
    [("leaf2", "serves the rail of mlx5_2:1"), ("spine1", "serves no other node")],
)
def test_port_on_wrong_rail_is_detected_without_plan(run_on_fabric, switch, reason):
    run = run_on_fabric([*move_cables(hca21=(switch, 9)), *SWITCH_CABLES])
    assert summarize_findings(run, "found") == [
        ("cabling.rails", "gpu02", f"{switch} port 9, which {reason}")
    ]


@pytest.mark.parametrize(("rails_per_leaf", "failed"), [(1, 4), (2, 0)])
def test_shared_leaf_requires_rails_per_leaf(run_on_fabric, rails_per_leaf, failed):
    cables = [IbsimCable(name, 1, "leaf1", port) for port, name in enumerate(GUIDS, start=1)]
    run = run_on_fabric(cables, rails_per_leaf=rails_per_leaf)
    assert (len(run.get_results("failed")), len(run.get_results("passed"))) == (failed, 4 - failed)


@pytest.mark.parametrize(("speed", "gbps"), [("1xHDR", 50), ("4xEDR", 100)])
def test_slow_inter_switch_link_reports_both_endpoints(run_on_fabric, speed, gbps):
    run = run_on_fabric([*HOST_CABLES, replace(SWITCH_CABLES[0], speed=speed), *SWITCH_CABLES[1:]])
    assert summarize_findings(run, "device", "found") == [
        ("cabling.switch_links", None, "leaf1 port 33 to spine1 port 1", f"{gbps} Gb/s ({speed})")
    ]


def test_disconnected_uplink_fails_switch_plan(run_on_fabric, tmp_path):
    run = run_on_fabric(
        [*HOST_CABLES, *SWITCH_CABLES], 'Unlink "leaf1"[33]', plan=write_plan(tmp_path)
    )
    assert summarize_findings(run, "device", "found", "expected") == [
        ("cabling.switch_plan", None, "leaf1 port 33", "no link", "spine1 port 1")
    ]


def test_unresponsive_switch_is_unknown(run_on_fabric):
    run = run_on_fabric([*HOST_CABLES, *SWITCH_CABLES], 'Error "spine1" 100')
    assert (run.verdict, run.get_results("passed")) == ("incomplete", {})
    assert "did not respond" in run.output


def test_every_subnet_is_discovered_once_as_root_over_ssh(tmp_path):
    cables = move_cables(hca22=("leaf2", 3), hca32=("leaf2", 2))
    with start_lab(3) as lab:
        harness = SshHarness(lab, tmp_path, expect=RDMA, access={"sudo": True})
        # Enter only the network namespace, so that the daemons do not count as leaked processes.
        network = lab._build_nsenter_command("node1")[:3]
        first_subnet, second_subnet = (
            IbsimSubnet(tmp_path / f"rail{r}", cables[r - 1 :: 2], GUIDS, network) for r in RAILS
        )
        # ibsim names every adapter ibsim0, and selects one by these environment variables.
        wrapper = f"""#!/bin/sh
            echo "$(id -u) $*" >>/opt/calls
            case $2 in mlx5_1) at={first_subnet.socket};; *) at={second_subnet.socket};; esac
            cd /run; unset LD_PRELOAD
            IBSIM_SOCKNAME=$at SIM_HOST=hca1${{2#mlx5_}} exec ibsim-run /opt/real -P "$4"
        """
        write(lab.get_root("node1") / "opt/wrapper", wrapper, 0o755)
        real = "/usr/sbin/ibnetdiscover"
        lab.run_shell("node1", f"cp {real} /opt/real; mount --bind /opt/wrapper {real}")
        with first_subnet, second_subnet:
            run = harness.run("-m", "cabling", cabling={"plan": write_plan(tmp_path, "node", ())})
        assert summarize_findings(run, "device", "found") == [
            ("cabling.plan", "node2", "mlx5_2:1", "leaf2 port 3"),
            ("cabling.plan", "node3", "mlx5_2:1", "leaf2 port 2"),
        ], run.output
        calls = (lab.get_root("node1") / "opt/calls").read_text()
        assert calls == "0 -C mlx5_1 -P 1\n0 -C mlx5_2 -P 1\n"
        harness.assert_no_trace()
