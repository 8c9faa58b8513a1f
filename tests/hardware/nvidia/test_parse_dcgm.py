import json
from contextlib import suppress

import pytest
from hypothesis import given

from pytest_fabric.core.errors import Unknown
from pytest_fabric.hardware.nvidia.parse_dcgm import DcgmSubtest, parse_dcgm
from tests.corpus import list_captures
from tests.text_mutation import corrupted_text, deterministic, list_truncations, to_windows_text


def make_v4_report(**statuses):
    """Return a DCGM 4 report. `statuses` maps each test's name to one status per GPU."""
    tests = [
        {
            "name": name,
            "results": [
                {"entity_group": "GPU", "entity_id": gpu, "status": status}
                for gpu, status in enumerate(by_gpu)
            ],
            "test_summary": {"status": "Fail" if "Fail" in by_gpu else by_gpu[0]},
        }
        for name, by_gpu in statuses.items()
    ]
    serials = [{"entity_id": gpu, "serial_num": f"S{gpu}"} for gpu in range(2)]
    return json.dumps(
        {
            "DCGM Diagnostic": {"test_categories": [{"tests": tests}]},
            "entity_groups": [{"entity_group": "GPU", "entities": serials}],
            "metadata": {"version": "4.2.3"},
        }
    )


def make_v3_report(*results):
    body = {"test_categories": [{"tests": [{"name": "PCIe", "results": results}]}]}
    return json.dumps({"DCGM GPU Diagnostic": body, "GPU Device IDs": ["2330", "2330"]})


def make_table(*rows):
    border = f"+{'-' * 27}+{'-' * 48}+\n"
    lines = [f"| {name:<26}| {cell:<47}|\n" for name, cell in [("Diagnostic", "Result"), *rows]]
    return f"{border}{lines[0]}{border.replace('-', '=')}{''.join(lines[1:])}{border}"


HEALTHY = make_v4_report(software=["Pass", "Pass"], memory=["Pass", "Pass"])
HEALTHY_TABLE = make_table(
    ("DCGM Version", "3.3.9"),
    ("GPU Device IDs Detected", "2330,2330"),
    ("Denylist", "Pass"),
    ("Diagnostic", "Pass - All"),
)


def test_v4_json_is_parsed():
    diagnosis = parse_dcgm("A notice comes first.\n" + HEALTHY)
    assert (diagnosis.tests, diagnosis.gpus) == (("software", "memory"), (0, 1))
    assert (diagnosis.version, diagnosis.serials) == ("4.2.3", {0: "S0", 1: "S1"})


@pytest.mark.parametrize(
    ("fields", "gpus"),
    [
        ({"gpu_ids": "0,1", "warnings": "slow"}, [0, 1]),
        ({"gpu_id": "1", "warnings": [{"warning": "slow"}]}, [1]),
        ({"gpu_id": -1, "warnings": [{"warnings": "slow"}]}, [None]),
        ({"gpu_id": 2**32 - 1, "warnings": ["slow"]}, [None]),
        ({"entity_group": "CPU", "entity_id": 0, "warnings": ["slow"]}, [None]),
    ],
)
def test_gpu_id_and_warning_formats(fields, gpus):
    results = parse_dcgm(make_v3_report({"status": "Fail", **fields})).results
    assert results == tuple(DcgmSubtest("PCIe", gpu, "Fail", ("slow",)) for gpu in gpus)


def test_v3_table_is_parsed():
    diagnosis = parse_dcgm(HEALTHY_TABLE)
    assert diagnosis.tests == ("Denylist", "Diagnostic")
    assert (diagnosis.version, diagnosis.detected_gpus) == ("3.3.9", 2)


def test_v4_table_is_parsed():
    text = make_table(
        ("memory", "Fail"),
        ("", "GPU0: Pass"),
        ("", "GPU1: Fail"),
        ("Warning: GPU1", "x" * 42 + " wr"),
        ("", "apped"),
    )
    assert parse_dcgm(text).results[1:] == (
        DcgmSubtest("memory", 0, "Pass"),
        DcgmSubtest("memory", 1, "Fail", ("x" * 42 + " wrapped",)),
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no output"),
        ("bash: dcgmi: command not found", "command not found"),
        ("{}", "DCGM Diagnostic"),
        (make_v3_report({"status": "Fine"}), "status"),
        (make_table(("PCIe", "Fine")), "Fine"),
        (f"{HEALTHY}\n{HEALTHY}", "more than one"),
        ('{"a":' * 9999, "damaged"),
        ('{"DCGM GPU Diagnostic": []}', "no test_categories"),
    ],
    ids=lambda value: value[:20],
)
def test_other_text_is_unknown(text, cause):
    with pytest.raises(Unknown, match=cause):
        parse_dcgm(text)


@pytest.mark.parametrize("whole", [HEALTHY, HEALTHY_TABLE], ids=["json", "table"])
def test_truncated_report_is_unknown(whole):
    assert parse_dcgm(to_windows_text(whole)) == parse_dcgm(whole)
    for text in list_truncations(whole):
        with pytest.raises(Unknown):
            parse_dcgm(text)


@deterministic
@given(corrupted_text(HEALTHY) | corrupted_text(HEALTHY_TABLE))
def test_corrupted_report_is_unknown_or_has_no_failure(text):
    with suppress(Unknown):
        assert all(result.status != "Fail" for result in parse_dcgm(text).results)


@pytest.mark.parametrize(("path", "expect"), list_captures("dcgm"))
def test_public_reports(path, expect):
    diagnosis = parse_dcgm(path.read_text())

    def select_by_status(status):
        results = [result for result in diagnosis.results if result.status == status]
        return {r.test: [s.gpu for s in results if s.test == r.test] for r in results}

    actual = {
        "tests": len(diagnosis.tests),
        "failed": select_by_status("Fail")
        if "passed_gpus" in expect
        else list(select_by_status("Fail")),
        "skipped": list(select_by_status("Skip")),
        "passed_gpus": select_by_status("Pass").get("GPU Memory"),
        "version": diagnosis.version,
        "driver": diagnosis.driver,
        "gpus": len(diagnosis.gpus),
        "runtime_error": diagnosis.error is not None,
    }
    expected = {key: value for key, value in expect.items() if key not in ("healthy", "top_key")}
    assert {key: actual[key] for key in expected} == expected
