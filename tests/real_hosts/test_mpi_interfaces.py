"""Open MPI's TCP on hosts with interfaces that do not connect them: a BMC link and a rail."""

import re
import shlex

import pytest

from pytest_fabric.backends.mpi import mpirun
from pytest_fabric.config.loader import load_target
from pytest_fabric.core.requests import CollectiveRequest, SizeSweep
from pytest_fabric.workloads.collectives.nccl_tests_job import build_job
from tests.lab import hosts, software
from tests.lab.interfaces import add_isolated_interfaces
from tests.real_hosts.harness import YIELD_WHEN_IDLE, start_lab
from tests.running import write_target

pytestmark = pytest.mark.server
PROGRAM = f"/{software.PROGRAMS}/all_reduce_perf"


@pytest.fixture(scope="module")
def lab():
    with start_lab(3) as lab:
        add_isolated_interfaces(lab)
        # node3 has another interface name than the launching node.
        lab.run_shell("node3", "ip link set eth0 down && ip link set eth0 name ens3 up")
        yield lab


@pytest.fixture(params=[4, 5], ids=["ompi4", "ompi5"])
def launch(request, lab, tmp_path):
    """Return a function that runs the launch script on node1 and returns its output."""
    prefix = "/usr" if request.param == 4 else hosts.find_open_mpi_5()
    if prefix is None:
        pytest.skip("LAB_OMPI5 is not set")
    for node in lab.nodes:
        software.install_nccl_tests(lab.get_root(node), prefix)

    def run_launch_script(nodes=lab.nodes, program=PROGRAM, env=None, **settings):
        nccl = {"mpirun": {"path": f"{prefix}/bin/mpirun", **settings}}
        group = load_target(str(write_target(tmp_path, nodes=lab.nodes, nccl=nccl))).default_group
        env = {f"OMPI_MCA_{key}": str(value) for key, value in YIELD_WHEN_IDLE.items()} | (
            env or {}
        )
        collective = CollectiveRequest((tuple(nodes),), "all_reduce", SizeSweep(8, 8), 2, env, 1, 1)
        job = build_job(collective, group, nodes, program)
        peers = [
            mpirun.LOCAL_PEER if n == "node1" else mpirun.MpiPeer(n, user="root") for n in nodes
        ]
        script = shlex.quote(mpirun.render_job_script(job, group, peers))
        return lab.run_shell("node1", f"timeout -k 2 45 bash -c {script} 2>&1")

    return run_launch_script


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"mca": {"btl": "tcp,self", "pml": "ob1"}},
        {"nodes": ["node2", "node3"]},
        {"nodes": ["node1"]},
    ],
    ids=["defaults", "site mca", "launcher has no rank", "single node"],
)
def test_job_completes_despite_isolated_interfaces(launch, arguments):
    output = launch(**arguments)
    assert "Out of bounds values : 0 OK" in output
    assert "WARNING" not in output


def test_job_completes_across_routed_subnets(lab, launch):
    lab.run_shell(hosts.HEAD, "ip address replace 10.78.0.1/24 dev eth0")
    lab.run_shell(hosts.HEAD, "echo 1 >/proc/sys/net/ipv4/ip_forward")
    lab.run_shell("node1", f"ip route add 10.78.0.0/24 via {lab.addresses[hosts.HEAD]}")
    lab.run_shell("node2", "ip address flush dev eth0; ip address add 10.78.0.2/24 dev eth0")
    lab.run_shell("node2", "ip route add default via 10.78.0.1")
    try:
        options = {"HostName": "10.78.0.2", "HostKeyAlias": "node2"}
        output = launch(nodes=["node1", "node2"], ssh_options=options)
    finally:
        lab.run_shell("node1", "ip route delete 10.78.0.0/24")
        address = f"{lab.addresses['node2']}/16"
        lab.run_shell("node2", f"ip address flush dev eth0; ip address add {address} dev eth0")
    assert "Out of bounds values : 0 OK" in output
    assert "WARNING" not in output


@pytest.fixture
def read_rank_settings(lab, launch):
    """Return a function that lists the interface settings in the ranks' environments."""
    program = lab.shared / "print-environment"
    program.write_text("#!/bin/sh\nenv\n")
    program.chmod(0o755)

    def read(**arguments):
        output = launch(nodes=["node1", "node2"], program=str(program), **arguments)
        return set(re.findall(r"^(?:OMPI|PRTE)_MCA_\w*?(if_(?:in|ex)clude=.*)$", output, re.M))

    return read


SUBNET = "10.77.0.0/24"  # Narrower than the lab's /16, which the launcher would select.
PARAMETERS = ("btl_tcp_if_include", "oob_tcp_if_include")


@pytest.mark.parametrize(
    "arguments",
    [
        {"mca": dict.fromkeys(PARAMETERS, SUBNET)},
        {"args": [argument for name in PARAMETERS for argument in ("--mca", name, SUBNET)]},
        {"env": {f"OMPI_MCA_{name}": SUBNET for name in PARAMETERS}},
    ],
    ids=["mca", "args", "env"],
)
def test_interfaces_configured_in_target_are_kept(read_rank_settings, arguments):
    assert read_rank_settings(**arguments) == {f"if_include={SUBNET}"}


def test_interfaces_configured_by_wrapper_are_kept(read_rank_settings):
    settings = read_rank_settings(wrapper=["env", "OMPI_MCA_btl_tcp_if_exclude=usb0"])
    assert settings - {"if_include=10.77.0.0/16"} == {"if_exclude=usb0"}


def test_interfaces_configured_in_parameter_file_are_kept(lab, read_rank_settings):
    assert f"if_include={lab.addresses['node2']}/31" in read_rank_settings()
    lines = "".join(f"{name} = {SUBNET}\n" for name in PARAMETERS)
    for node in lab.nodes:
        lab.run_shell(node, f"mkdir -p ~/.openmpi; echo '{lines}' >~/.openmpi/mca-params.conf")
    try:
        assert read_rank_settings() <= {f"if_include={SUBNET}"}
    finally:
        for node in lab.nodes:
            lab.run_shell(node, "rm ~/.openmpi/mca-params.conf")
