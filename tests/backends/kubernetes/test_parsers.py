"""Tests the API object parsers on published captures and on corrupted objects."""

import json
from contextlib import suppress

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_fabric.backends.kubernetes.mpijob import parse_launcher_log
from pytest_fabric.backends.kubernetes.parse_koordinator import (
    KoordinatorDeviceList,
    parse_allocation,
)
from pytest_fabric.backends.kubernetes.parse_nodes import KubeNode
from pytest_fabric.backends.kubernetes.parse_objects import parse_object_list
from pytest_fabric.backends.kubernetes.parse_workloads import OperatorPolicy, Pod
from pytest_fabric.backends.kubernetes.rules import check_ready, describe_stopped_operator
from pytest_fabric.backends.kubernetes.state import KubernetesState
from pytest_fabric.core.errors import Unknown
from pytest_fabric.core.quantities import parse_quantity
from pytest_fabric.core.raw_data import RawData
from tests.corpus import list_captures


def load_capture(path):
    return RawData(json.loads(json.dumps(yaml.safe_load(path.read_bytes()), default=str)))


@pytest.mark.parametrize(
    ("path", "expect"),
    [*list_captures("kubernetes", "node-*"), *list_captures("kubernetes", "*-1k.json")],
)
def test_node_devices_come_from_allocatable_not_capacity(path, expect):
    document = load_capture(path).raw
    (node,) = parse_object_list({"items": document.get("items", [document])}, KubeNode, "nodes")
    expected = {name: count for name, count in expect["allocatable"].items() if count}
    assert {
        name: n for name, n in node.devices.items() if name in expect["allocatable"]
    } == expected
    assert not list(check_ready(node))


@pytest.mark.parametrize(
    ("path", "expect"), list_captures("kubernetes", "koordinator-device-[2g]*")
)
def test_koordinators_devices(path, expect):
    gpus, nics = (
        KoordinatorDeviceList(load_capture(path)).filter_by_kind(kind) for kind in ("gpu", "rdma")
    )
    assert (len(gpus), len(nics)) == (expect["gpus"], expect["rdma"])
    assert [vf for nic in nics for vf in nic.virtual_functions] == expect.get("vfs", [])
    assert [gpu.root for gpu in gpus] == expect.get("gpu_pcie", ["", ""])


@pytest.mark.parametrize(("path", "expect"), list_captures("kubernetes", "*-allocated.yaml"))
def test_koordinators_allocation(path, expect):
    allocation = parse_allocation(
        Pod(RawData({"metadata": {"annotations": load_capture(path).raw}}))
    )
    assert (allocation.gpu_minors, allocation.virtual_functions) == (
        expect["gpu_minors"],
        expect["vf_bus_ids"],
    )


@pytest.mark.parametrize(("path", "expect"), list_captures("kubernetes", "nicclusterpolicy-*"))
def test_ignored_policy_component_is_not_a_failure(path, expect):
    assert (
        OperatorPolicy(load_capture(path)).state,
        OperatorPolicy(load_capture(path)).failure_reason,
    ) == (expect["state"], "")


@pytest.mark.parametrize(
    ("text", "value"),
    [("8", 8), ("1k", 1000), ("1Ki", 1024), ("2e3", 2000), ("2E", 2e18), ("500m", 0.5)]
    + [(text, None) for text in ("", "1K", "-1", "8 Gi", "750GB", "NaN", "1e999")],
)
def test_quantities(text, value):
    assert parse_quantity(text) == value


@pytest.mark.parametrize(
    ("available", "stopped"),
    [
        ({"gpu-operator-node-feature-discovery-master": 1}, "no deployment"),
        ({"gpu-operator-node-feature-discovery-gc": 0, "gpu-operator": 1}, ""),
        ({"site-gpu-operator": 0}, "site-gpu-operator has no available pod"),
    ],
)
def test_bundled_deployment_does_not_count_as_the_operator(available, stopped):
    items = [
        {"metadata": {"name": name}, "status": {"availableReplicas": count}}
        for name, count in available.items()
    ]
    assert (
        describe_stopped_operator(
            KubernetesState(lambda _: {"items": items}), "gpu", "gpu-operator"
        )
        == stopped
    )


_KEYS = st.sampled_from(
    "spec status metadata conditions type taints key effect allocatable a/b unschedulable "  # noqa: SIM905
    "containerStatuses state waiting terminated exitCode reason devices minor appliedStates".split()
)
_ANYTHING = st.recursive(
    st.sampled_from([None, True, 1, "Ready", "gpu", "1k", ""]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_KEYS, inner, max_size=4),
)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.fixed_dictionaries({"spec": _ANYTHING, "status": _ANYTHING}))
def test_corrupted_object_is_unknown_or_unready(raw):
    node, pod, policy, devices = (
        kind(RawData(raw)) for kind in (KubeNode, Pod, OperatorPolicy, KoordinatorDeviceList)
    )
    with suppress(Unknown):
        assert list(check_ready(node))
    for read_property in (
        *(lambda: node.taints, lambda: node.devices, lambda: pod.failure_reason),
        *(
            lambda: pod.has_fatal_error,
            lambda: policy.failure_reason,
            lambda: devices.filter_by_kind("gpu"),
        ),
    ):
        with suppress(Unknown):
            read_property()


LOG = (
    "ssh: Could not resolve hostname\npytest-fabric: log\npytest-fabric: worker a job-worker-1\n"
    "# Avg bus bandwidth : 1\n\n\npytest-fabric: status 0\n"
)


def test_complete_log_has_status_and_worker_hostnames():
    run = parse_launcher_log(LOG)
    assert (run["status"], run["stopped"], run["hostnames"]) == (0, None, {"a": "job-worker-1"})
    assert parse_launcher_log(LOG.replace("status 0", "status 124"))["stopped"] == "timeout"


def test_rotated_or_truncated_log_has_no_status():
    for start in range(LOG.index("pytest-fabric") + 1, len(LOG)):
        assert "status" not in parse_launcher_log(LOG[start:])
    for end in range(len(LOG) - 1):
        assert "status" not in parse_launcher_log(LOG[:end])
    assert "rotated" in parse_launcher_log(LOG[LOG.index("# Avg") :])["error"]
