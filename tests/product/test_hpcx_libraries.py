"""Shared libraries that HPC-X's NCCL plugin cannot resolve."""

from dataclasses import replace

import pytest

from pytest_fabric.simulator.faults import FAULTS
from tests.running import run_simulation


@pytest.mark.parametrize(
    ("libraries", "expected_severity"),
    [(["libcudart.so.12"], "warning"), (["libcudart.so.12", "libibverbs.so.1"], "failed")],
)
def test_only_cuda_libraries_may_be_missing(tmp_path, monkeypatch, libraries, expected_severity):
    def remove_libraries(machine):
        result = machine.command_results["libnccl-net.so"]
        ldd_output = "".join(f"\t{library} => not found\n" for library in libraries)
        machine.command_results["libnccl-net.so"] = {
            **result,
            "stdout": result["stdout"] + ldd_output,
        }

    name = "hpcx-plugin-missing"
    monkeypatch.setitem(FAULTS, name, replace(FAULTS[name], inject=remove_libraries))
    run = run_simulation(tmp_path, "crusoe-a100", f"{name}@gpu02", level="quick")
    assert set(run.get_results(expected_severity)) == {("hpcx.components", "gpu02")}
