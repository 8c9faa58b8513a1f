"""The collector for the PCI tree and its ACS registers."""

from pytest_fabric.config.group import Group
from pytest_fabric.hardware.collector import Sections
from pytest_fabric.hardware.pci.parse import PciTree, parse_pci_tree
from pytest_fabric.hardware.pci.simulate import add_pci_tree
from pytest_fabric.hardware.snapshot import NodeSnapshot
from pytest_fabric.simulator.machine import SimulatedMachine


class PciCollector:
    def build_sections(self, group: Group) -> Sections:
        return {"pci": {"read": "pci"}, "acs": {"read": "acs"}}

    def parse(self, node: NodeSnapshot) -> PciTree:
        return parse_pci_tree(node.get_section("pci", "the PCI tree"))

    def simulate(self, machine: SimulatedMachine) -> None:
        add_pci_tree(machine)


PCI_COLLECTOR = PciCollector()
