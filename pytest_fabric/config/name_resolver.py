"""Resolves a node name in a group, a waiver or an option to a node of the target."""

import re
from collections.abc import Iterable

from pytest_fabric.core.errors import InputError


class NodeNameResolver:
    def __init__(self, names: Iterable[str]) -> None:
        self.names = frozenset(names)
        self._by_lower_case = {name.lower(): name for name in self.names}
        self._by_unpadded_name = {_strip_zero_padding(name): name for name in self.names}

    def resolve(self, name: str) -> str:
        """Return the listed name that matches `name` case-insensitively, or else `name`."""
        if listed := self._by_lower_case.get(name.lower()):
            return listed
        if similar := self._by_unpadded_name.get(_strip_zero_padding(name)):
            raise InputError(f"there is no node {name}. Did you mean '{similar}'?")
        return name


def _strip_zero_padding(name: str) -> str:
    return re.sub("(?<![0-9])0+(?=[0-9])", "", name.lower())
