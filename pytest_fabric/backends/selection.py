"""Selects the registered backends that apply to a target, and imports only those."""

from collections.abc import Iterable

from pytest_fabric.backends.protocol import Backend
from pytest_fabric.config.group import Group
from pytest_fabric.config.target import Target
from pytest_fabric.core.registry import get_registry


def get_backend(name: str) -> Backend:
    backend: Backend = get_registry().backends[name]
    return backend


def get_access_backend(target: Target) -> Backend:
    """Return the backend that `access.via` names."""
    return get_backend(target.settings.access.via)


def list_active_backends(target: Target) -> list[Backend]:
    """Return the backend of `access.via`, and each one whose section some group has."""
    return list_group_backends({target.default_group, *target.named_groups.values()})


def list_group_backends(groups: Iterable[Group]) -> list[Backend]:
    """Return the backends that are active in any of `groups`, in the order of registration."""
    settings = [group.settings for group in groups]
    return [
        get_backend(name)
        for name in get_registry().backends
        if any(entry.access.via == name or getattr(entry, name, None) for entry in settings)
    ]
