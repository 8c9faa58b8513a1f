from contextlib import suppress

import pytest
from hypothesis import given

from pytest_fabric.hardware.pci.parse_topology import TopologyEntry, TopologyError, parse_topology
from tests.corpus import list_captures
from tests.text_mutation import corrupted_text, deterministic, list_truncations

PAIRS = """\
<system version="1">
  <cpu numaid="0">
    <pci busid="ffff:ff:01.0" class="0x060400" link_speed="16 GT/s" link_width="16">
      <pci busid="0000:10:00.0" class="0x030200" link_speed="16 GT/s" link_width="16"/>
      <pci busid="0000:11:00.0" class="0x020700"/>
    </pci>
  </cpu>
  <cpu numaid="1"> <!-- the second socket -->
    <pci busid="ffff:ff:02.0" class="0x060400">
      <pci busid="0000:20:00.0" class="0x030200"/>
      <pci busid="0000:21:00.0" class="0x020700"/>
    </pci>
  </cpu>
</system>
"""


def wrap_in_cpu(text):
    return f'<system version="1"><cpu numaid="0">{text}</cpu></system>'


def test_entry_has_numa_node_bridges_and_line():
    topology = parse_topology(PAIRS)
    assert topology.devices[0] == TopologyEntry(
        "0000:10:00.0", "gpu", 0, ("ffff:ff:01.0",), 4, "16 GT/s", "0x030200"
    )
    assert [(entry.numa, entry.line) for entry in topology.nics] == [(0, 5), (1, 11)]
    assert parse_topology(PAIRS) is topology


def test_child_element_determines_kind_without_class():
    text = '<pci busid="a"><gpu/></pci><pci busid="b"><nic/></pci><pci busid="c"/>'
    assert [entry.kind for entry in parse_topology(wrap_in_cpu(text)).devices] == [
        "gpu",
        "nic",
        "other",
    ]


def test_entities_are_not_expanded():
    assert parse_topology(wrap_in_cpu('<pci busid="&amp;"/>')).devices[0].busid == "&amp;"


@pytest.mark.parametrize(
    "text",
    [
        PAIRS.replace("\n", "\r\n"),
        PAIRS.replace('"', "'"),
        PAIRS.replace("/>", " />"),
        PAIRS.replace('version="1"', 'version="0x1"'),
        PAIRS.replace("</cpu>", '<note><pci busid="0000:99:00.0"/></note></cpu>'),
        PAIRS.replace("the second socket", "a = b,\t<c>"),
    ],
)
def test_equivalent_syntax_parses_identically(text):
    assert parse_topology(text) == parse_topology(PAIRS)


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ('<?xml version="1.0"?>\n' + PAIRS, 1, "prolog"),
        ("\ufeff" + PAIRS, 1, "byte order mark"),
        (PAIRS.replace("  <cpu", "\t<cpu"), 2, "a tab between tags"),
        (PAIRS.replace(' class="0x020700"', '\n class="0x020700"'), 5, "a line break inside"),
        (PAIRS.replace('version="1"', 'version="2"'), 1, "NCCL needs 1"),
        (PAIRS.replace(' version="1"', ""), 1, "no version"),
        (PAIRS.replace('"0"', "0"), 2, "not in quotes"),
        (PAIRS.replace(' numaid="1"', ""), 8, "no numaid"),
        (PAIRS.replace('busid="0000:20:00.0" ', ""), 10, "no busid"),
        (PAIRS.replace(' class="0x060400">', ">"), 9, "virtual bridge"),
        (PAIRS.replace('"0x060400">', '"0x030200">'), 9, "not a bridge"),
        (PAIRS.replace("</pci>", "</gpu>"), 6, "closes <pci> of line 3"),
        (PAIRS + "</cpu>", 15, "no opening tag"),
        (PAIRS * 2, 15, "only the first"),
        (wrap_in_cpu(f'<pci busid="{"0" * 254}"/>'), 1, "longer than"),
        (wrap_in_cpu("<nic/>" * 254), 1, "at most 255 elements"),
        (wrap_in_cpu("<pci>" * 9999), 1, "at most 255 elements"),
        ("<a>" * 9999, 1, "nested"),
        (" " * (2 << 20), 1, "not a topology"),
        ('<graphs version="1"></graphs>', 1, "not a topology"),
        ("", 1, "not a topology"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_syntax_error_reports_line_number(text, line, cause):
    with pytest.raises(TopologyError, match=cause) as error:
        parse_topology(text)
    assert error.value.line == line


def test_file_at_size_limits_is_parsed():
    assert parse_topology(wrap_in_cpu(f'<pci busid="{"0" * 253}"/>' + "<nic/>" * 252)).devices


def test_truncated_file_is_rejected():
    for text in list_truncations(PAIRS):
        with pytest.raises(TopologyError):
            parse_topology(text)


@deterministic
@given(corrupted_text(PAIRS))
def test_corrupted_file_is_rejected_or_adds_no_gpu(text):
    with suppress(TopologyError):
        assert len(parse_topology(text).gpus) <= 2


@pytest.mark.parametrize(("path", "expect"), list_captures("topo"))
def test_public_files(path, expect):
    text = path.read_text()
    if not expect["is_topology"]:
        with pytest.raises(TopologyError, match="not a topology"):
            parse_topology(text)
        return
    topology = parse_topology(text)
    assert topology.is_for_rccl == path.name.startswith("rccl")
    unparsed_keys = {"gpu_elements", "net_elements"}
    assert {key: expect[key] for key in expect.keys() - unparsed_keys} == {
        "root": "system",
        "is_topology": True,
        "cpus": len(topology.numa_ids),
        "numa_ids": list(topology.numa_ids),
        "pci_elements": len(topology.devices + topology.bridges),
        "pci_bridges": len(topology.bridges),
        "gpus_by_class": len(topology.gpus),
        "nics_by_class": len(topology.nics),
        "leaf_pci_without_class": sum(entry.pci_class is None for entry in topology.devices),
        "gpu_busids": [entry.busid for entry in topology.gpus],
        "nic_busids": [entry.busid for entry in topology.nics],
    }
