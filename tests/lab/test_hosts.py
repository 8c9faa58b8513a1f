"""Tests the lab that the integration tests depend on."""

import os
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from pytest_fabric.backends.ssh.transport import SshTransport
from pytest_fabric.config.schema import AccessConfig
from pytest_fabric.core.hosts import Host
from pytest_fabric.rpc.transport import UnreachableError
from tests.lab import hosts
from tests.lab.common import wait_until, write

SKIP = hosts.get_skip_reason()
pytestmark = [pytest.mark.server, pytest.mark.skipif(SKIP is not None, reason=str(SKIP))]


@pytest.fixture(scope="module")
def lab():
    with hosts.Lab(nodes=3, port=2222, only_first_logs_in=True) as started:
        yield started


def run_over_ssh(lab, node, command, **access):
    with closing(SshTransport(AccessConfig(ssh_config=lab.ssh_config, **access))) as transport:
        pipe = transport.open(Host(node, node), ["bash", "-c", f"exec 2>&1 </dev/null; {command}"])
        return b"".join(iter(pipe.receive, b"")).decode()


@pytest.mark.parametrize("version", [4, 5])
def test_mpirun_runs_across_the_hosts(lab, version):
    prefix = Path("/usr") if version == 4 else hosts.find_open_mpi_5()
    if prefix is None:
        pytest.skip("needs LAB_OMPI5, the prefix of an Open MPI 5")
    program = lab.shared / f"allreduce{version}"
    build = [prefix / "bin/mpicc", "-o", program, hosts.HERE / "allreduce.c"]
    subprocess.run(build, env=os.environ | {"OMPI_CC": "gcc"}, check=True)
    output = run_over_ssh(
        lab,
        "node1",
        f"timeout 60 {prefix}/bin/mpirun --host {','.join(lab.nodes)} --bind-to none "
        f"--mca plm_rsh_args '-p {lab.port}' --mca pml ob1 --mca btl tcp,self {program}",
    )
    ranks = sorted(line for line in output.splitlines() if line.startswith("rank"))
    assert ranks == [f"rank {n} of 3 on node{n + 1}: sum 6" for n in range(3)], output


@pytest.mark.parametrize(
    "path",
    [
        "sys/class/infiniband/mlx5_0/hca_type",
        "sys/module/nvidia/version",
        "proc/driver/nvidia/version",
        "proc/sys/kernel/random/boot_id",
        "dev/kmsg",
        "opt/hpcx/VERSION",
        "etc/crusoe/topology.xml",
    ],
)
def test_nodes_have_separate_files(lab, path):
    for node in lab.nodes:
        write(lab.get_root(node) / path, node)
    assert [lab.run_shell(node, f"cat /{path}") for node in lab.nodes] == lab.nodes


def test_pci_links_lead_into_the_fake_tree(lab):
    device = "devices/fake/pci0000:00/0000:00:01.0"
    write(lab.get_root("node2") / "sys" / device / "vendor", "0x10de")
    (lab.get_root("node2") / "sys/bus/pci/devices/0000:00:01.0").symlink_to(f"../../../{device}")
    assert run_over_ssh(lab, "node2", "realpath -e /sys/bus/pci/devices/*") == f"/sys/{device}\n"


@pytest.mark.parametrize("sudo", ["", "sudo -n"])
def test_logins_find_the_nodes_libraries_and_unlimited_locked_memory(lab, sudo):
    library = lab.get_root("node2") / "lib/libfake.so.1"
    subprocess.run(["gcc", "-shared", "-o", library, "-xc", os.devnull], check=True)
    code = "import ctypes, resource as r; ctypes.CDLL('libfake.so.1')"
    code += "; print(r.getrlimit(r.RLIMIT_MEMLOCK))"
    assert run_over_ssh(lab, "node2", f'{sudo} python3 -c "{code}"') == "(-1, -1)\n"


def test_sudo_can_require_a_password(lab):
    assert run_over_ssh(lab, "node3", "id -un; sudo -n id -un") == "lab\nroot\n"
    lab.set_sudo_password_required("node3")
    assert "a password is required" in run_over_ssh(lab, "node3", "sudo -n id -un")


def test_only_the_first_node_may_log_in(lab):
    hop = f"ssh -o BatchMode=yes -p {lab.port} node3 hostname"
    assert run_over_ssh(lab, "node1", hop) == "node3\n"
    assert "Permission denied" in run_over_ssh(lab, "node2", hop)


@pytest.mark.parametrize("jump", [None, "head"])
def test_a_stopped_sshd_refuses_until_it_is_started(lab, jump):
    lab.stop_sshd("node2")
    with pytest.raises(UnreachableError, match="Connection refused") as raised:
        run_over_ssh(lab, "node2", "true", jump=jump)
    assert raised.value.is_node_fault
    lab.start_sshd("node2")
    assert run_over_ssh(lab, "node2", "hostname", jump=jump) == "node2\n"


def test_lab_exit_removes_processes_and_files():
    with hosts.Lab(nodes=1) as small:
        assert small.list_processes("node1") == []
        assert "host_init.sh" in small.run_shell("node1", "cat /proc/1/cmdline")
        small.run_shell("node1", "setsid -f sleep 987654 >/dev/null 2>&1")
        wait_until(lambda: small.list_processes("node1") == ["sleep 987654"], "sleep to be listed")
        # An open descriptor keeps the kernel from reusing the namespace's inode number.
        namespace_fd = os.open(
            f"/proc/{small._inits['node1'].pid}/ns/pid_for_children", os.O_RDONLY
        )
        namespace = small.run_shell("node1", "readlink /proc/self/ns/pid").strip()
    links = subprocess.run("readlink /proc/[0-9]*/ns/pid", shell=True, capture_output=True)
    os.close(namespace_fd)
    assert namespace not in links.stdout.decode()
    assert not small.shared.parent.exists()
