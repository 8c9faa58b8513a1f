"""Runs the commands of the tutorial pages verbatim against sshd hosts with fake hardware."""

from contextlib import contextmanager

import pytest

from tests.lab.common import find_program, make_key, write
from tests.manual.pages import run_page_examples
from tests.real_hosts.harness import SshHarness, start_lab
from tests.running import CHECKOUT, write_target
from tests.workloads.gpu_stress.fake_cuda import install_cuda

pytestmark = pytest.mark.server


@contextmanager
def start_cluster(directory, nodes):
    """Start the lab, and configure ssh to resolve gpu01, gpu02, ... to its hosts."""
    with start_lab(nodes) as lab:
        harness = SshHarness(lab, directory, extends="crusoe-a100")
        names = [f"Host gpu{n:02}\nHostName {node}\n" for n, node in enumerate(lab.nodes, 1)]
        config = write(directory / ".ssh/config", lab.ssh_config.read_text() + "".join(names))
        # ssh finds its own configuration through passwd, and ignores HOME.
        write(
            directory / "bin/ssh",
            f'#!/bin/sh\nexec {find_program("ssh")} -F {config} "$@"\n',
            0o755,
        )
        yield harness
        harness.assert_no_trace()


def test_getting_started(tmp_path):
    with start_cluster(tmp_path, 2) as harness:
        for node in harness.lab.nodes:
            install_cuda(harness.lab.get_root(node))
        run_page_examples(CHECKOUT / "docs/getting-started.md", tmp_path)
    assert (tmp_path / "first/report.html").exists()


def test_sign_off(tmp_path):
    signers = [
        f"{signer}@example.com {make_key(tmp_path / '.ssh' / key)}\n"
        for signer, key in (("buyer", "id_ed25519"), ("vendor", "vendor"))
    ]
    write(tmp_path / "allowed_signers", "".join(signers))
    with start_cluster(tmp_path, 4) as harness:
        write_target(
            tmp_path, extends="crusoe-a100", nodes="gpu[01-04]", acceptance={"level": "quick"}
        )
        harness.provision_node("node2", "driver-old")
        harness.provision_node("node3", "rdma-port-down", "mlx5_3:1")
        run_page_examples(
            CHECKOUT / "docs/sign-off.md",
            tmp_path,
            lambda: [*map(harness.provision_node, ("node2", "node3"))],
        )
