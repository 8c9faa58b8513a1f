"""The `Collector` Protocol, and the section specs that the agent can read for a collector."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from pytest_fabric.config.group import Group
    from pytest_fabric.hardware.node import Node
    from pytest_fabric.simulator.machine import SimulatedMachine

SectionSpec = dict[str, Any]
Sections = dict[str, SectionSpec]


class Collector[Reading](Protocol):
    """One reading of the initial probe. Add it to `registry.collectors`; see `Node.read`.

    A third-party collector may also have `faults`, a sequence of `Fault` for `--fabric-fault`.
    """

    def build_sections(self, group: "Group") -> Sections:
        """Return the sections to read on each node of `group`, by name.

        The names and specs are stored in the journal. Collectors may share a section: its lists
        and mappings are merged, and its other values must be equal.
        """

    def parse(self, node: "Node") -> Reading:
        """Parse `node.get_section(...)` with no I/O. Raise Unknown for invalid data.

        A result of None is `unknown` too, so that a missing `return` cannot pass a check.
        """

    def simulate(self, machine: "SimulatedMachine") -> None:
        """Store the raw data of a healthy node in `machine`, where a fault can change it.

        Collectors are simulated in the order of their registration.
        """


def build_files_spec(paths: Iterable[str]) -> SectionSpec:
    """Read the text of `paths`. The simulator takes it from `machine.files[path]`."""
    return {"read": "files", "paths": list(paths)}


def build_commands_spec(scripts: Mapping[str, str], *, root: bool = False) -> SectionSpec:
    """Run named bash `scripts`. The simulator returns `machine.command_results[name]`."""
    return {"read": "commands", "scripts": dict(scripts), **({"root": True} if root else {})}


def build_directory_spec(path: str, *patterns: str) -> SectionSpec:
    """Read the files that match `patterns` in each subdirectory of `path`.

    The simulator returns `machine.directories[path]`.
    """
    return {"read": "folders", "root_folder": path, "patterns": patterns}
