"""The `inspect` command, which evaluates a vendor's file with the same rules as a run."""

import json
from argparse import Namespace
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from pytest_fabric.cli import inspect_json
from pytest_fabric.cli.input_file import (
    MAX_DOCUMENT_BYTES,
    MAX_LOG_BYTES,
    InputFile,
    open_input_file,
)
from pytest_fabric.core.errors import Unknown
from pytest_fabric.core.results import Finding, Result, select_worst_outcome
from pytest_fabric.core.tool_output import UnexpectedOutputError, list_nonempty_lines
from pytest_fabric.core.units import format_count, format_exact_size
from pytest_fabric.reporting.text import format_finding_groups, group_findings, sanitize_line

if TYPE_CHECKING:
    from pytest_fabric.config.target import Target

_STREAMED_KINDS = ("nccl", "kernel")  # These are read line by line, so their limit is higher.
_ENCODING_HINT = (
    "The file is read as UTF-8: unpack a compressed one, and save a UTF-16 one as UTF-8."
)
_QUOTED_LINE_COUNT = 3
_QUOTED_CHARACTER_COUNT = 300


@dataclass
class InspectionResult:
    json_fields: dict[str, Any] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)  # The summary for the terminal.
    findings: list[Finding] = field(default_factory=list)


def _read_tool_output(file: InputFile) -> str:
    """Return the text of `file` without the line prefixes that launchers and terminals add."""
    from pytest_fabric.workloads.collectives.parse.lines import strip_prefixes

    return "".join(f"{strip_prefixes(line)}\n" for line in file.read_lines())


def _inspect_nccl(file: InputFile, target: "Target | None") -> InspectionResult:
    from pytest_fabric.workloads.collectives import vendor_log
    from pytest_fabric.workloads.collectives.bandwidth_rules import describe_thresholds, get_busbw
    from pytest_fabric.workloads.collectives.diagnosis import diagnose_log
    from pytest_fabric.workloads.collectives.error_quotes import quote_errors
    from pytest_fabric.workloads.collectives.parse.json_report import (
        convert_json_report,
        is_json_report,
    )
    from pytest_fabric.workloads.collectives.parse.reader import parse_log

    converted = (
        convert_json_report(file.read_verbatim()) if is_json_report(file.read_head()) else None
    )

    def read_lines() -> Iterable[str]:
        return converted or file.read_lines()

    log, causes = parse_log(read_lines()), diagnose_log(read_lines())
    networks = sorted({name for process in log.processes for name in process.networks})
    cause_entries = list(map(inspect_json.serialize_failure_cause, causes))
    inspection = InspectionResult({"runs": [], "causes": cause_entries, "networks": networks})
    inspection.findings += vendor_log.check_validity(log, causes)
    if not (log.runs or log.processes or causes):
        inspection.findings = [_add_file_content(finding, file) for finding in inspection.findings]
    if not log.valid or any(cause.fatal for cause in causes):
        quotes = quote_errors(read_lines(), causes)
        inspection.findings += list(vendor_log.build_quote_findings(quotes, inspection.findings))
    for run_index, run in enumerate(log.runs):
        thresholds: list[dict[str, Any]] = []
        if run.valid and target:
            findings, step = vendor_log.evaluate_run(log, run, target, read_lines)
            inspection.findings += vendor_log.label_findings(findings, log, run_index)
            thresholds = describe_thresholds(run, step) if step else []
        elif run.valid:
            inspection.findings += vendor_log.label_findings(
                vendor_log.check_without_target(run), log, run_index
            )
        inspection.json_fields["runs"].append(inspect_json.serialize_nccl_run(run, thresholds))
        size = (
            f", {format_count(run.ranks, 'rank')} on {format_count(len(run.hosts), 'host')}"
            if run.ranks
            else ""
        )
        largest = max(run.rows, key=lambda row: row.bytes) if run.valid else None
        value_text = (
            f"busbw {get_busbw(largest):g} GB/s at {format_exact_size(largest.bytes)}"
            if largest
            else "not valid"
        )
        inspection.lines.append(f"{run.collective or 'a collective'}{size}: {value_text}")
        inspection.lines += [
            f"  minimum {t['floor']:g} GB/s at {format_exact_size(t['bytes'])}, {t['source']}"
            for t in thresholds
        ]
    inspection.lines.append(f"network: {', '.join(networks) or 'not in the log'}")
    return inspection


def _inspect_topology(file: InputFile, target: "Target | None") -> InspectionResult:
    from pytest_fabric.hardware.pci import topology_rules as rules
    from pytest_fabric.hardware.pci.parse_topology import TopologyError, parse_topology

    try:
        topology = parse_topology(file.read_verbatim())  # Keep a BOM, which NCCL rejects.
    except TopologyError as error:
        finding = Finding(
            "NCCL cannot parse the topology file",
            error.reason,
            next=error.next_step,
            code="parse-error",
        )
        is_other_text = error.line == 1 or not file.read_head().lstrip().startswith("<")
        return InspectionResult(
            findings=[_add_file_content(finding, file) if is_other_text else finding]
        )
    findings = rules.check_format(topology, file.name, for_nccl=target is not None)
    if not any(finding.severity == "failed" for finding in findings):
        findings += rules.check_locality(topology, [], file.name)
    if target:
        group = target.default_group
        gpus, source = group.expect.gpus, group.document.source("expect")
        findings += rules.check_counts(
            topology, gpus.count if gpus else None, len(group.ports) or None, source
        )
    counts = (format_count(len(topology.gpus), "GPU"), format_count(len(topology.nics), "NIC"))
    bus_ids = {
        "gpus": [gpu.busid for gpu in topology.gpus],
        "nics": [nic.busid for nic in topology.nics],
    }
    line = f"{' and '.join(counts)} on {format_count(len(topology.numa_ids), 'NUMA node')}"
    return InspectionResult({**bus_ids, "numa_ids": topology.numa_ids}, [line], findings)


def _inspect_kernel(file: InputFile, target: "Target | None") -> InspectionResult:
    from pytest_fabric.hardware.host.kernel_rules import find_historical_errors
    from pytest_fabric.hardware.host.parse_kernel_log import parse_kernel_log

    log = parse_kernel_log(file.read_lines())
    if not log.looks_like_kernel_log:
        raise UnexpectedOutputError(
            "the file is not a kernel log, so its lack of errors proves nothing"
        )
    findings = find_historical_errors(log.events)
    expectation = target.default_group.expectations.get("driver") if target else None
    if expectation and log.driver and log.driver not in expectation.value:
        expected = str(expectation.value)
        problem = f"driver version is {log.driver}, expected {expected}"
        findings.append(
            Finding(
                problem, log.driver, expected, expectation.source, code="driver-version-mismatch"
            )
        )
    counts = f"{format_count(log.lines, 'line')}, {format_count(len(log.events), 'event')}"
    line = f"{counts}, driver {log.driver or 'version not logged'}"
    return InspectionResult(inspect_json.serialize_kernel_log(log), [line], findings)


def _inspect_dcgm(file: InputFile, target: "Target | None") -> InspectionResult:
    from pytest_fabric.hardware.nvidia.dcgm_rules import evaluate_diagnosis
    from pytest_fabric.hardware.nvidia.parse_dcgm import parse_dcgm

    diagnosis = parse_dcgm(_read_tool_output(file))
    gpus = target.default_group.expect.gpus if target else None
    tests = format_count(len({result.test for result in diagnosis.results}), "test")
    line = f"{tests}, DCGM {diagnosis.version or 'version not stated'}"
    return InspectionResult(
        inspect_json.serialize_dcgm_diagnosis(diagnosis),
        [line],
        evaluate_diagnosis(diagnosis, gpus.count if gpus else None),
    )


def _inspect_perftest(file: InputFile, target: "Target | None") -> InspectionResult:
    from pytest_fabric.workloads.perftest.parse import BandwidthRow, parse_perftest
    from pytest_fabric.workloads.perftest.rules import check_table, compute_perftest_threshold

    inspection = InspectionResult({"runs": []})
    for table in parse_perftest(_read_tool_output(file)):
        last = table.largest_size_rows[-1]
        inspection.json_fields["runs"].append(inspect_json.serialize_perftest_table(table))
        value_text = (
            f"{last.gbps:.2f} Gb/s" if isinstance(last, BandwidthRow) else f"{last.t_avg:g} us"
        )
        inspection.lines.append(
            f"{table.tool or 'perftest'} on {table.device or 'a device'}: {value_text} at "
            f"{format_exact_size(last.bytes)}{', bidirectional' if table.bidirectional else ''}"
        )
        try:
            threshold = compute_perftest_threshold(target.default_group) if target else None
            inspection.findings += check_table(table, threshold)
        except Unknown as error:
            inspection.findings.append(_build_unknown_finding(error))
    return inspection


def _build_unknown_finding(error: Unknown) -> Finding:
    return Finding(error.reason, next=error.next_step, severity="unknown", code="not-evaluated")


def _add_file_content(finding: Finding, file: InputFile) -> Finding:
    """For a file of another kind: quote its first lines or, if it is not text, give advice."""
    if not file.is_utf8_text():
        return replace(finding, next=f"{finding.next} {_ENCODING_HINT}".strip())
    lines = [line for line in list_nonempty_lines(file.read_head()) if line.strip("-=#*+ ")]
    quote = " / ".join(lines[:_QUOTED_LINE_COUNT])[:_QUOTED_CHARACTER_COUNT]
    if quote and quote in finding.problem:
        return finding
    content = f"the file starts with: {quote}" if quote else "the file has no text"
    return replace(finding, found="; ".join(filter(None, [finding.found, content])))


_INSPECTORS: dict[str, Callable[[InputFile, "Target | None"], InspectionResult]] = {
    "nccl": _inspect_nccl,
    "topology": _inspect_topology,
    "perftest": _inspect_perftest,
    "kernel": _inspect_kernel,
    "dcgm": _inspect_dcgm,
}


def inspect_file(options: Namespace) -> int:
    target = None
    if options.target is not None:
        from pytest_fabric.runner.target_loading import open_target

        target = open_target(options.target)
    with open_input_file(
        options.file, MAX_LOG_BYTES if options.kind in _STREAMED_KINDS else MAX_DOCUMENT_BYTES
    ) as file:
        try:
            inspection = _INSPECTORS[options.kind](file, target)
        except UnexpectedOutputError as error:
            inspection = InspectionResult(
                findings=[_add_file_content(_build_unknown_finding(error), file)]
            )
        except Unknown as error:
            inspection = InspectionResult(findings=[_build_unknown_finding(error)])
    outcome = select_worst_outcome(
        ["passed", *(finding.severity for finding in inspection.findings)]
    )
    result = Result(options.kind, None, outcome, tuple(inspection.findings))
    if options.json:
        verdict = {"holds": result.passes, "findings": result.to_json()["findings"]}
        print(json.dumps({**inspection.json_fields, **verdict}, indent=1))
    else:
        print(
            *map(sanitize_line, inspection.lines),
            *(text for _, text in format_finding_groups(group_findings([result]))),
            sep="\n",
        )
        basis = (
            f"against target {target.name}"
            if target
            else "without a target; --target adds more checks"
        )
        print(sanitize_line(f"{file.name} {'passed' if result.passes else 'did not pass'} {basis}"))
    return 0 if result.passes else 1
