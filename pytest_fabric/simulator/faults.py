"""All simulator faults. Importing a feature's faults module registers its built-in ones."""

import importlib
from pathlib import Path

from pytest_fabric.core.errors import InputError
from pytest_fabric.core.registry import get_registry
from pytest_fabric.simulator.fault_registry import FAULTS, Fault

_PACKAGE_DIRECTORY = Path(__file__).parents[1]

for _path in sorted(_PACKAGE_DIRECTORY.glob("*/**/*faults.py")):
    _parts = _path.relative_to(_PACKAGE_DIRECTORY).with_suffix("").parts
    importlib.import_module(".".join(("pytest_fabric", *_parts)))

__all__ = ["FAULTS", "list_faults"]


def list_faults() -> dict[str, Fault]:
    """Return the built-in faults and those of third-party collectors and workloads, by name."""
    faults, registry = dict(FAULTS), get_registry()
    for extensions in (registry.collectors, registry.workloads):
        for name in extensions.list_third_party_names():
            for fault in getattr(extensions[name], "faults", ()):
                if faults.setdefault(fault.name, fault) is not fault:
                    raise InputError(f"the extension '{name}' redefines the fault '{fault.name}'")
    return faults
