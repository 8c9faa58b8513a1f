"""A workload that measures the SHA-256 throughput of one CPU core on every node.

    hashing:
      min_throughput: 0.2  # GB/s

It runs one shell command on all eligible nodes concurrently, and needs no GPU.
"""

import re
from collections.abc import Iterator
from typing import override

from pytest_fabric.cluster import Metric, Node, Unknown
from pytest_fabric.cluster.extensions import (
    CommandRequest,
    Fault,
    GBs,
    PerNodeWorkload,
    Request,
    Response,
    Section,
    SimulatedCluster,
    SimulatedMachine,
    make_command_result,
    parse_command_result,
)

SIZE_BYTES = 1 << 27
# The digest of that many zero bytes. It proves that all of them were hashed.
DIGEST = "254bcc3fc4f27172636df4bf32de9f107f620d559b20d760197e452b97453917"
COMMAND = (
    f"start=$(date +%s%N); head -c {SIZE_BYTES} /dev/zero | sha256sum"
    ' && echo "$(($(date +%s%N) - start)) ns"'
)
_OUTPUT = re.compile(rf"{DIGEST}  -\n([1-9]\d{{0,17}}) ns\n")
_SIMULATED_GBS, _SIMULATED_SLOW_GBS = 1.5, 0.05


class HashingConfig(Section):
    min_throughput: GBs
    """The SHA-256 throughput of one core, in GB/s."""


def inject_slow_cpu(machine: SimulatedMachine) -> None:
    """The CPU is stuck at a low clock frequency."""
    machine.latent_faults["slow_cpu"] = True


class HashingWorkload(PerNodeWorkload[float]):
    """The result of a node is its throughput in GB/s."""

    check_id = "hashing.throughput"
    phase = "hashing"
    config_model = HashingConfig
    faults = (
        Fault(
            "slow-cpu", check_id, inject_slow_cpu, target_defaults="hashing: {min_throughput: 0.2}"
        ),
    )

    @override
    def build_request(self, node: Node) -> CommandRequest:
        return CommandRequest(node.name, COMMAND, self.phase, occurrence=1)

    @override
    def parse_response(self, node: Node, response: Response) -> float:
        result = parse_command_result(response, "sha256sum")
        if result.status != 0 or not (match := _OUTPUT.fullmatch(result.stdout)):
            raise Unknown(f"sha256sum did not print the expected digest: {result.complaint}")
        return SIZE_BYTES / int(match[1])  # Bytes per nanosecond are GB/s.

    @override
    def list_metrics(self, node: Node, result: float) -> Iterator[Metric]:
        minimum = node.promised("hashing.min_throughput")
        yield Metric("sha256_throughput", round(result, 3), "GB/s", node.name, minimum=minimum)

    @override
    @classmethod
    def simulate(cls, cluster: SimulatedCluster, request: Request) -> Response | None:
        if not (isinstance(request, CommandRequest) and request.command == COMMAND):
            return None
        is_slow = cluster.machines[request.node].latent_faults.get("slow_cpu")
        nanoseconds = round(SIZE_BYTES / (_SIMULATED_SLOW_GBS if is_slow else _SIMULATED_GBS))
        return make_command_result(f"{DIGEST}  -\n{nanoseconds} ns\n")
