"""Collectors that a plugin registers: their sections, their parser and their simulation."""

import sys
from dataclasses import dataclass

import pytest

from pytest_fabric.core.errors import InputError, Unknown
from pytest_fabric.core.registry import activate_registry
from pytest_fabric.hardware.collector import (
    build_commands_spec,
    build_directory_spec,
    build_files_spec,
)
from pytest_fabric.hardware.node import Node
from pytest_fabric.hardware.probing import build_initial_sections
from pytest_fabric.runner.target_loading import open_target
from pytest_fabric.simulator.cluster import SimulatedCluster
from tests.hardware.evidence import UnjournalledEvidence
from tests.running import write_target

SITE_SECTIONS = {
    "files": build_files_spec(["/etc/site"]),
    "commands": build_commands_spec({"site tool": "site-tool --version"}),
    "fans": build_directory_spec("/sys/class/hwmon", "fan1_input"),
}


@dataclass
class SiteCollector:
    sections: dict

    def build_sections(self, group):
        return self.sections

    def parse(self, node):
        fan = node.get_section("fans", "the fans").get_section("hwmon0")
        tool_output = node.commands.get_stdout("site tool")
        return node.files.get_text("/etc/site"), tool_output, fan.get_integer("fan1_input")

    def simulate(self, machine):
        machine.files["/etc/site"] = "rack 7\n"
        machine.command_results["site tool"] = {"status": 0, "stdout": "1.2"}
        machine.directories["/sys/class/hwmon"] = {"hwmon0": {"fan1_input": "8400"}}


@pytest.fixture
def load_target(request, tmp_path, monkeypatch):
    """Return a function that registers a collector of `sections`, and loads a target."""

    def register(registry):
        registry.collectors.add("site", f"{__name__}:COLLECTOR")

    def load(sections):
        module = sys.modules[__name__]
        monkeypatch.setattr(module, "COLLECTOR", SiteCollector(sections), raising=False)
        request.addfinalizer(activate_registry([register]))
        expect = {"settings": {"vm.swappiness": 0}, "tools": {"ipmi": True}}
        return open_target(str(write_target(tmp_path, nodes="gpu01", expect=expect)))

    return load


def probe_node(target, cluster):
    evidence = UnjournalledEvidence(cluster, lambda _, response: response)
    return Node("gpu01", target.default_group, evidence, lambda: "test")


def test_reading_of_none_is_unknown(load_target, monkeypatch):
    monkeypatch.setattr(SiteCollector, "parse", lambda self, node: None)
    target = load_target(SITE_SECTIONS)
    with pytest.raises(Unknown, match="the collector 'site' returned None"):
        probe_node(target, SimulatedCluster(target)).read("site")


def test_shared_sections_are_merged(load_target):
    sections = build_initial_sections(load_target(SITE_SECTIONS).default_group)
    assert sections["files"]["paths"] == ["/proc/sys/vm/swappiness", "/etc/site"]
    assert sections["commands"]["scripts"].keys() == {"nv-fabricmanager", "site tool"}


def test_node_reads_the_simulated_data(load_target):
    target = load_target(SITE_SECTIONS)
    assert probe_node(target, SimulatedCluster(target)).read("site") == ("rack 7", "1.2", 8400)


def test_missing_data_is_unknown(load_target):
    target = load_target(SITE_SECTIONS)
    cluster = SimulatedCluster(target)
    del cluster.machines["gpu01"].files["/etc/site"]
    with pytest.raises(Unknown, match="/etc/site"):
        probe_node(target, cluster).read("site")


def test_unregistered_collector_is_unknown(load_target):
    target = load_target(SITE_SECTIONS)
    with pytest.raises(Unknown, match="no collector named 'other'"):
        probe_node(target, SimulatedCluster(target)).read("other")


@pytest.mark.parametrize(
    ("sections", "expected"),
    [
        ({"commands": build_commands_spec({"nv-fabricmanager": "true"})}, "different 'scripts'"),
        ({"commands": build_commands_spec({"id": "id"}, root=True)}, "different 'root'"),
        ({"tools": build_commands_spec({"id": "id"})}, "different 'root'"),
        ({"nvml": build_files_spec(["/etc/site"])}, "different 'read'"),
        ({"clock": build_files_spec(["/etc/site"])}, "reserved"),
    ],
)
def test_conflicting_section_is_an_input_error(load_target, sections, expected):
    group = load_target(sections).default_group
    with pytest.raises(InputError, match=f"collector 'site'.*{expected}"):
        build_initial_sections(group)
