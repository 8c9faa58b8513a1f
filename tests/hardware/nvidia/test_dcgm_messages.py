"""DCGM's messages determine the severity where the status alone is insufficient."""

import pytest

from pytest_fabric.hardware.nvidia.dcgm_rules import evaluate_diagnosis
from pytest_fabric.hardware.nvidia.parse_dcgm import DcgmDiagnosis, DcgmSubtest, parse_dcgm
from tests.hardware.nvidia.test_parse_dcgm import HEALTHY_TABLE, make_table

INTERNAL_ERROR = "There was an internal error during the test: 'no output' Reset GPU."
ALLOCATION_ERROR = "Couldn't allocate at least 75.0% of GPU memory on GPU 0"
MEMORY_ERROR = "Found 12 faulty memory elements on GPU 0"


def list_severities(diagnosis):
    return [(finding.device, finding.severity) for finding in evaluate_diagnosis(diagnosis)]


@pytest.mark.parametrize(
    ("status", "messages", "expected"),
    [
        ("Fail", [INTERNAL_ERROR], "unknown"),
        ("Fail", [ALLOCATION_ERROR], "unknown"),
        ("Fail", ["Test was aborted early due to user signal"], "unknown"),
        ("Fail", ["Unable to add field watches to DCGM: timeout"], "unknown"),
        ("Fail", ["Error using CUDA API cudaMalloc 'out of memory'"], "unknown"),
        ("Fail", [INTERNAL_ERROR, MEMORY_ERROR], "failed"),
        ("Fail", [INTERNAL_ERROR.replace("no output", "uncorrectable ECC error")], "failed"),
        ("Fail", ["A message of a later release"], "failed"),
        ("Pass", [ALLOCATION_ERROR], "unknown"),
        ("Pass", ["A message of a later release"], "unknown"),
        ("Pass", [MEMORY_ERROR], "failed"),
        ("Warn", ["There were thermal violations totaling 9.0 seconds for GPU 0"], "failed"),
        ("Warn", ["Persistence mode for GPU 0 is disabled."], "warning"),
    ],
)
@pytest.mark.parametrize("gpu", [0, None])
def test_message_decides_the_severity(gpu, status, messages, expected):
    (finding,) = evaluate_diagnosis(
        DcgmDiagnosis((DcgmSubtest("memory", gpu, status, tuple(messages)),))
    )
    assert (finding.severity, finding.found) == (expected, "; ".join(messages))


def test_gpu_failure_inherits_the_error_of_the_test():
    results = (DcgmSubtest("pcie", None, "Fail", (INTERNAL_ERROR,)), DcgmSubtest("pcie", 0, "Fail"))
    assert list_severities(DcgmDiagnosis(results)) == [("gpu0", "unknown")]


def test_tool_error_on_one_gpu_hides_no_other_failure():
    tool_error = DcgmSubtest("memory", 0, "Fail", (ALLOCATION_ERROR,))
    for other in (
        DcgmSubtest("memory", 1, "Fail"),
        DcgmSubtest("memory", None, "Fail", (MEMORY_ERROR,)),
    ):
        severities = [
            finding.severity for finding in evaluate_diagnosis(DcgmDiagnosis((tool_error, other)))
        ]
        assert severities == ["failed", "unknown"]


def test_message_of_a_failed_gpu_is_not_attributed_to_the_others():
    rows = [("Memory", "Pass - GPUs: 1, 2"), ("", "Fail - GPU: 0"), ("Warning", "A miscompare")]
    assert list_severities(parse_dcgm(make_table(*rows))) == [("gpu0", "failed")]


@pytest.mark.parametrize("prefix", ["", "$ dcgmi diag -r 3\n", HEALTHY_TABLE], ids=len)
def test_error_outside_the_table_is_quoted(prefix):
    error = "Error: Diagnostic could not be run while DCGM is paused."
    (finding,) = evaluate_diagnosis(parse_dcgm(prefix + error))
    assert (finding.severity, finding.found) == ("unknown", error)
