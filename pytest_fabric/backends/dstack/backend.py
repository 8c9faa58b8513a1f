"""The backend of `access.via: dstack`."""

from collections.abc import Iterable, Mapping
from typing import override

from pytest_fabric.backends.dstack import collect, configurations, simulate, task_config
from pytest_fabric.backends.dstack.config import DstackConfig
from pytest_fabric.backends.jobs import JobSpec
from pytest_fabric.backends.protocol import Backend, BackendSession, StatusCallback
from pytest_fabric.config.target import Target
from pytest_fabric.core.hosts import Host
from pytest_fabric.core.requests import Response, SchedulerQuery
from pytest_fabric.evidence.journal import Journal
from pytest_fabric.evidence.recorder import Evidence
from pytest_fabric.simulator.machine import SimulatedMachine


class DstackBackend(Backend):
    config_model = DstackConfig
    allocates_nodes = True

    @override
    def open_session(self, target: Target, report_status: StatusCallback) -> BackendSession:
        from pytest_fabric.backends.dstack.session import DstackSession  # Slow to import.

        return DstackSession(target, report_status)

    @override
    def list_dry_run_hosts(self, target: Target) -> tuple[Host, ...]:
        return task_config.list_rank_hosts(target)

    @override
    def render_setup(self, target: Target) -> str:
        return configurations.render_dry_run_setup(target)

    @override
    def render_job(self, target: Target, job: JobSpec) -> str:
        return configurations.render_dry_run(target, job)

    @override
    def validate_target(self, target: Target) -> None:
        task_config.validate_task(target)

    @override
    def run_initial_queries(self, target: Target, evidence: Evidence) -> None:
        collect.run_initial_queries(target, evidence)

    @override
    def list_partial_run_reasons(self, target: Target, journal: Journal) -> Iterable[str]:
        return collect.list_partial_run_reasons(target, journal)

    @override
    def list_notes(self, target: Target, journal: Journal) -> Iterable[str]:
        return collect.list_notes(target, journal)

    @override
    def configure_simulated_machine(self, machine: SimulatedMachine) -> None:
        simulate.configure_machine(machine)

    @override
    def simulate_query(
        self, machines: Mapping[str, SimulatedMachine], request: SchedulerQuery
    ) -> Response:
        return simulate.simulate_query(machines, request)


BACKEND = DstackBackend()
