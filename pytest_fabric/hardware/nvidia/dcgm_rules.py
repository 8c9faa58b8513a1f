"""Evaluates the DCGM diagnostic. A test that did not run does not pass."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from pytest_fabric.core.results import Finding, Severity
from pytest_fabric.hardware.host.rules import to_kebab_case
from pytest_fabric.hardware.nvidia.dcgm_messages import classify_message
from pytest_fabric.hardware.nvidia.parse_dcgm import DcgmDiagnosis, DcgmSubtest

_SOURCE = "dcgmi diag"
# DCGM enables these only for some GPU models, or where an additional package is installed.
_OPTIONAL_TESTS = {"memory_bandwidth", "nccl_tests", "nvbandwidth", "pulse_test", "sm_stress"}
_PROBLEM_BY_SEVERITY: dict[Severity, str] = {
    "failed": "DCGM diagnostic failed",
    "unknown": "DCGM diagnostic is inconclusive",
    "warning": "DCGM diagnostic has warnings",
}
_SKIPPED = ("Skip", "Not Run")
_CONTACT_VENDOR = (
    "Follow DCGM's advice, and send the vendor its output with nvidia-bug-report.sh's."
)
_RUN_AGAIN = "Run dcgmi diag -v on the node for details, with idle GPUs and MIG disabled."


def evaluate_diagnosis(
    diagnosis: DcgmDiagnosis, expected_gpu_count: int | None = None
) -> list[Finding]:
    # The extended utility diagnostic is a separate package, and skipped wherever it is absent.
    results = [
        result
        for result in diagnosis.results
        if not (result.status in _SKIPPED and "eud" in result.test.lower())
    ]
    findings = _evaluate_results(diagnosis)
    if diagnosis.error is not None:
        return [
            *findings,
            _create_inconclusive_finding(
                "dcgm-not-run", "DCGM diagnostic could not run", diagnosis.error
            ),
        ]
    if any(result.status == "Fail" for result in results):  # DCGM skips tests after a failure.
        return findings
    if all(result.status in _SKIPPED for result in results):
        return [
            _create_inconclusive_finding(
                "dcgm-no-tests",
                "DCGM ran no test",
                "only skipped tests" if results else "no results",
            )
        ]
    return (
        findings
        + _check_skipped_tests(results)
        + _check_gpu_coverage(results, diagnosis.detected_gpus, expected_gpu_count)
    )


def _evaluate_results(diagnosis: DcgmDiagnosis) -> list[Finding]:
    """Return one finding for each GPU and severity."""
    groups: dict[tuple[Severity, int | None], list[DcgmSubtest]] = {}
    for test in diagnosis.tests:
        results = [r for r in diagnosis.results if r.test == test and r.status not in _SKIPPED]
        for result in _attribute_messages(results):
            if severity := _get_severity(result):
                groups.setdefault((severity, result.gpu), []).append(result)
    return [
        Finding(
            f"{problem}: {_format_test_names(results)}",
            "; ".join(_list_warnings(results)) or results[0].status,
            "Pass",
            _SOURCE,
            _RUN_AGAIN if severity == "unknown" else _CONTACT_VENDOR,
            device=None if gpu is None else f"gpu{gpu}",
            part="" if gpu is None else diagnosis.serials.get(gpu, ""),
            severity=severity,
            code=f"dcgm-{severity}",
        )
        for severity, problem in _PROBLEM_BY_SEVERITY.items()
        for (group_severity, gpu), results in groups.items()
        if group_severity == severity
    ]


def _attribute_messages(results: Sequence[DcgmSubtest]) -> Iterator[DcgmSubtest]:
    """Yield one test's `results` with each message on the most specific result that it explains."""
    not_passed = [result for result in results if result.status != "Pass"]
    gpu_messages = _list_warnings([result for result in results if result.gpu is not None])
    summary_messages = tuple(text for text in _list_warnings(results) if text not in gpu_messages)
    failure_messages = _list_warnings([result for result in not_passed if result.gpu is not None])
    for result in results:
        if result.gpu is None:
            peers = [r for r in not_passed if r.gpu is not None and r.status == result.status]
            messages = tuple(text for text in result.warnings if text in summary_messages)
            is_inherited = any(not peer.warnings for peer in peers)
            if not peers or (messages and not is_inherited):
                yield replace(result, warnings=messages)
        elif result.status == "Pass":
            messages = tuple(text for text in result.warnings if text not in failure_messages)
            yield replace(result, warnings=messages)
        else:
            yield replace(result, warnings=result.warnings or summary_messages)


def _get_severity(result: DcgmSubtest) -> Severity | None:
    categories = set(map(classify_message, result.warnings))
    if result.status == "Fail":
        return "unknown" if categories == {"tool-error"} else "failed"
    if "defect" in categories:
        return "failed"
    if categories == {"advice"}:
        return "warning"
    return "unknown" if categories or result.status == "Warn" else None


def _check_skipped_tests(results: Sequence[DcgmSubtest]) -> list[Finding]:
    skipped: dict[str, list[DcgmSubtest]] = {}
    for result in results:
        if result.status in _SKIPPED:
            skipped.setdefault(result.test, []).append(result)
    findings = []
    for test, test_results in skipped.items():
        gpu_names = ", ".join(
            f"gpu{result.gpu}" for result in test_results if result.gpu is not None
        )
        actual = "; ".join(
            [f"skipped on {gpu_names}" if gpu_names else "skipped", *_list_warnings(test_results)]
        )
        is_optional = test.lower().replace(" ", "_") in _OPTIONAL_TESTS
        ran_on_some_gpu = any(
            result.test == test and result.gpu is not None and result.status not in _SKIPPED
            for result in results
        )
        severity: Severity = "warning" if is_optional and not ran_on_some_gpu else "unknown"
        findings.append(
            _create_inconclusive_finding(
                f"dcgm-skipped-{to_kebab_case(test)}",
                f"DCGM skipped a test: {test}",
                actual,
                severity=severity,
            )
        )
    return findings


def _check_gpu_coverage(
    results: Sequence[DcgmSubtest], detected_count: int, expected_count: int | None
) -> list[Finding]:
    by_test: dict[str, set[int]] = {}
    for result in results:
        if result.gpu is not None:
            by_test.setdefault(result.test, set()).add(result.gpu)
    tested_count = min(map(len, by_test.values()), default=detected_count)
    if expected_count is None or tested_count >= expected_count:
        return []
    actual = f"results for {tested_count}" if tested_count else "results that name no GPU"
    return [
        _create_inconclusive_finding(
            "dcgm-gpus-untested",
            "DCGM results do not cover every GPU",
            actual,
            f"results for {expected_count}",
        )
    ]


def _format_test_names(results: Sequence[DcgmSubtest]) -> str:
    return ", ".join(dict.fromkeys(result.test for result in results))


def _list_warnings(results: Sequence[DcgmSubtest]) -> list[str]:
    return list(dict.fromkeys(warning for result in results for warning in result.warnings))


def _create_inconclusive_finding(
    code: str, problem: str, actual: str, expected: str = "Pass", severity: Severity = "unknown"
) -> Finding:
    return Finding(problem, actual, expected, _SOURCE, _RUN_AGAIN, severity=severity, code=code)
