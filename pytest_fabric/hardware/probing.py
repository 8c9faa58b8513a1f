"""Builds the sections of the initial probe from the collectors, and those of later probes."""

from functools import cache
from pathlib import PurePosixPath

from pytest_fabric.config.group import Group
from pytest_fabric.core.errors import InputError
from pytest_fabric.core.registry import Registry, get_registry
from pytest_fabric.hardware.collector import Sections as Sections
from pytest_fabric.hardware.collector import SectionSpec, build_commands_spec
from pytest_fabric.hardware.host.collect import KERNEL_LOG_SPEC

_DCGM_TIMEOUT_SECONDS = {1: 300, 2: 1200, 3: 3600, 4: 4 * 3600}
# A probe's response has these keys beside its sections.
_RESERVED_SECTION_NAMES = ("at", "cause", "clock", "error", "next", "runs", "unreachable")

GPU_USAGE_SECTIONS: Sections = {"nvml": {"read": "nvml", "brief": True}}
COUNTER_SECTIONS: Sections = {
    **GPU_USAGE_SECTIONS,
    "rdma": {"read": "rdma", "brief": True},
    "pci": {"read": "pci", "brief": True},
    "kernel": KERNEL_LOG_SPEC,
}


def build_initial_sections(group: Group) -> Sections:
    """Return the merged sections of all registered collectors. The result is shared."""
    return _merge_sections(get_registry(), group)


@cache
def _merge_sections(registry: Registry, group: Group) -> Sections:
    sections: Sections = {}
    for collector_name, collector in registry.collectors.items():
        for name, spec in collector.build_sections(group).items():
            context = f"the collector '{collector_name}' cannot add the section '{name}'"
            if name in _RESERVED_SECTION_NAMES:
                raise InputError(f"{context}: that name is reserved")
            sections[name] = _merge_specs(sections.get(name, spec), spec, context)
    return sections


def _merge_specs(first: SectionSpec, second: SectionSpec, context: str) -> SectionSpec:
    """Merge lists and mappings. Raise InputError if another value, such as `root`, differs."""
    merged = {}
    for key in first | second:
        match first.get(key), second.get(key):
            case old, new if old == new:
                merged[key] = old
            case list(old), list(new):
                merged[key] = old + [item for item in new if item not in old]
            case dict(old), dict(new) if old | new == new | old:
                merged[key] = old | new
            case _:
                raise InputError(f"{context}: another collector sets a different '{key}'")
    return merged


def build_topology_directory_sections(file: str) -> Sections:
    return {"files": {"read": "files", "globs": [[str(PurePosixPath(file).parent), "*.xml"]]}}


def build_dcgm_sections(level: int) -> Sections:
    spec = build_commands_spec({"dcgmi": f"dcgmi diag -r {level} -j"})
    return {"dcgm": {**spec, "timeout": _DCGM_TIMEOUT_SECONDS[level]}}
