"""Finds the nodes of a run."""

from contextlib import closing

from pytest_fabric.backends.selection import get_access_backend, list_active_backends
from pytest_fabric.config.target import Target
from pytest_fabric.core.errors import InputError
from pytest_fabric.core.hosts import Host
from pytest_fabric.runner.arguments import RunArguments
from pytest_fabric.runner.target_loading import EXAMPLE_NODES, select_nodes


def resolve_nodes(
    target: Target, arguments: RunArguments, discovered_hosts: tuple[Host, ...] = ()
) -> Target:
    """Return `target` with its nodes. xdist workers pass the controller's `discovered_hosts`."""
    backend = get_access_backend(target)
    if arguments.nodes is not None:
        target = select_nodes(target, arguments.nodes, "--fabric-nodes")
    elif not target.hosts and arguments.simulate:
        counts = (other.count_simulated_nodes(target) for other in list_active_backends(target))
        count = next(filter(None, counts), None)
        expression = f"gpu[01-{count:02}]" if count else EXAMPLE_NODES
        target = select_nodes(target, expression, "--fabric-simulate")
    elif not target.hosts and discovered_hosts:
        target = target.select_hosts(discovered_hosts)
    elif not target.hosts:
        with closing(backend.open_session(target, print)) as session:
            target = target.select_hosts(session.discover_nodes())
    if not target.hosts:
        raise InputError(
            f"{target.name} lists no nodes. Give them with --fabric-nodes 'gpu[01-16]' or as "
            "`nodes:` in a target that extends it, or try it with --fabric-simulate."
        )
    if not arguments.simulate:
        backend.validate_nodes(target)
    target.validate_min_nodes()
    return target
