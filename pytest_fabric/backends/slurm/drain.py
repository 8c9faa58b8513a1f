"""Renders the commands that drain rejected nodes. The run never executes them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from shlex import join

from pytest_fabric.backends.slurm.rules import STATE_CHECK
from pytest_fabric.backends.slurm.srun import format_hostlist
from pytest_fabric.config.target import Target
from pytest_fabric.core.results import Result


def render_drain_commands(
    target: Target, results: Sequence[Result], slurm_names: Mapping[str, str]
) -> list[str]:
    """Return one command for each set of failed checks.

    A node that is already out of service is omitted, so that it keeps its Reason.
    """
    failed_checks = defaultdict(list)
    for result in results:
        if (
            result.node
            and result.outcome == "failed"
            and target.get_group(result.node).settings.slurm
        ):
            failed_checks[result.node].append(result.check)
    nodes_by_reason = defaultdict(list)
    for node, checks in failed_checks.items():
        if STATE_CHECK not in checks:
            nodes_by_reason[f"pytest-fabric: {', '.join(sorted(checks))}"].append(
                slurm_names.get(node, node)
            )
    return [
        join(
            [
                "scontrol",
                "update",
                f"NodeName={format_hostlist(nodes)}",
                "State=DRAIN",
                f"Reason={reason}",
            ]
        )
        for reason, nodes in nodes_by_reason.items()
    ]
