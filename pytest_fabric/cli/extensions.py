"""Finds the installed packages that extend pytest-fabric, for commands that run without pytest."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import entry_points

from pytest_fabric.core.registry import HOOK_NAME, Registry, activate_registry

_OUR_DISTRIBUTION = re.compile(r"pytest[-_.]gpu[-_.]fabric(?![\w-])", re.IGNORECASE)


@contextmanager
def activate_installed_extensions() -> Iterator[None]:
    deactivate_registry = activate_registry(_find_installed_hooks())
    try:
        yield
    finally:
        deactivate_registry()


def _find_installed_hooks() -> Iterator[Callable[[Registry], object]]:
    """Yield the hook of each pytest plugin that depends on this package; import no other."""
    for entry_point in entry_points(group="pytest11"):
        requirements = (entry_point.dist and entry_point.dist.requires) or ()
        is_extension = any(map(_OUR_DISTRIBUTION.match, requirements))
        if is_extension and not entry_point.module.startswith("pytest_fabric."):
            yield from filter(None, [getattr(entry_point.load(), HOOK_NAME, None)])
