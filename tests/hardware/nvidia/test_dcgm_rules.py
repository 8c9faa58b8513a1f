import pytest

from pytest_fabric.hardware.nvidia.dcgm_rules import evaluate_diagnosis
from pytest_fabric.hardware.nvidia.parse_dcgm import DcgmDiagnosis, DcgmSubtest, parse_dcgm
from tests.corpus import list_captures
from tests.hardware.nvidia.test_parse_dcgm import (
    HEALTHY,
    HEALTHY_TABLE,
    make_v3_report,
    make_v4_report,
)

PASS, SKIP = ["Pass", "Pass"], ["Skip", "Skip"]


def test_a_failing_gpu_is_named_once():
    text = make_v4_report(memory=["Pass", "Fail"], pcie=["Pass", "Fail"], diagnostic=SKIP)
    (finding,) = evaluate_diagnosis(parse_dcgm(text), 2)
    assert (finding.device, finding.part, finding.severity) == ("gpu1", "S1", "failed")
    assert finding.problem == "DCGM diagnostic failed: memory, pcie"
    assert finding.code == "dcgm-failed"


def test_summary_failure_counts_when_all_gpus_pass():
    results = (
        DcgmSubtest("software", 0, "Pass"),
        DcgmSubtest("software", None, "Fail", ("no libcuda",)),
    )
    (finding,) = evaluate_diagnosis(DcgmDiagnosis(results))
    assert (finding.device, finding.found, finding.severity) == (None, "no libcuda", "failed")


@pytest.mark.parametrize(
    ("text", "gpus", "severities"),
    [
        (HEALTHY, 2, []),
        (HEALTHY_TABLE, 2, []),
        (make_v3_report({"status": "Pass"}), 2, []),
        (make_v4_report(software=PASS, eud=SKIP), 2, []),
        (make_v4_report(software=["Pass", "Warn"]), 2, ["unknown"]),
        (make_v4_report(software=PASS, targeted_power=SKIP), 2, ["unknown"]),
        (make_v4_report(software=PASS, pulse_test=SKIP), 2, ["warning"]),
        (make_v4_report(software=PASS, pulse_test=["Pass", "Skip"]), 2, ["unknown"]),
        (make_v4_report(software=PASS, memory=["Pass", "Skip"]), 2, ["unknown"]),
        (make_v4_report(software=PASS, memory=["Pass"]), 2, ["unknown"]),
        (make_v4_report(targeted_power=SKIP), None, ["unknown"]),
        (make_v4_report(), None, ["unknown"]),
        (make_v3_report(), None, ["unknown"]),
        (HEALTHY, 8, ["unknown"]),
        (HEALTHY_TABLE, 8, ["unknown"]),
        ('{"DCGM Diagnostic": {"runtime_error": "no host engine"}}', None, ["unknown"]),
    ],
    ids=lambda value: str(value)[:12],
)
def test_severities_of_incomplete_reports(text, gpus, severities):
    assert [
        finding.severity for finding in evaluate_diagnosis(parse_dcgm(text), gpus)
    ] == severities


@pytest.mark.parametrize(("path", "expect"), list_captures("dcgm"))
def test_public_reports(path, expect):
    findings = evaluate_diagnosis(parse_dcgm(path.read_text()), expect.get("gpus"))
    expected = [] if expect["healthy"] else ["failed" if expect.get("failed") else "unknown"]
    assert [finding.severity for finding in findings] == expected
    if "passed_gpus" in expect:
        assert findings[0].device == "gpu0"
        assert "13.3 seconds started" in findings[0].found
