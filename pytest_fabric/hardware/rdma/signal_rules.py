"""Checks a link's signal integrity. A bad cable raises the BER long before the port goes down."""

from collections.abc import Iterator
from dataclasses import replace

from pytest_fabric.core.results import WORST_FIRST, Finding, Severity
from pytest_fabric.hardware.rdma.parse_mlxlink import MlxlinkStatus

_MAX_BER = 1e-12
_MAX_BER_SOURCE = "the InfiniBand specification, as NVIDIA's DGX SuperPOD cabling guide gives it"
_MAX_RAW_BER = 2.4e-4
_MAX_RAW_BER_SOURCE = "IEEE 802.3's limit for RS(544,514) error correction"
# The firmware flags some usable links, so Oracle's health check fails only those above this BER.
_MAX_RAW_BER_IF_FLAGGED = 1e-7
_FLAGGED_SOURCE = "mlxlink, with the limit of oracle-quickstart/oci-hpc"
_NO_ISSUE_OPCODES = (None, 0, 1023)  # The opcodes that mlxlink shows in green.
_CLEAN_CABLE = "Clean and reseat the connectors. If the errors persist, replace the cable."


def check_signal(link: MlxlinkStatus, device: str) -> list[Finding]:
    """Return only the most severe finding, since one cable causes all of them."""
    findings = sorted(
        _iterate_findings(link), key=lambda finding: WORST_FIRST.index(finding.severity)
    )
    return [replace(finding, device=device) for finding in findings[:1]]


def _iterate_findings(link: MlxlinkStatus) -> Iterator[Finding]:
    recommendation = link.recommendation or "no recommendation"
    if not link.is_active:
        problem, actual = "mlxlink state is not Active", f"{link.state}: {recommendation}"
        yield _create_finding("link-inactive", problem, actual, "Active", "mlxlink")
    if link.out_of_range:
        yield _create_finding(
            "transceiver-out-of-range",
            "transceiver reading is outside its alarm thresholds",
            "; ".join(link.out_of_range),
            "readings within the range in brackets",
            "the transceiver",
        )
    yield from _check_bit_error_rates(link)
    if link.status_opcode not in _NO_ISSUE_OPCODES:
        severity: Severity = "unknown"
        if link.raw_ber is not None:
            severity = "failed" if link.raw_ber > _MAX_RAW_BER_IF_FLAGGED else "warning"
        yield _create_finding(
            "link-issue-reported",
            "mlxlink reports a link issue",
            f"{recommendation} (opcode {link.status_opcode}, raw BER {link.raw_ber})",
            f"no issue, or a raw BER of at most {_MAX_RAW_BER_IF_FLAGGED:g}",
            _FLAGGED_SOURCE,
            severity,
        )


def _check_bit_error_rates(link: MlxlinkStatus) -> Iterator[Finding]:
    # HDR and later retransmit what FEC cannot correct. The symbol BER is measured after that.
    name, residual_ber = "symbol", link.symbol_ber
    if residual_ber is None:
        name, residual_ber = "effective", link.effective_ber
    limit = f"at most {_MAX_BER:g}"
    if residual_ber is None:
        yield Finding(
            "mlxlink reports no BER",
            "N/A",
            limit,
            _MAX_BER_SOURCE,
            "Run mlxlink -c as root on the physical function, not on a virtual one.",
            severity="unknown",
            code="ber-unavailable",
        )
    elif residual_ber > _MAX_BER:
        problem, actual = "post-FEC BER is above the maximum", f"{name} BER {residual_ber:g}"
        yield _create_finding("post-fec-ber-high", problem, actual, limit, _MAX_BER_SOURCE)
    elif (link.effective_ber or 0) > _MAX_BER:
        problem = "effective BER causes link-level retransmissions"
        actual = f"effective BER {link.effective_ber:g}"
        yield _create_finding("retransmissions", problem, actual, limit, _MAX_BER_SOURCE, "warning")
    if (link.raw_ber or 0) > _MAX_RAW_BER:
        problem, actual = "raw BER is above the FEC limit", f"raw BER {link.raw_ber:g}"
        limit = f"at most {_MAX_RAW_BER:g}"
        yield _create_finding("raw-ber-high", problem, actual, limit, _MAX_RAW_BER_SOURCE)


def _create_finding(
    code: str, problem: str, actual: str, expected: str, source: str, severity: Severity = "failed"
) -> Finding:
    return Finding(problem, actual, expected, source, _CLEAN_CABLE, severity=severity, code=code)
