"""Launches jobs with mpirun, after verifying its prerequisites on each node."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from pytest_fabric.backends.jobs import (
    MAX_LOG_BYTES,
    JobSpec,
    LaunchPreflight,
    ProgramSpec,
    merge_job_output,
)
from pytest_fabric.backends.mpi import mpirun
from pytest_fabric.backends.mpi.launch_node import LaunchNode
from pytest_fabric.backends.mpi.programs import parse_program_path, render_program_lookup
from pytest_fabric.config.target import Target
from pytest_fabric.core.errors import Unknown
from pytest_fabric.core.raw_data import read_section
from pytest_fabric.core.requests import Response
from pytest_fabric.core.threads import iterate_completed, map_concurrently
from pytest_fabric.hardware.rdma.parse_hpcx import parse_mpirun_version
from pytest_fabric.rpc.pool import AgentPool

_LOG_BYTES_PER_NODE = 32 << 20  # Bounds the total when many jobs run concurrently.


@dataclass(frozen=True)
class _OpenMpiInstallation:
    version: str
    program_paths: tuple[tuple[str, str], ...]

    def __str__(self) -> str:
        return " and ".join([f"Open MPI {self.version}", *dict(self.program_paths).values()])


class MpirunLauncher:
    def __init__(self, agents: AgentPool, target: Target) -> None:
        self.agents = agents
        self._target = target
        self._launch_nodes: dict[str, LaunchNode] = {}

    def prepare(self, nodes: Sequence[str], programs: Sequence[ProgramSpec]) -> LaunchPreflight:
        responses = dict(iterate_completed(lambda node: self._probe_node(node, programs), nodes))
        outputs = {node: response.get("launch") for node, response in responses.items()}
        preflight = LaunchPreflight(raw_output={"looks": outputs, "logins": {}})
        installations: dict[str, _OpenMpiInstallation] = {}
        for node in nodes:
            try:
                installations[node] = _parse_installation(responses[node], programs)
            except Unknown as error:
                preflight.errors[node] = error
        if not installations:
            return preflight
        majority = Counter(installations.values()).most_common(1)[0][0]
        preflight.errors |= _find_mismatches(installations, majority)
        consistent = {node: responses[node] for node in nodes if node not in preflight.errors}
        launch_node = LaunchNode(self.agents, self._target, consistent)
        self._launch_nodes |= dict.fromkeys(consistent, launch_node)
        preflight.errors |= launch_node.errors
        preflight.raw_output["logins"] = launch_node.login_responses
        preflight.program_paths = {
            node: dict(majority.program_paths) for node in nodes if node not in preflight.errors
        }
        return preflight

    def launch_job(self, job: JobSpec) -> Response:
        """Run `job`. If a launch node outside `job.nodes` is lost, retry from the next one."""
        nodes, group = job.nodes, self._target.get_group(job.nodes[0])
        while True:
            self.agents.guard_nodes(*nodes)
            if loss := self._find_node_loss(nodes):
                return loss
            origin, peers = nodes[0], [mpirun.LOCAL_PEER]
            if len(nodes) > 1:
                try:
                    origin, peers = self._launch_nodes[nodes[0]].resolve_peers(nodes)
                except Unknown as error:
                    return {"error": error.reason, "next": error.next_step}
            response = self._run_script(origin, job, mpirun.render_job_script(job, group, peers))
            if origin in nodes or "error" not in response:
                return response
            if not self.agents.find_connection_error(origin):
                return response

    def _run_script(self, origin: str, job: JobSpec, script: str) -> Response:
        """Run `script` on the node `origin`, and kill the job's remaining ranks if it fails."""
        agents, nodes = self.agents, job.nodes
        process_tag = agents.create_guarded_tag(origin, *nodes)
        limit = min(_LOG_BYTES_PER_NODE * len(nodes), MAX_LOG_BYTES)

        def stop_on_node_loss(*_: object) -> None:
            # mpirun would wait for an unresponsive node until the timeout.
            if self._find_node_loss(nodes):
                agents.terminate_processes(origin, process_tag)

        run = partial(
            agents.run_script,
            script=script,
            timeout=job.timeout_seconds,
            limit=limit,
            process_tag=process_tag,
        )
        ((_, response),) = iterate_completed(run, [origin], stop_on_node_loss)
        if "error" in response:
            response["error"] = f"on {origin}: {response['error']}"
        if response.get("status") != 0:
            reachable_nodes = [node for node in nodes if not agents.find_connection_error(node)]
            map_concurrently(
                partial(agents.terminate_processes, process_tag=process_tag), reachable_nodes
            )
            response |= self._find_node_loss(nodes)
        return {**merge_job_output(response), "launched_from": origin, "command": script}

    def _find_node_loss(self, nodes: Sequence[str]) -> Response:
        for node in nodes:
            if loss := self.agents.find_connection_error(node):
                return {"error": f"on {node}: {loss.reason}", "next": loss.next_step}
        return {}

    def _probe_node(self, node: str, programs: Sequence[ProgramSpec]) -> Response:
        group = self._target.get_group(node)
        scripts = {
            "mpirun": mpirun.render_version_check(group),
            "identity": mpirun.IDENTITY_SCRIPT,
            "room": mpirun.TMPDIR_CHECK_SCRIPT,
            **{program.name: render_program_lookup(group, program) for program in programs},
        }
        self.agents.guard_nodes(node)
        sections: dict[str, Response] = {
            "launch": {"read": "commands", "scripts": scripts},
            "network": {"read": "network"},
        }
        return self.agents.probe(node, sections)


def _parse_installation(
    response: Response, programs: Sequence[ProgramSpec]
) -> _OpenMpiInstallation:
    outputs = read_section(response, "launch", "the prerequisites of mpirun")
    try:
        version = parse_mpirun_version(outputs.get_stdout("mpirun"))
    except Unknown as error:
        next_step = "Install Open MPI 4 or 5, or name it in nccl.mpirun.path or expect.hpcx."
        raise Unknown(f"Open MPI cannot be run: {error.reason}", next_step) from None
    if tmpdir_error := outputs.get_stdout("room").strip():
        next_step = "Open MPI stores session files there. Free space, or set TMPDIR for logins."
        raise Unknown(tmpdir_error, next_step)
    paths = tuple(
        (program.name, parse_program_path(outputs.get_stdout(program.name), program))
        for program in programs
    )
    return _OpenMpiInstallation(version, paths)


def _find_mismatches(
    installations: dict[str, _OpenMpiInstallation], majority: _OpenMpiInstallation
) -> dict[str, Unknown]:
    next_step = "mpirun needs the same Open MPI and the same paths on every node."
    return {
        node: Unknown(f"it has {installation}; the others have {majority}", next_step)
        for node, installation in installations.items()
        if installation != majority
    }
