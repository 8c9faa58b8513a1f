"""Measures collectives with nccl-tests, through the job launcher of any backend."""

from pytest_fabric.backends.jobs import JobLauncher
from pytest_fabric.config.target import Target
from pytest_fabric.core.requests import CollectiveRequest, PreflightRequest, Response
from pytest_fabric.core.threads import run_groups
from pytest_fabric.workloads.collectives.nccl_tests_job import build_job, build_program_spec

ENGINE_NAME = "nccl-tests"


class NcclTestsEngine:
    def __init__(self, launcher: JobLauncher, target: Target) -> None:
        self._launcher = launcher
        self._target = target
        self._program_paths: dict[str, dict[str, str]] = {}

    def prepare(self, request: PreflightRequest) -> Response:
        group = self._target.get_group(request.nodes[0])  # A pool's nodes share their `nccl`.
        programs = [build_program_spec(group, collective) for collective in request.collectives]
        preflight = self._launcher.prepare(request.nodes, programs)
        self._program_paths |= preflight.program_paths
        errors = {node: [error.reason, error.next_step] for node, error in preflight.errors.items()}
        return {"engine": ENGINE_NAME, "problems": errors, **preflight.raw_output}

    def measure(self, request: CollectiveRequest) -> Response:
        def launch_group(nodes: tuple[str, ...]) -> Response:
            group = self._target.get_group(nodes[0])
            program_path = self._program_paths[nodes[0]][request.collective]
            return self._launcher.launch_job(build_job(request, group, nodes, program_path))

        return {"engine": ENGINE_NAME, "runs": run_groups(launch_group, request.groups)}
