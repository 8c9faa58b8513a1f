"""NCCL's network plugin stays loaded, and in each log, while ranks join one group after another."""

import pytest

from tests.workloads.collectives.builtin_engine.harness import NODES, get_rank_pids, parse_run_log

pytestmark = pytest.mark.server


@pytest.fixture(scope="module")
def cluster(harness):
    with harness.open_cluster() as cluster:
        assert cluster.prepare(NODES)["problems"] == {}
        yield cluster


@pytest.mark.parametrize(
    "settings",
    [
        *({"FAKE_VERSION": str(code)} for code in (22105, 22304, 22602, 22803, 22907, 23003)),
        {"FAKE_VERSION": "22803", "NCCL_NET_PLUGIN_REF_COUNT": "0"},
    ],
    ids=lambda settings: "-".join(settings.values()),
)
def test_every_regrouped_measurement_uses_and_logs_the_plugin(cluster, settings):
    env = {"NCCL_NET_PLUGIN": "SPCX", **settings}
    groups = [NODES[:2], NODES[1::-1], NODES[:2]]
    runs = [
        cluster.measure_runs(groups=(nodes,), rails=("mlx5_3:1",), env=env)[0] for nodes in groups
    ]
    assert len({frozenset(get_rank_pids(run)) for run in runs}) == 1
    for run in runs:
        log = parse_run_log(run)
        assert log.valid
        evidence = [(set(process.networks), process.adapters) for process in log.processes]
        assert evidence == [({"SPCX"}, {0: ("mlx5_3:1",)})] * 2
        assert run["log"].count("SPCX device 0 is mlx5_3:1") == 2
        assert run["log"].count("Using network") == 2
        assert "Unloading plugin" not in run["log"]
        assert "nranks 1 " not in run["log"]
