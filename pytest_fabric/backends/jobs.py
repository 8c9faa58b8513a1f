"""The interface through which a workload launches a multi-node MPI program on any backend."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from pytest_fabric.core.errors import Unknown
from pytest_fabric.core.requests import Response

if TYPE_CHECKING:
    from pytest_fabric.rpc.pool import AgentPool

MAX_LOG_BYTES = 512 << 20


@dataclass(frozen=True)
class ProgramSpec:
    """An executable to locate on each node before the first job."""

    name: str
    candidates: tuple[str, ...]  # Paths, or names on PATH. The first executable one is used.
    not_found_reason: str
    not_found_next_step: str


@dataclass(frozen=True)
class JobSpec:
    """One run of an MPI program, with `ranks_per_node` ranks on each of `nodes`."""

    nodes: tuple[str, ...]
    ranks_per_node: int
    command: tuple[str, ...]  # The executable's path, then its arguments.
    environment: Mapping[str, str]
    timeout_seconds: float
    # The agents use the same GPUs meanwhile, so the launcher must not stop the agents.
    shares_gpus: bool = False


@dataclass
class LaunchPreflight:
    """The result of `JobLauncher.prepare`. Each node has either an error or program paths."""

    errors: dict[str, Unknown] = field(default_factory=dict)
    program_paths: dict[str, dict[str, str]] = field(default_factory=dict)  # By node, then name.
    raw_output: Response = field(default_factory=dict)  # JSON, for the journal.


class JobLauncher(Protocol):
    @property
    def agents(self) -> "AgentPool":
        """The agents that run in the same environment as the ranks, such as a container."""

    def prepare(self, nodes: Sequence[str], programs: Sequence[ProgramSpec]) -> LaunchPreflight:
        """Verify that jobs can start on `nodes`, and locate `programs` there."""

    def launch_job(self, job: JobSpec) -> Response:
        """Run `job` on prepared nodes, and return its "status", "stopped" and "log".

        The response has "error" and "next" if the job failed for a reason other than the program,
        such as a lost node or a cancelled allocation. Jobs may be launched concurrently.
        """


def merge_job_output(response: Response) -> Response:
    """Return a command's `response` with "stdout" and "stderr" joined as "log"."""
    merged = dict(response)
    merged["log"] = f"{merged.pop('stdout', '')}\n{merged.pop('stderr', '')}"
    return merged
