"""A collector for the transparent huge page (THP) mode, with a simulation and a fault."""

import re

from pytest_fabric.cluster import Node
from pytest_fabric.cluster.extensions import (
    Fault,
    Group,
    Sections,
    SimulatedMachine,
    build_files_spec,
)

MODE_PATH = "/sys/kernel/mm/transparent_hugepage/enabled"


def disable_huge_pages(machine: SimulatedMachine) -> None:
    """Transparent huge pages are disabled."""
    machine.files[MODE_PATH] = "always madvise [never]\n"


class HugePagesCollector:
    faults = (Fault("hugepages-disabled", "hugepages.enabled", disable_huge_pages),)

    def build_sections(self, group: Group) -> Sections:
        return {"hugepages": build_files_spec([MODE_PATH])}

    def parse(self, node: Node) -> str:
        """Return the mode that is in brackets, as in "always [madvise] never"."""
        files = node.get_section("hugepages", "the transparent huge page mode")
        if match := re.search(r"\[(always|madvise|never)\]", files.get_text(MODE_PATH)):
            return match[1]
        raise files.make_invalid_error(MODE_PATH)

    def simulate(self, machine: SimulatedMachine) -> None:
        machine.files[MODE_PATH] = "always [madvise] never\n"


COLLECTOR = HugePagesCollector()
