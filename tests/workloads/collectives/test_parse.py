"""The log parser on real logs, intact and corrupted."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_fabric.workloads.collectives.parse.model import RankDevice, SizeResult
from pytest_fabric.workloads.collectives.parse.reader import parse_log
from tests.corpus import list_captures
from tests.running import CHECKOUT

H100 = CHECKOUT / "tests/data" / "h100"
FINISHED = sorted(path.name for path in H100.glob("*.log") if not path.name.startswith("fail-"))
ROW = re.compile(r"\d +\d+ +(float|double) ")
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


def read_capture(name):
    return (H100 / name).read_text()


def parse_text(text):
    return parse_log(text.splitlines(keepends=True))


def parse_single_run(text):
    (run,) = parse_text(text).runs
    return run


def remove_lines(text, *substrings):
    return "".join(
        line
        for line in text.splitlines(True)
        if not any(substring in line for substring in substrings)
    )


def summarize_run(run):
    last = max(run.rows, key=lambda row: row.bytes, default=None)
    return {
        "valid": run.valid,
        "reason": run.reason,
        "ranks": run.ranks,
        "hosts": run.ranks and len(run.hosts),
        "rows": len(run.rows),
        "largest_size_bytes": last and last.bytes,
        "busbw_at_largest_out_of_place": last and last.busbw,
        "busbw_at_largest_in_place": last and last.busbw_in_place,
        "avg_busbw": run.average_busbw,
        "wrong": run.wrong,
        "out_of_bounds": run.out_of_bounds,
        "gpu": run.devices[0].gpu if run.devices else None,
    }


@pytest.mark.parametrize(("path", "expect"), list_captures("nccl"))
def test_public_log_gives_its_expected_result(path, expect):
    with path.open(newline="") as lines:
        log = parse_log(lines)
    assert log.valid == expect["valid"]
    for run, expected in zip(log.runs, expect.get("runs", [expect]), strict=True):
        actual = summarize_run(run)
        if "independent_copies" in expected:  # Each copy has its own busbw.
            actual = {key: value for key, value in actual.items() if "busbw_at" not in key}
        assert actual == {key: expected.get(key) for key in actual}
        assert (run.problem is None) == run.valid
        if run.collective or expected["collective_named_in_file"]:
            assert run.collective == expected["collective"]


@pytest.mark.parametrize(("path", "expect"), list_captures("nccl-failures"))
def test_of_the_failures_only_the_slow_runs_are_valid(path, expect):
    assert parse_text(path.read_text()).valid == (expect["category"] == "gdr_disabled")


def assert_truncation_and_row_loss_are_invalid(text):
    # For speed, drop the debug lines, except those that share a line with a row.
    lines = [line for line in text.splitlines(True) if "INFO" not in line or ROW.search(line)]
    if len(lines) > 600:
        lines = [line for line in lines if " Rank " not in line]
    runs = len(parse_log(lines).runs)
    assert parse_log(lines).valid
    footer = max(index for index, line in enumerate(lines) if "Out of bounds" in line)
    first = max(0, footer - 40)
    for cut in range(first, footer + 2):
        log = parse_log(lines[:cut])
        assert not log.valid or len(log.runs) < runs, f"cut after line {cut}"
    for index in range(first, footer):
        if ROW.search(lines[index]):
            assert not parse_log(lines[:index] + lines[index + 1 :]).valid, lines[index]


@pytest.mark.parametrize("name", FINISHED)
def test_captures_are_invalid_when_truncated_or_missing_a_row(name):
    assert_truncation_and_row_loss_are_invalid(read_capture(name))


@pytest.mark.parametrize(
    ("path", "expect"),
    [parameter for parameter in list_captures("nccl") if not parameter.id.startswith("bad-")],
)
def test_public_runs_are_invalid_when_cut_or_short_of_a_row(path, expect):
    assert_truncation_and_row_loss_are_invalid(path.read_text())


@seeded
@given(st.sampled_from(FINISHED), st.data())
def test_no_run_cut_at_any_character_before_its_average_is_valid(name, data):
    text = read_capture(name)
    assert not parse_text(text[: data.draw(st.integers(0, text.index("Avg bus") + 22))]).valid


def test_missing_decimal_is_not_rounding():
    text = read_capture("cputime.log")
    assert parse_text(text).valid
    assert not parse_text(text.replace("0.23    0.23", "0.23    0.2", 1)).valid


@seeded
@given(st.sampled_from(FINISHED), st.data())
def test_changed_character_is_detected_or_within_rounding(name, data):
    text = read_capture(name)
    indexes = [
        index
        for row in re.finditer(r"^.* float .*\n", text, re.MULTILINE)
        for index in range(*row.span())
    ]
    index = data.draw(st.sampled_from(indexes))
    change = data.draw(st.sampled_from(["", " ", "\n", "x", ".", "-", "0", "7", "99"]))
    log = parse_text(text[:index] + change + text[index + 1 :])
    if log.valid:
        for row, original in zip(log.runs[0].rows, parse_single_run(text).rows, strict=True):
            assert row.busbw == pytest.approx(original.busbw, abs=0.021)
            assert row.busbw_in_place == pytest.approx(original.busbw_in_place, abs=0.021)


@seeded
@given(
    st.lists(st.tuples(st.sampled_from(read_capture("debug-socket.log").splitlines()), st.text()))
)
def test_arbitrary_lines_are_parsed_without_error(parts):
    log = parse_log(line[: -len(junk) or None] + junk for line, junk in parts)
    assert all((run.problem is None) == run.valid for run in log.runs)


def test_complete_run():
    run = parse_single_run(read_capture("tagged.log"))
    assert (run.collective, run.ranks, run.hosts, run.wrong) == ("all_reduce", 2, ("vm",), 0)
    assert run.devices[1] == RankDevice(1, "vm", 1512, 0, "0000:00:06", "NVIDIA H100 80GB HBM3")
    assert run.rows[1] == SizeResult(4194304, 4635.78, 4613.11, 0.90, 0.91, 0)
    assert (run.average_busbw, run.out_of_bounds, run.groups) == (1.19525, 0, 1)


def test_options_that_change_what_a_table_means_are_reported():
    assert parse_single_run(read_capture("unchecked.log")).wrong is None
    assert parse_single_run(read_capture("cputime.log")).cpu_time
    split = parse_single_run(read_capture("split.log"))
    assert (split.ranks, split.groups) == (4, 2)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("fail-duplicate-gpu.log", "crash"),
        ("fail-no-ib.log", "crash"),
        ("fail-no-interface.log", "crash"),
        ("fail-too-many-gpus.log", "crash"),
        ("fail-killed.log", "truncated"),
    ],
)
def test_captured_failures_are_invalid(name, reason):
    assert parse_single_run(read_capture(name)).reason == reason


@pytest.mark.parametrize("text", ["", "hello\n", "USAGE: all_reduce_perf\n"])
def test_file_without_a_run_is_not_valid(text):
    assert (parse_text(text).runs, parse_text(text).valid) == ((), False)


PREFIXES = [
    "[1,0]<stdout>:",
    "[1,0]<stdout>: ",
    "[prterun-vm-8870@1,0]<stdout>: ",
    "[1,0][vm:8866]<stdout>: ",
    "[0]<stdout>: ",
    "Sat Jan  2 09:28:08 2027[1,0]<stdout>:",
    "[Sat Jan  2 09:28:11 2027][1,0]<stdout>: ",
    "  0: ",
    "2027-01-02T09:28:11.123456789Z ",
    "[pod/launcher-x1/mpi] 2027-01-02T09:28:11.1+01:00 [1,0]<stdout>:",
    "\x1b[1;32m",
]


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize("end", ["\n", "\r\n", "\x1b[0m\n"])
def test_prefixes_and_line_ends_change_nothing(prefix, end):
    text = read_capture("missing-topo-file.log")
    split = text.replace("-1  4586.82", "-1\n  4586.82")
    decorated = "\ufeff" + "".join(prefix + line + end for line in split.splitlines())
    assert parse_text(decorated) == parse_text(text)


@pytest.mark.parametrize("tag", PREFIXES[:7])
def test_tags_inside_rows(tag):
    text = read_capture("debug-socket.log")
    assert parse_text(re.sub(r"( -1|      0)(?= )", rf"\1{tag}", text)) == parse_text(text)


@pytest.mark.parametrize("host", ["vm", "3d3e22c3066f", "10"])
@pytest.mark.parametrize("clock", ["", "[2027-01-02 08:43:13] "])
def test_debug_lines_inside_rows(host, clock):
    text = read_capture("debug-socket.log").replace("vm", host)
    glued = f"{clock}{host}:1683:1690 [0] NCCL INFO Trees [0] 1/-1/-1->0->-1 2 3\n"
    assert parse_text(re.sub(r"(     -1|      0)(?= )", rf"\g<1>{glued}", text)) == parse_text(text)


def test_debug_lines_may_all_follow_the_footer():
    text = read_capture("debug-socket.log")
    debug = "".join(line for line in text.splitlines(True) if "NCCL INFO" in line)
    assert parse_text(remove_lines(text, "NCCL INFO") + debug) == parse_text(text)


def test_per_iteration_columns_are_ignored():
    text = read_capture("debug-socket.log")
    wide = text.replace("#wrong", "#wrong    i_min    i_max    i_p99    i_cv%")
    wide = re.sub(r"(\.\d\d       0)", r"\1  4500.10  4600.20  4600.20     0.40", wide)
    assert wide.count("4500.10") == 8
    assert parse_text(wide) == parse_text(text)


@pytest.mark.parametrize(
    ("name", "collective"),
    [
        ("debug-socket.log", "all_reduce"),
        ("all-gather.log", "all_gather"),
        ("alltoall.log", "alltoall"),
        ("unchecked.log", None),  # With two ranks and no check, sendrecv prints the same.
    ],
)
def test_collective_is_inferred_from_the_table(name, collective):
    assert parse_single_run(remove_lines(read_capture(name), "_perf")).collective == collective


def test_several_runs_are_validated_separately():
    log = parse_text(
        read_capture("alltoall.log")
        + read_capture("fail-killed.log")
        + read_capture("all-gather.log")
    )
    assert [(run.collective, run.reason) for run in log.runs] == [
        ("alltoall", None),
        ("all_reduce", "truncated"),
        ("all_gather", None),
    ]
    assert not log.valid


def test_table_may_contain_several_sweeps():
    text = read_capture("debug-socket.log")
    rows = "".join(line for line in text.splitlines(True) if ROW.search(line))
    assert parse_single_run(text.replace(rows, rows * 2)).valid
    assert (
        parse_single_run(text.replace(rows, rows + rows.split("\n", 1)[1])).reason
        == "damaged_table"
    )


def test_reduced_largest_size_is_reported():
    text = read_capture("debug-socket.log").replace("maxBytes 67108864", "maxBytes 99999999999")
    assert "ends before the row of 268435456 bytes" in parse_single_run(text).problem
    note = "# Reducing maxBytes to 70000000 due to memory limitation\n"
    run = parse_single_run(text.replace("# Using devices\n", "# Using devices\n" + note))
    assert (run.valid, run.reduced_max_bytes) == (True, 70000000)


def test_interleaved_copies_are_not_a_run():
    twice = "".join(line * 2 for line in read_capture("one-rank.log").splitlines(True))
    assert parse_single_run(twice).reason == "independent_copies"


@pytest.mark.parametrize("label", ["{}: ", "[1,{}]<stdout>:"])
def test_consecutive_copies_are_detected_by_their_labels(label):
    lines = read_capture("one-rank.log").splitlines(True)
    log = parse_log(label.format(rank) + line for rank in (0, 1) for line in lines)
    assert [run.reason for run in log.runs] == [None, "independent_copies"]


@pytest.mark.parametrize(
    ("old", "new", "reason", "words"),
    [
        ("0.90       0", "0.90      12", "wrong_values", "(12)"),
        ("0 OK", "2 FAILED", "wrong_values", "(2)"),
        ("1.82    1.82", "1.82    1.92", "damaged_table", "16777216 bytes, busbw"),
        ("1.82    1.82", "1.92    1.92", "damaged_table", "16777216 bytes, algbw"),
        ("9229.26", "XXXX.XX", "damaged_table", "16777216 bytes cannot be parsed"),
        ("1.19525", "1.29525", "damaged_table", "footer reports 1.29525"),
        ("#  Rank  1", "#  Rink  1", "damaged_table", "ranks listed (1)"),
    ],
)
def test_corruption_is_reported(old, new, reason, words):
    run = parse_single_run(read_capture("tagged.log").replace(old, new, 1))
    assert run.reason == reason
    assert words in run.problem


def test_list_of_devices_that_was_visibly_shortened_gives_no_count():
    run = parse_single_run(re.sub(r"#  Rank  [123].*", "...", read_capture("four-64m.log")))
    assert (run.valid, run.ranks) == (True, None)


def test_missing_size_is_detected_without_banner_or_average():
    stripped = remove_lines(read_capture("debug-socket.log"), "nThread", "Avg bus")
    assert parse_single_run(stripped).valid
    problem = parse_single_run(remove_lines(stripped, " 4194304       1048576")).problem
    assert problem == "A row is missing between those of 1048576 and 16777216 bytes."


@pytest.mark.parametrize("step", ["0(bytes)", "1(bytes)", "1(factor)"])
def test_banner_with_a_non_increasing_step_is_invalid(step):
    text = (
        read_capture("debug-socket.log")
        .replace("4(factor)", step)
        .replace("67108864 s", "9" * 18 + " s")
    )
    assert parse_single_run(text).reason == "damaged_table"
