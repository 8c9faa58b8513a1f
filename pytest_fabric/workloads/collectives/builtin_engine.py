"""The built-in engine: the agents call NCCL directly, with no MPI and no SSH between nodes."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence

from pytest_fabric.agent.protocol import Message
from pytest_fabric.backends.mpi.mpirun import render_prelude
from pytest_fabric.config.target import Target
from pytest_fabric.core.errors import Unknown
from pytest_fabric.core.internal_errors import capture_errors, find_agent_error
from pytest_fabric.core.raw_data import read_section
from pytest_fabric.core.requests import CollectiveRequest, PreflightRequest, Response
from pytest_fabric.core.threads import iterate_completed, map_concurrently, run_groups
from pytest_fabric.rpc.pool import AgentPool
from pytest_fabric.rpc.rank_groups import RankGroup, RankGroupConfig
from pytest_fabric.workloads.collectives.builtin_response import (
    BuiltinRunRecord,
    format_nccl_version,
    has_failed,
    has_timed_out,
)
from pytest_fabric.workloads.collectives.nccl_tests_job import build_rank_environment

ENGINE = "builtin"
_GRACE_SECONDS = 3  # After one node fails, the other nodes have this long to respond.
# The fraction of a GPU's free memory for each of the two buffers. NCCL needs the remainder.
_BUFFER_FRACTION = 0.45
_NEXT_STEP_BY_LIBRARY = {
    "libcuda": "Repair the NVIDIA driver; a container needs its `compute` capability.",
    "libnccl": (
        "Install NCCL (a package, or the wheel nvidia-nccl-cu12), set its path in nccl.libraries, "
        "or upload one with access.stage."
    ),
}


class BuiltinEngine:
    def __init__(self, agents: AgentPool, target: Target) -> None:
        self._agents = agents
        self._rank_groups = agents.rank_groups
        self._target = target

    def prepare(self, request: PreflightRequest) -> Response:
        probes = dict(iterate_completed(self._probe_libraries, request.nodes))
        problems: dict[str, list[str]] = {}
        versions: dict[str, str] = {}
        for node in request.nodes:
            try:
                versions[node] = _parse_nccl_version(probes[node])
            except Unknown as error:
                problems[node] = [error.reason, error.next_step]
        for majority_version, _ in Counter(versions.values()).most_common(1):
            for node in (node for node in versions if versions[node] != majority_version):
                reason = f"NCCL version is {versions[node]}, but {majority_version} on most nodes"
                next_step = "Install the same version on all nodes, or upload it with access.stage."
                problems[node] = [reason, next_step]
        libraries = {node: probe.get("libraries") for node, probe in probes.items()}
        return {"engine": ENGINE, "problems": problems, "looks": libraries}

    def measure(self, request: CollectiveRequest) -> Response:
        runs = run_groups(lambda nodes: self._measure_group(request, nodes), request.groups)
        return {"engine": ENGINE, "runs": runs}

    def _probe_libraries(self, node: str) -> Response:
        group = self._target.get_group(node)
        spec = {
            "read": "rank_processes.probe_libraries",
            "prelude": "\n".join(render_prelude(group, dict(group.nccl.env))),
            "libraries": group.nccl.libraries,
        }
        return self._agents.probe(node, {"libraries": spec})

    def _acquire_rank_group(self, request: CollectiveRequest, node: str) -> RankGroup:
        script = "\n".join(
            render_prelude(self._target.get_group(node), build_rank_environment(request))
        )
        devices = filter(None, request.env.get("CUDA_VISIBLE_DEVICES", "").split(","))
        return self._rank_groups.acquire_group(
            node, RankGroupConfig(script, request.gpus, frozenset(devices))
        )

    def _measure_group(self, request: CollectiveRequest, nodes: tuple[str, ...]) -> Response:
        timeout = self._target.get_group(nodes[0]).nccl.timeout
        deadline = time.monotonic() + timeout
        rank_groups: dict[str, RankGroup] = {}

        def send(node: str, message: Message) -> Response:
            seconds = round(max(deadline - time.monotonic(), 1), 1)
            libraries = self._target.get_group(node).nccl.libraries
            message = {**message, "libraries": libraries, "timeout": seconds}
            return self._rank_groups.send_request(rank_groups[node], message, seconds)

        def initialize_ranks(node: str) -> Response:
            rank_group = rank_groups[node] = self._acquire_rank_group(request, node)
            message = {
                "do": "initialize_ranks",
                "prelude": rank_group.config.prelude,
                "gpus": request.gpus,
            }
            return send(node, {**message, "creates_unique_id": node == nodes[0]})

        ready = map_concurrently(capture_errors(initialize_ranks), nodes)
        record = BuiltinRunRecord(request, nodes, timeout, ready)
        if not any(map(has_failed, ready)):
            ranks = [rank["found"] for response in ready for rank in response["ranks"]]
            record.max_message_bytes = int(
                min(rank["free_bytes"] for rank in ranks) * _BUFFER_FRACTION
            )
            message = {
                "do": "measure",
                "unique_id": ranks[0].pop("unique_id"),
                "rank_count": len(ranks),
                "collective": request.collective,
                "sizes": record.sizes,
                "iterations": request.iterations,
                "warmup": request.warmup,
            }
            first_rank_by_node = {node: index * request.gpus for index, node in enumerate(nodes)}
            record.measured = self._run_until_failure(
                lambda node: send(node, {**message, "first_rank": first_rank_by_node[node]}),
                rank_groups,
                nodes,
            )
        if record.is_complete:
            for rank_group in rank_groups.values():
                self._rank_groups.release_group(rank_group)
        else:
            self._terminate_groups(rank_groups)
        # Without this, an exception in a rank would count as a failure of its node.
        errors = filter(None, map(find_agent_error, (*ready, *record.measured)))
        error = next(errors, None)
        return record.build_response() | (error.to_response() if error else {})

    def _run_until_failure(
        self,
        job: Callable[[str], Response],
        rank_groups: dict[str, RankGroup],
        nodes: Sequence[str],
    ) -> list[Response]:
        """Run `job` on all `nodes`; after a failure, terminate the ranks that wait for it."""
        # An error is only logged here; `_measure_group` repeats the termination, and raises it.
        abort_timer = threading.Timer(
            _GRACE_SECONDS, capture_errors(self._terminate_groups), [rank_groups]
        )
        abort_timer.daemon = True
        responses: dict[str, Response] = {}
        # A collective blocks until every rank has joined, so no node may be queued.
        for node, response in iterate_completed(capture_errors(job), nodes, max_threads=len(nodes)):
            responses[node] = response
            if has_failed(response) and not has_timed_out(response) and abort_timer.ident is None:
                abort_timer.start()
        abort_timer.cancel()
        return [responses[node] for node in nodes]

    def _terminate_groups(self, rank_groups: dict[str, RankGroup]) -> Response:
        return dict(
            iterate_completed(
                lambda node: self._rank_groups.terminate_group(rank_groups[node]), list(rank_groups)
            )
        )


def _parse_nccl_version(probe: Response) -> str:
    response = read_section(probe, "libraries", "the GPU libraries")
    libraries = response.get_section("found")
    for library, next_step in _NEXT_STEP_BY_LIBRARY.items():
        if library not in libraries.raw:
            raise Unknown(f"{library} cannot be used: {response.get_text('error')}", next_step)
    return format_nccl_version(libraries.get_section("libnccl").get("version", int))
