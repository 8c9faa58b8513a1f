"""Launches jobs with srun, as steps of the run's allocation."""

import re
from collections.abc import Sequence

from pytest_fabric.backends.jobs import (
    MAX_LOG_BYTES,
    JobSpec,
    LaunchPreflight,
    ProgramSpec,
    merge_job_output,
)
from pytest_fabric.backends.mpi.programs import parse_program_path, render_program_lookup
from pytest_fabric.backends.slurm import srun
from pytest_fabric.backends.slurm.allocation import SlurmAllocation
from pytest_fabric.backends.slurm.error_mapping import choose_next_step, summarize_stderr
from pytest_fabric.backends.slurm.image import ContainerImage
from pytest_fabric.backends.slurm.job import SlurmJob
from pytest_fabric.backends.slurm.login_node import LoginNode
from pytest_fabric.backends.slurm.parse_gres import split_by_node
from pytest_fabric.backends.slurm.transport import StepTransport
from pytest_fabric.core.errors import Unknown
from pytest_fabric.core.raw_data import CommandResult
from pytest_fabric.core.requests import Response
from pytest_fabric.core.threads import iterate_completed
from pytest_fabric.rpc.pool import AgentPool
from pytest_fabric.rpc.transport import UnreachableError

_DIFFERENT_JOB_ERROR = Unknown(
    "its Gres differs from the others', so it is in another job",
    "Give the nodes the same Gres, or put them in different groups.",
)


class SrunLauncher:
    def __init__(
        self, login: LoginNode, allocation: SlurmAllocation, host_agents: AgentPool
    ) -> None:
        self.agents = self._host_agents = host_agents
        self._login = login
        self._target = login.target
        self._allocation = allocation
        self._container = container = login.settings.container
        self._image = ContainerImage(login, host_agents, container) if container else None
        self._startup_seconds = container.timeout if container else 0
        if container:  # Probes keep using `host_agents`, since they must not read the image.
            transport = StepTransport(login, allocation, container)
            overrides = {"python": container.python, "sudo": False}
            access = host_agents.access.model_copy(update=overrides)
            self.agents = AgentPool(transport, self._target.hosts, access)
            # Otherwise a probe would report idle ranks in the container as foreign processes.
            host_agents.rank_groups = self.agents.rank_groups

    def prepare(self, nodes: Sequence[str], programs: Sequence[ProgramSpec]) -> LaunchPreflight:
        preflight = LaunchPreflight(raw_output={"looks": {}})
        try:
            slurm_job = self._allocation.get_job(nodes[0])
            members = [node for node in nodes if node in slurm_job.nodes]
            errors = {node: _DIFFERENT_JOB_ERROR for node in nodes if node not in slurm_job.nodes}
            if self._image:
                errors |= self._image.ensure_built(slurm_job, members)
            preflight.errors = errors
            if usable_nodes := [node for node in members if node not in errors]:
                self._locate_programs(slurm_job, usable_nodes, programs, preflight)
        except (Unknown, UnreachableError) as error:
            preflight.errors = dict.fromkeys(nodes, Unknown(error.reason, error.next_step))
        return preflight

    def launch_job(self, job: JobSpec) -> Response:
        try:
            slurm_job = self._allocation.get_job(job.nodes[0])
        except UnreachableError as error:
            return {"error": error.reason, "next": error.next_step}
        script = srun.render_job_step(
            job,
            self._target.get_group(job.nodes[0]),
            slurm_job.id,
            slurm_job.get_slurm_names(job.nodes),
            self._build_step_options(slurm_job),
        )
        timeout_seconds = job.timeout_seconds + self._startup_seconds
        response = self._login.run(script, timeout_seconds, MAX_LOG_BYTES)
        # A lost node, or a cancelled or expired allocation, must not count as a network fault.
        has_failed = response.get("status") != 0 and "error" not in response
        if has_failed and (loss := self._find_job_or_node_loss(slurm_job, job.nodes)):
            response |= {"error": loss.reason, "next": loss.next_step}
        return {**merge_job_output(response), "command": script}

    def close(self) -> None:
        if self._container:
            self.agents.close()

    def _build_step_options(self, slurm_job: SlurmJob) -> list[str]:
        options = list(slurm_job.gres_options)
        if self._container and self._image:
            image = self._image.name
            options += srun.build_rootless_container_options(self._target, self._container, image)
        return options

    def _locate_programs(
        self,
        slurm_job: SlurmJob,
        nodes: Sequence[str],
        programs: Sequence[ProgramSpec],
        preflight: LaunchPreflight,
    ) -> None:
        """Add the paths of `programs`, or an error, to `preflight` for each of `nodes`.

        The lookup step has the options of a job step, so it also tests the image and MPI plugin.
        """
        group, names = self._target.get_group(nodes[0]), slurm_job.get_slurm_names(nodes)
        script = "\n".join(
            srun.prefix_output(render_program_lookup(group, program), f"/{program.name}")
            for program in programs
        )
        options, mpi = self._build_step_options(slurm_job), self._login.settings.mpi
        command = srun.render_per_node_step(slurm_job.id, names, options, script, mpi)
        timeout_seconds = self.agents.access.probe_timeout + self._startup_seconds
        step = self._login.run_to_completion(command, timeout_seconds)
        outputs = preflight.raw_output["looks"] = split_by_node(step.stdout)
        for node, name in zip(nodes, names, strict=True):
            try:
                preflight.program_paths[node] = {
                    program.name: self._parse_lookup(
                        outputs.get(f"{name}/{program.name}", ""), program, step
                    )
                    for program in programs
                }
            except Unknown as error:
                preflight.errors[node] = error

    def _parse_lookup(self, output: str, program: ProgramSpec, step: CommandResult) -> str:
        """Return the path of `program` from one task's `output`, which ends with its status."""
        match = re.fullmatch(r"(.*)status 0\n", output, re.S)
        if match is None:
            message = summarize_stderr(step.stderr) or step.complaint
            next_step = choose_next_step(message, "Read slurmd's log.")
            raise Unknown(f"the job step did not run on the node: {message}", next_step)
        try:
            return parse_program_path(match[1], program)
        except Unknown as error:
            if self._container is None:
                raise
            next_step = f"{error.next_step} slurm.container.prepare installs into the image."
            raise Unknown(f"in the image, {error.reason}", next_step) from None

    def _find_job_or_node_loss(self, slurm_job: SlurmJob, nodes: Sequence[str]) -> Unknown | None:
        if error := slurm_job.check_running():
            return error
        responses = iterate_completed(lambda node: self._host_agents.probe(node, {}), nodes)
        for node, response in responses:
            if "error" in response:
                return Unknown(f"on {node}: {response['error']}", response.get("next", ""))
        return None
