"""A run's dstack task: its submission, its job launcher and the query for its instances."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import override

from pytest_fabric.backends.dstack.allocation import TaskAllocation
from pytest_fabric.backends.dstack.client import DstackClient, DstackNotFoundError, find_program
from pytest_fabric.backends.dstack.parse import TaskPlacement
from pytest_fabric.backends.dstack.task_config import get_dstack_config, list_rank_hosts
from pytest_fabric.backends.dstack.transport import TaskTransport
from pytest_fabric.backends.jobs import JobLauncher, JobSpec, LaunchPreflight, ProgramSpec
from pytest_fabric.backends.mpi.mpirun_launcher import MpirunLauncher
from pytest_fabric.backends.protocol import BackendSession, StatusCallback
from pytest_fabric.config.target import Target
from pytest_fabric.core.errors import InputError, Unknown
from pytest_fabric.core.hosts import Host
from pytest_fabric.core.requests import (
    Response,
    SchedulerQuery,
)
from pytest_fabric.core.units import format_count
from pytest_fabric.rpc.pool import AgentPool
from pytest_fabric.rpc.transport import Transport


class _TaskLauncher(MpirunLauncher):
    """Runs mpirun over the SSH keys and internal addresses that dstack configures in a task."""

    def __init__(self, agents: AgentPool, target: Target, transport: TaskTransport) -> None:
        super().__init__(agents, target)
        self._transport = transport

    @override
    def prepare(self, nodes: Sequence[str], programs: Sequence[ProgramSpec]) -> LaunchPreflight:
        hosts = self.agents.hosts
        with suppress(Unknown):  # The preflight then reports the error for each node.
            for node, instance in self._transport.get_instances().items():
                hosts[node] = replace(hosts[node], address=instance.internal_ip or node)
        return super().prepare(nodes, programs)

    @override
    def launch_job(self, job: JobSpec) -> Response:
        """Run `job`, and report a terminated task as an error instead of a network fault."""
        response = super().launch_job(job)
        if response.get("status") != 0 and (error := self._transport.find_termination_error()):
            response.update(error=error.reason, next=error.next_step)
        return response


class DstackSession(BackendSession):
    _allocation: TaskAllocation | None = None
    _transport: TaskTransport

    def __init__(self, target: Target, report_status: StatusCallback) -> None:
        super().__init__(target)
        self._settings = get_dstack_config(target)
        self._report_status = report_status

    @override
    def discover_nodes(self) -> tuple[Host, ...]:
        if hosts := list_rank_hosts(self.target):
            return hosts
        raise self._make_config_error("nodes", "is required, unless the target names its nodes")

    @override
    def create_transport(self) -> Transport:
        node_count = len(self.target.nodes) + len(self.target.deselected_nodes)
        if self._settings.nodes not in (None, node_count):
            raise self._make_config_error(
                "nodes", f"differs from the {format_count(node_count, 'node')} listed"
            )
        self._allocation = TaskAllocation(self._create_client(), self.target)
        if not self._settings.apply_fleet:
            self._require_fleet(self._allocation)
        self._transport = TaskTransport(self._allocation, self.target, self._report_status)
        return self._transport

    @override
    def create_launcher(self, agents: AgentPool) -> JobLauncher:
        return _TaskLauncher(agents, self.target, self._transport)

    @override
    def query(self, request: SchedulerQuery) -> Response:
        assert self._allocation is not None
        try:
            instances, allocation = self._transport.get_instances(), self._allocation
            placement = TaskPlacement(
                task=allocation.name, fleet=allocation.fetch_fleet(), instances=instances
            )
        except Unknown as error:
            return {"error": error.reason, "next": error.next_step}
        return placement.model_dump()

    @override
    def close(self) -> None:
        if self._allocation:
            self._allocation.close()

    def _create_client(self) -> DstackClient:
        if program := find_program(self._settings.program):
            return DstackClient(program, self._settings)
        hint = "Run `pip install 'pytest-gpu-fabric[dstack]'`, or give its path here."
        raise self._make_config_error("program", f"{self._settings.program} is not found. {hint}")

    def _require_fleet(self, allocation: TaskAllocation) -> None:
        try:
            allocation.fetch_fleet()
        except DstackNotFoundError:
            hint = "Name one that `dstack fleet` lists, or rent one with dstack.apply_fleet."
            message = f"dstack has no fleet {self._settings.fleet}. {hint}"
            raise self._make_config_error("fleet", message) from None
        except Unknown as error:
            message = self.target.redact(f"{error.reason.rstrip('.')}. {error.next_step}")
            raise self._make_config_error("project", message) from None

    def _make_config_error(self, key: str, message: str) -> InputError:
        return self.target.document.make_error(("dstack", key), message)
