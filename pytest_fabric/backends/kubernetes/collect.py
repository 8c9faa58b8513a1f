"""Collects the Kubernetes API objects that checks read, and the notes for the report."""

from collections.abc import Iterator
from contextlib import suppress

from pytest_fabric.backends.kubernetes import pod_config
from pytest_fabric.backends.kubernetes.pod_config import get_kubernetes_config
from pytest_fabric.backends.kubernetes.state import KubernetesState, list_queries, make_query
from pytest_fabric.config.target import Target
from pytest_fabric.core.errors import Unknown
from pytest_fabric.core.hostlist import fold
from pytest_fabric.evidence.journal import Journal
from pytest_fabric.evidence.recorder import Evidence


def run_initial_queries(target: Target, evidence: Evidence) -> None:
    """Run the queries that must precede the initial probe."""
    if sections := [section for group in target.groups if (section := group.settings.kubernetes)]:
        # This runs first, because it waits for health-check taints to be removed.
        evidence.execute_requests([make_query("nodes")])
        requests = (request for section in sections for request in list_queries(section))
        evidence.execute_requests(list(dict.fromkeys(requests)))


def create_state(evidence: Evidence) -> KubernetesState:
    return KubernetesState(lambda request: evidence.execute_requests([request])[0])


def list_partial_run_reasons(target: Target, journal: Journal) -> Iterator[str]:
    """Yield a note if `kubernetes.count` covers selected nodes that the run did not test."""
    state, expected_nodes = KubernetesState(lambda request: journal.find(request) or {}), set()
    for settings in map(get_kubernetes_config, target.groups):
        if settings.count:
            with suppress(Unknown):  # The check kubernetes.node_count reports the error.
                expected_nodes.update(state.list_selected_nodes(settings.selector))
    if untested_nodes := expected_nodes.difference(target.nodes, target.deselected_nodes):
        yield f"Partial run: kubernetes.count also covers {fold(untested_nodes)}."


def list_notes(target: Target) -> Iterator[str]:
    for group, nodes in target.groups.items():
        if unread_count := pod_config.count_unrequested_gpus(group):
            gpu_count = pod_config.count_node_gpus(group)
            yield (
                f"On {fold(nodes)}, {unread_count} of each node's {gpu_count} GPUs were only "
                "counted: the pod did not request them, so they were neither read nor measured."
            )
