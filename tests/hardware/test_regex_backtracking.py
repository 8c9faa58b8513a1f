"""Inputs on which a pattern with catastrophic backtracking would run for hours."""

import pytest

from pytest_fabric.backends.slurm import parse_gres, parse_nodes
from pytest_fabric.core.errors import Unknown
from pytest_fabric.hardware.nvidia import parse_dcgm
from pytest_fabric.hardware.rdma import parse_hpcx, parse_subnet


def repeat_to_megabyte(unit):
    return unit * (1_000_000 // len(unit))


def test_long_lines_that_almost_match():
    assert parse_gres.parse_autodetect(repeat_to_megabyte("a"), "gpu01") == "off"
    assert parse_gres.split_by_node(repeat_to_megabyte("a|")) == {}
    (node,) = parse_nodes.parse_nodes(
        f"NodeName=a State=DOWN Reason=[{repeat_to_megabyte(' [a@')}"
    ).values()
    assert node.state_with_reason.startswith("DOWN: [ [a@")

    parse_subnet.require_all_responses(repeat_to_megabyte("Query remote node "))


@pytest.mark.parametrize(
    ("read", "start", "unit", "end"),
    [
        (parse_hpcx.parse_hpcx_version, "HPC-X v", "1.", " a"),
        (parse_hpcx.parse_mpirun_version, "mpirun (Open MPI) 4.1.", "1", " a"),
        (parse_dcgm.parse_dcgm, "", "| a | Fail |\n| Warning | x |\n", ""),
        (
            lambda text: parse_nodes.parse_nodes(text)["a"].gres,
            "NodeName=a Gres=",
            "gpu:1(S:0-9999),",
            " ",
        ),
    ],
)
def test_long_repetitions_are_unknown(read, start, unit, end):
    with pytest.raises(Unknown):
        read(start + repeat_to_megabyte(unit) + end)
