"""Launches jobs with mpirun between the probe pods. Private keys stay in their pods."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from pytest_fabric.backends.jobs import (
    JobSpec,
    LaunchPreflight,
    ProgramSpec,
)
from pytest_fabric.backends.kubernetes import scripts
from pytest_fabric.backends.kubernetes.api import ApiError
from pytest_fabric.backends.kubernetes.transport import POD_LOST_NEXT_STEP, PodTransport
from pytest_fabric.backends.mpi.mpirun_launcher import MpirunLauncher
from pytest_fabric.config.target import Target
from pytest_fabric.core.errors import Unknown
from pytest_fabric.core.raw_data import parse_command_result
from pytest_fabric.core.requests import Response
from pytest_fabric.core.threads import iterate_completed, map_concurrently
from pytest_fabric.rpc.pool import AgentPool

_SCRIPT_TIMEOUT_SECONDS, _MAX_OUTPUT_BYTES = 60, 1 << 16
_NEXT_STEP = "The image needs OpenSSH's sshd, ssh and ssh-keygen, and must run as root."


def _configure_target_for_pods(target: Target) -> Target:
    groups = {group: scripts.configure_mpirun_for_pods(group) for group in target.groups}
    return replace(
        target, named_groups={node: groups[target.get_group(node)] for node in target.nodes}
    )


class PodLauncher:
    def __init__(self, agents: AgentPool, target: Target, transport: PodTransport) -> None:
        self.agents = agents
        self._target = _configure_target_for_pods(target)
        self._transport = transport
        self._mpirun = MpirunLauncher(agents, self._target)
        self._prepared_jobs: dict[str, str | None] = {}

    def prepare(self, nodes: Sequence[str], programs: Sequence[ProgramSpec]) -> LaunchPreflight:
        preflight = self._prepare(self._mpirun, nodes, programs)
        self._prepared_jobs |= self._transport.get_job_names(nodes)
        return preflight

    def launch_job(self, job: JobSpec) -> Response:
        mpirun = self._mpirun
        if self._transport.get_job_names(self._prepared_jobs) != self._prepared_jobs:
            # Recreated pods have new keys and addresses.
            mpirun = MpirunLauncher(self.agents, self._target)
            for node, error in self._prepare(mpirun, job.nodes, ()).errors.items():
                return {"error": f"on {node}: {error.reason}", "next": error.next_step}
        run = mpirun.launch_job(job)
        return run if run.get("status") == 0 else run | self._explain_failure(run, job.nodes)

    def _explain_failure(self, run: Response, nodes: tuple[str, ...]) -> Response:
        """Return error fields if an eviction or an API server outage caused `run` to fail."""
        try:
            reason = self._transport.find_lost_pod(nodes)
        except ApiError as error:
            return {"error": str(error), "next": "Check the API server."} if "error" in run else {}
        return {"error": reason, "next": POD_LOST_NEXT_STEP} if reason else {}

    def _prepare(
        self, mpirun: MpirunLauncher, nodes: Sequence[str], programs: Sequence[ProgramSpec]
    ) -> LaunchPreflight:
        """Exchange the public keys of the pods on `nodes`, then prepare `mpirun`."""
        keys, errors = {}, {}
        read_key = partial(self._run_script, script=scripts.PRINT_PUBLIC_KEY)
        for node, response in iterate_completed(read_key, nodes):
            try:
                keys[node] = _parse_public_key(response)
            except Unknown as error:
                errors[node] = error
        if not keys:
            return LaunchPreflight(errors)
        nodes = [node for node in nodes if node in keys]
        trust_script = scripts.render_trust_script(keys.values())
        map_concurrently(partial(self._run_script, script=trust_script), nodes)
        preflight = mpirun.prepare(nodes, programs)  # Its SSH logins verify the key exchange.
        preflight.errors |= errors
        return preflight

    def _run_script(self, node: str, script: str) -> Response:
        return self.agents.run_script(node, script, _SCRIPT_TIMEOUT_SECONDS, _MAX_OUTPUT_BYTES)


def _parse_public_key(response: Response) -> str:
    result = parse_command_result(response, "sshd")
    if result.status != 0:
        raise Unknown(f"sshd did not start in the pod: {result.complaint}", _NEXT_STEP)
    return result.stdout.strip()
