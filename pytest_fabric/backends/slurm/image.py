"""Builds the container image for jobs from `slurm.container.prepare`, or reuses a cached one."""

import secrets
from collections.abc import Sequence
from shlex import quote

from pytest_fabric.backends.slurm import srun
from pytest_fabric.backends.slurm.config import SlurmContainerConfig
from pytest_fabric.backends.slurm.error_mapping import find_target_key, summarize_stderr
from pytest_fabric.backends.slurm.job import SlurmJob
from pytest_fabric.backends.slurm.login_node import LoginNode
from pytest_fabric.core.errors import Unknown
from pytest_fabric.core.threads import iterate_completed
from pytest_fabric.core.units import format_approximate_size
from pytest_fabric.rpc.pool import AgentPool

_SHARED_DIRECTORY_HINT = "Name a directory that all nodes share in slurm.container.folder."


class ContainerImage:
    def __init__(
        self, login: LoginNode, agents: AgentPool, container: SlurmContainerConfig
    ) -> None:
        self.name = container.image
        self._login = login
        self._agents = agents
        self._container = container
        self._is_built = not container.prepare

    def ensure_built(self, job: SlurmJob, nodes: Sequence[str]) -> dict[str, Unknown]:
        """Build the image if needed, and return the errors of the `nodes` that cannot read it.

        Raise Unknown if the image cannot be built.
        """
        cached_path, base_image = srun.get_cached_image_path(self._container), self._container.image
        if not self._is_built and self._is_current(cached_path):
            self.name, self._is_built = cached_path, True
        if self._is_built:
            return self._check_readable(nodes, self.name)
        if read_errors := self._check_readable(nodes, base_image):
            raise next(iter(read_errors.values()))
        scratch_directory = self._create_scratch_directory()
        if read_errors := self._check_readable(nodes, scratch_directory):
            if len(read_errors) == len(nodes):
                return read_errors
            nodes = [node for node in nodes if node not in read_errors]
        self.name, self._is_built = self._build(job, nodes[0], scratch_directory, cached_path), True
        return read_errors

    def _is_current(self, cached_path: str) -> bool:
        newer_base = f"[ {quote(self._container.image)} -nt {quote(cached_path)} ]"
        return (
            self._login.run_to_completion(f"[ -s {quote(cached_path)} ] && ! {newer_base}").status
            == 0
        )

    def _create_scratch_directory(self) -> str:
        """Create a directory that the login node's agent removes however the run ends."""
        directory, required_bytes = str(self._container.folder), self._container.room
        scratch_directory = f"{directory.rstrip('/')}/.pytest-fabric-{secrets.token_hex(8)}"
        cleanup_script = (
            f"trap {quote(f'rm -rf {quote(scratch_directory)}')} EXIT; sleep infinity & wait"
        )
        self._login.start_background(cleanup_script, 2 * self._login.settings.time_limit)
        result = self._login.run_to_completion(
            f"mkdir {quote(scratch_directory)} && stat -f -c '%a %S' {quote(scratch_directory)}"
        )
        if result.status != 0:
            error = result.complaint.rpartition(": ")[2]
            raise Unknown(
                f"the login node cannot write to {directory}: {error}", _SHARED_DIRECTORY_HINT
            )
        block_count, block_size = map(int, result.stdout.split())
        if block_count * block_size < required_bytes:
            free, required = (
                format_approximate_size(byte_count, decimal=True)
                for byte_count in (block_count * block_size, required_bytes)
            )
            next_step = "Free some space, or change slurm.container.folder or room."
            raise Unknown(
                f"{directory} has {free} free, and the image may take {required}", next_step
            )
        return scratch_directory

    def _check_readable(self, nodes: Sequence[str], path: str) -> dict[str, Unknown]:
        if not path.startswith("/"):
            return {}
        timeout_seconds = self._agents.access.probe_timeout
        script = f"[ -r {quote(path)} ]"
        responses = iterate_completed(
            lambda node: self._agents.run_script(node, script, timeout_seconds, 1 << 16), nodes
        )
        if path == self._container.image:
            error = Unknown(f"the node cannot read {path}", "Correct slurm.container.image.")
        else:
            directory = self._container.folder
            error = Unknown(
                f"the node cannot read the login node's {directory}", _SHARED_DIRECTORY_HINT
            )
        return {node: error for node, response in responses if response.get("status") != 0}

    def _build(self, job: SlurmJob, node: str, scratch_directory: str, cached_path: str) -> str:
        """Build the image on `node`, and return its path.

        pyxis saves the container even if a command fails, so the file is renamed only on success.
        """
        temporary_path, container = f"{scratch_directory}/image.sqsh", self._container
        (name,) = job.get_slurm_names([node])
        command = srun.render_image_build(
            self._login.target, container, job.id, name, temporary_path
        )
        build_result = self._login.run_to_completion(command, container.timeout)
        if build_result.status != 0:
            message = summarize_stderr(build_result.stderr) or build_result.complaint
            # The output of `prepare` may match an unrelated key.
            key = find_target_key(message) or ""
            next_step = (
                f"Check slurm.{key if key.startswith('container') else 'container.prepare'}."
            )
            raise Unknown(f"the image was not prepared: {message}", next_step)
        if not container.keep:
            return temporary_path
        move_result = self._login.run_to_completion(
            f"mv {quote(temporary_path)} {quote(cached_path)}"
        )
        if move_result.status != 0:
            raise Unknown(
                f"the image was not saved: {move_result.complaint}", _SHARED_DIRECTORY_HINT
            )
        return cached_path
