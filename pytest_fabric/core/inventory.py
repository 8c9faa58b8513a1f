"""The parts of a node, and the changes between two inventories."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class InventoryPart:
    """A hardware or software component. A field that could not be read is empty."""

    kind: str  # gpu, port, drive or software.
    name: str
    model: str = ""
    serial: str = ""
    id: str = ""  # A GPU's UUID or an adapter's GUID.
    address: str = ""
    version: str = ""  # Of the firmware, for hardware.

    @property
    def slot(self) -> tuple[str, str, str]:
        """The part's location. Devices are renumbered if one is missing, but keep their address."""
        return self.kind, self.address or self.name, self.name.partition(":")[2]

    @property
    def identity(self) -> str:
        return f"serial {self.serial}" if self.serial else self.id or self.model or self.version


@dataclass(frozen=True)
class InventoryChange:
    node: str
    device: str
    what: Literal["swapped", "added", "removed", "version"]
    before: str
    after: str

    @property
    def text(self) -> str:
        if self.what in ("added", "removed"):
            return f"{self.what} ({self.before or self.after})"
        verb = "swapped" if self.what == "swapped" else "changed"
        return f"{verb} from {self.before or 'unknown'} to {self.after or 'unknown'}"


Inventory = Mapping[str, Sequence[InventoryPart]]


def list_changes(before: Inventory, after: Inventory) -> list[InventoryChange]:
    """Return the changed parts of each node that is in both inventories."""
    return [
        change
        for node, parts in after.items()
        if parts and before.get(node)
        for change in _list_node_changes(node, before[node], parts)
    ]


def _list_node_changes(
    node: str, before: Sequence[InventoryPart], after: Sequence[InventoryPart]
) -> Iterator[InventoryChange]:
    previous_by_slot = {part.slot: part for part in before}
    for part in after:
        old = previous_by_slot.pop(part.slot, None)
        if old is None:
            yield InventoryChange(node, part.name, "added", "", part.identity)
        elif old.serial != part.serial:
            yield InventoryChange(node, part.name, "swapped", old.identity, part.identity)
        elif old.id != part.id:
            yield InventoryChange(node, part.name, "swapped", old.id, part.id)
        elif old.version != part.version:
            yield InventoryChange(node, part.name, "version", old.version, part.version)
    for old in previous_by_slot.values():
        yield InventoryChange(node, old.name, "removed", old.identity, "")
