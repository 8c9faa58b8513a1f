"""Benchmarks a `quick` run on real sshd hosts with fake hardware, which share the local cores."""

import json
import shlex
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from benchmarks import relay
from benchmarks.timing import (
    COMMAND,
    PYTEST,
    BenchmarkRow,
    BenchmarkRunner,
    BenchmarkSkippedError,
    TimedRun,
    Timing,
)
from pytest_fabric.agent.protocol import BOOTSTRAP
from pytest_fabric.hardware.probing import build_initial_sections
from pytest_fabric.rpc.bundle import get_payload
from tests.lab import hosts
from tests.lab.common import make_key, write
from tests.real_hosts.harness import SshHarness

BENCHMARK_DIRECTORY = Path(__file__).parent
SIGNER = "buyer@example.com"
DELAY_SECONDS = 0.05
TESTINFRA = (("paramiko", 8), ("ssh", 4))  # Each backend with the -n that was fastest.


class SshBenchmarkLab:
    """Runs every client in the network namespace of the lab's head node, so it needs no proxy."""

    def __init__(self, runner: BenchmarkRunner, lab: hosts.Lab) -> None:
        self.runner, self.lab = runner, lab
        self.addresses = [lab.addresses[node] for node in lab.nodes]
        self.command_prefix = ("nsenter", f"--target={lab._inits[hosts.HEAD].pid}", "--net")
        known = lab.known_hosts.read_text()
        lab.known_hosts.write_text(known + known.replace("10.77.", "127.77."))
        direct = lab.ssh_config.read_text().partition("ProxyCommand")[0]
        # Use Paramiko's key exchange. OpenSSH's default is slower, which would bias the result.
        direct += "KexAlgorithms curve25519-sha256@libssh.org\n"
        # Without ControlPath, testinfra's ssh backend opens a connection for each command.
        lab.ssh_config.write_text(f"{direct}ControlPath {lab.shared}/%h\n")
        self.harness = SshHarness(
            lab, runner.directory, extends="crusoe-a100", acceptance={"level": "quick"}
        )

    def run_plugin(self, *options: str, **keys: object) -> TimedRun:
        target = self.harness.write_site_target(**{"nodes": self.addresses, **keys})
        return self.runner.run_plugin(target, *options, command_prefix=self.command_prefix)

    def time_clush(self) -> Timing:
        request = {
            "do": "probe",
            "sections": build_initial_sections(self.harness.group),
            "timeout": 60,
            "id": 1,
        }
        line = json.dumps({**request, "sudo": True}).encode()
        input_path = self.runner.directory / "probe"
        input_path.write_bytes(get_payload() + line + b"\n")
        # The agent exits at EOF on stdin, so the shell keeps it open until the response arrives.
        script = (
            f"coproc {shlex.join(['python3', *BOOTSTRAP])}; cat >&${{COPROC[1]}}; "
            "grep -m1 -F response <&${COPROC[0]}"
        )
        clush = (Path(sys.executable).with_name("clush"), "-S", f"-o-F{self.lab.ssh_config}")
        timing = self.runner.time_command(
            *self.command_prefix, *clush, "-w", ",".join(self.addresses), script, stdin=input_path
        )
        if timing.output.count('"DriverVersion"') != len(self.addresses):
            raise RuntimeError(f"clush did not probe every host:\n{timing.output[-2000:]}")
        return timing

    def time_testinfra(self, backend: str, workers: int) -> Timing:
        nvidia_smi = (BENCHMARK_DIRECTORY / "peer/nvidia-smi").read_text()
        for node in self.lab.nodes:
            write(self.lab.get_root(node) / "opt/nvidia-smi", nvidia_smi, 0o755)
        checks = self.runner.directory / "test_peer.py"
        checks.write_text((BENCHMARK_DIRECTORY / "peer/checks.py").read_text())
        options = (f"--connection={backend}", f"--ssh-config={self.lab.ssh_config}", f"-n{workers}")
        command = (*PYTEST, "-p", "testinfra.plugin", *options, checks)
        return self.runner.time_command(
            *self.command_prefix, *command, f"--hosts={','.join(self.addresses)}"
        )

    def run_with_delay(self, *options: str, jump: bool = False) -> tuple[TimedRun, list[int]]:
        """Return the run, and the round trip count of each connection that it opened."""
        remote_addresses = [self.lab.addresses[hosts.HEAD]] if jump else self.addresses
        command = [*self.command_prefix, sys.executable, relay.__file__, str(DELAY_SECONDS / 2)]
        with subprocess.Popen(
            [*command, *remote_addresses], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as relay_process:
            assert relay_process.stdout is not None
            relay_process.stdout.readline()
            relay_addresses = [
                f"{relay.to_loopback_address(address)}:{relay.PORT}" for address in remote_addresses
            ]
            run = self.run_plugin(
                *options,
                **{"access": {"jump": relay_addresses[0]}} if jump else {"nodes": relay_addresses},
            )
            return run, json.loads(relay_process.communicate()[0])

    def time_init(self, nodes: int) -> Timing:
        target = self.harness.write_site_target(nodes=self.addresses[:nodes])
        return self.runner.time_command(*self.command_prefix, *COMMAND, "init", target)


@contextmanager
def start_lab(runner: BenchmarkRunner, nodes: int) -> Iterator[SshBenchmarkLab]:
    if reason := hosts.get_skip_reason():
        raise BenchmarkSkippedError(reason)
    with hosts.Lab(runner.scale_size(nodes)) as lab:
        lab_hosts = SshBenchmarkLab(runner, lab)
        lab_hosts.run_plugin(nodes=lab_hosts.addresses[:1])  # Warms the bytecode cache.
        yield lab_hosts


def benchmark_ssh(runner: BenchmarkRunner) -> Iterator[BenchmarkRow]:
    with start_lab(runner, 64) as lab:
        plugin_run, nodes = lab.run_plugin(), len(lab.addresses)
        yield _compare_with_clush(lab, plugin_run)
        yield _measure_with_delay(lab, plugin_run)
        yield _measure_with_jump_host(lab, plugin_run)
        yield BenchmarkRow(
            f"`init`, {nodes} sshd hosts", str(lab.time_init(nodes)), f"2 hosts: {lab.time_init(2)}"
        )
        yield _compare_with_testinfra(lab, plugin_run)


def benchmark_ssh_256(runner: BenchmarkRunner) -> Iterator[BenchmarkRow]:
    with start_lab(runner, 256) as lab:
        plugin_run = lab.run_plugin()
        yield _compare_with_clush(lab, plugin_run)
        small, large = (
            dict(_time_signing(runner, run))
            for run in (lab.run_plugin(nodes=lab.addresses[:2]), plugin_run)
        )
        for description, timing in large.items():
            yield BenchmarkRow(
                f"{description}, {len(lab.addresses)} sshd hosts",
                str(timing),
                f"2 hosts: {small[description]}",
            )


def _time_signing(runner: BenchmarkRunner, run: TimedRun) -> Iterator[tuple[str, Timing]]:
    key, signers = run.directory.with_suffix(".key"), runner.directory / "signers"
    signers.write_text(f"{SIGNER} {make_key(key)}\n")
    yield (
        "`sign`",
        runner.time_command(*COMMAND, "sign", run.directory, "--key", key, "--as", SIGNER),
    )
    yield "`verify`", runner.time_command(*COMMAND, "verify", run.directory, "--signers", signers)


def _compare_with_clush(lab: SshBenchmarkLab, plugin_run: TimedRun) -> BenchmarkRow:
    clush, bare = (
        lab.time_clush().seconds,
        lab.runner.run_bare_pytest(plugin_run.test_count).seconds,
    )
    ratio = plugin_run.seconds / (clush + bare)
    return BenchmarkRow(
        f"`quick` on {len(lab.addresses)} sshd hosts",
        str(plugin_run),
        f"`clush` with the same probe {clush:.2f} s + "
        f"{plugin_run.test_count:,} empty tests {bare:.2f} s",
        f"{ratio:.2f}x; at most 1.25x",
        ratio <= 1.25,
    )


def _measure_with_delay(lab: SshBenchmarkLab, direct: TimedRun) -> BenchmarkRow:
    (run, trips), (_, single_check_trips) = (
        lab.run_with_delay(),
        lab.run_with_delay("-k", "test_reachable"),
    )
    nodes = len(lab.addresses)
    median_trips, median_single_check_trips = map(
        statistics.median_low, (trips, single_check_trips)
    )
    return BenchmarkRow(
        f"the same with {1000 * DELAY_SECONDS:.0f} ms more for each round trip",
        f"{run}; {len(trips)} connections of {median_trips} round trips",
        f"direct: {direct.seconds:.2f} s; one check: {median_single_check_trips} round trips",
        "no more round trips for more checks; none dropped",
        len(trips) == nodes and median_trips <= median_single_check_trips,
    )


def _measure_with_jump_host(lab: SshBenchmarkLab, direct: TimedRun) -> BenchmarkRow:
    run, connections = lab.run_with_delay(jump=True)
    return BenchmarkRow(
        f"the same through one jump host, {1000 * DELAY_SECONDS:.0f} ms away, with sshd's defaults",
        f"{run}; connections to the jump host: {len(connections)}",
        f"direct: {direct.seconds:.2f} s",
        "every node passes; the one connection is not dropped",
        len(connections) == 1,
    )


def _compare_with_testinfra(lab: SshBenchmarkLab, plugin_run: TimedRun) -> BenchmarkRow:
    if not find_spec("testinfra"):
        raise BenchmarkSkippedError("the last row needs pytest-testinfra")
    peers = {
        f"{backend} `-n{n}`": lab.time_testinfra(backend, n).seconds for backend, n in TESTINFRA
    }
    ratio = min(peers.values()) / plugin_run.seconds
    return BenchmarkRow(
        f"the same checks on {len(lab.addresses)} hosts",
        f"{plugin_run.seconds:.2f} s",
        "pytest-testinfra: " + ", ".join(f"{label} {s:.2f} s" for label, s in peers.items()),
        f"{ratio:.1f}x faster; at least 5x",
        ratio >= 5,
    )
