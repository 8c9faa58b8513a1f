"""Selects the engine that measures collectives: nccl-tests or the built-in one."""

from collections.abc import Callable
from typing import Protocol

from pytest_fabric.backends.jobs import JobLauncher
from pytest_fabric.config.target import Target
from pytest_fabric.core.requests import CollectiveRequest, PreflightRequest, Request, Response
from pytest_fabric.rpc.pool import AgentPool
from pytest_fabric.workloads.collectives.builtin_engine import BuiltinEngine
from pytest_fabric.workloads.collectives.nccl_tests_engine import NcclTestsEngine


class CollectiveEngine(Protocol):
    def prepare(self, request: PreflightRequest) -> Response:
        """Return {"engine": name, "problems": {node: [reason, next step]}}."""

    def measure(self, request: CollectiveRequest) -> Response:
        """Return {"engine": name, "runs": [...]}, with one run for each group of `request`."""


def create_request_handler(
    target: Target, launcher: JobLauncher
) -> Callable[[Request], Response | None]:
    """Return a function that executes this workload's requests, and returns None for others."""
    engine = EngineSelector(target, launcher.agents, NcclTestsEngine(launcher, target))

    def handle_request(request: Request) -> Response | None:
        if isinstance(request, PreflightRequest):
            return engine.prepare(request)
        return engine.measure(request) if isinstance(request, CollectiveRequest) else None

    return handle_request


class EngineSelector:
    """Routes each measurement to the engine that was last prepared on its nodes."""

    def __init__(self, target: Target, agents: AgentPool, nccl_tests: CollectiveEngine) -> None:
        self._target = target
        self._agents = agents
        self._engines = {"nccl-tests": nccl_tests, "builtin": BuiltinEngine(agents, target)}
        self._engine_name_by_node: dict[str, str] = {}

    def prepare(self, request: PreflightRequest) -> Response:
        for node in request.nodes:
            self._agents.rank_groups.terminate_idle_groups(node)
        name: str = self._target.get_group(request.nodes[0]).nccl.engine
        if name == "auto":
            name, response = self._prepare_auto(request)
        else:
            response = self._engines[name].prepare(request)
        self._engine_name_by_node.update(dict.fromkeys(request.nodes, name))
        return response

    def measure(self, request: CollectiveRequest) -> Response:
        return self._engines[self._engine_name_by_node[request.groups[0][0]]].measure(request)

    def _prepare_auto(self, request: PreflightRequest) -> tuple[str, Response]:
        tests_response = self._engines["nccl-tests"].prepare(request)
        tests_errors = _get_node_errors(tests_response, request)
        if not tests_errors:
            return "nccl-tests", tests_response
        builtin_response = self._engines["builtin"].prepare(request)
        builtin_errors = _get_node_errors(builtin_response, request)
        combined_errors = {
            node: [
                f"for nccl-tests, {tests_errors[node][0]}; for the built-in engine, {reason}",
                f"For nccl-tests: {tests_errors[node][1]} For the built-in engine: {next_step}",
            ]
            for node, (reason, next_step) in builtin_errors.items()
            if node in tests_errors and tests_errors[node][0] != reason
        }
        # If neither engine works on every node, select the one that covers more nodes.
        if len(tests_errors) < len(builtin_errors):
            name, response, errors = "nccl-tests", tests_response, tests_errors
        else:
            name, response, errors = (
                "builtin",
                {**builtin_response, "nccl-tests": tests_response},
                builtin_errors,
            )
        return name, {
            **response,
            "problems": {node: combined_errors.get(node, error) for node, error in errors.items()},
        }


def _get_node_errors(response: Response, request: PreflightRequest) -> dict[str, list[str]]:
    if "error" in response:
        return {node: [response["error"], response.get("next", "")] for node in request.nodes}
    return dict(response["problems"])
