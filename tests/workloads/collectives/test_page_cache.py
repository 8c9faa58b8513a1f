"""Page cache in a Grace GPU's memory is not GPU usage, and a busy GPU gets no load."""

import pytest

from tests.workloads.collectives.harness import CollectiveHarness

GIB = 1 << 30


def create_harness(directory, *, target="gb200-nvl72", in_container=False, numa=None, processes=()):
    """GPU1 of gpu02 has 40 GiB in use. `numa` is its status, and its meminfo fields in GiB."""
    harness = CollectiveHarness(
        directory, extends=target, skip={"driver.imex": "hidden in a container"}
    )
    machine = harness.machines["gpu02"]
    gpu = machine.gpus[1]
    gpu["MemoryInfo(v2)"] = {**gpu["MemoryInfo(v2)"], "used": 40 * GIB}
    gpu["ComputeRunningProcesses"] = list(processes)
    machine.processes["sees_all"] = not in_container
    if numa:
        status, fields = numa
        status_path = f"/proc/driver/nvidia/gpus/{machine.get_gpu_address(gpu)}/numa_status"
        machine.files[status_path] = f"Node:      10\nStatus:    {status}\nSize:      2e00000000\n"
        machine.files["/sys/devices/system/node/node10/meminfo"] = "".join(
            f"Node 10 {name}: {size << 20:12} kB\n" for name, size in fields.items()
        )
    return harness


PAGE_CACHE = {"Active(file)": 10, "Inactive(file)": 30, "FilePages": 40}


@pytest.mark.parametrize("keys", [{}, {"in_container": True, "numa": ("online", PAGE_CACHE)}])
def test_gpu_with_page_cache_is_idle_and_measured(tmp_path, keys):
    harness = create_harness(tmp_path, **keys).run()
    assert harness.cluster.evaluator.get_result("gpu.idle", "gpu02").outcome == "passed"
    assert harness.filter_by_outcome("passed") == set(harness.results)


@pytest.mark.parametrize(
    "keys",
    [
        {"processes": [4242]},
        {"processes": [4242], "in_container": True, "numa": ("online", PAGE_CACHE)},
        {"target": "hgx-h200"},
        {"in_container": True},
        {"in_container": True, "numa": ("offline", PAGE_CACHE)},
        {"in_container": True, "numa": ("online", {"Inactive(file)": 30})},
        {"in_container": True, "numa": ("online", {"FilePages": 40, "Shmem": 40})},
        {"in_container": True, "numa": ("online", {})},
    ],
)
def test_gpu_that_may_have_a_job_is_not_loaded(tmp_path, keys):
    harness = create_harness(tmp_path, **keys).run()
    assert harness.cluster.evaluator.get_result("gpu.idle", "gpu02").outcome == "failed"
    assert harness.cluster.load.loaded_nodes == {"gpu01", "gpu03", "gpu04"}
    assert harness.cluster.load.find_busy_nodes(harness.target.nodes, "test").keys() == {"gpu02"}
