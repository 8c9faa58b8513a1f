"""Parses the BMC's sensors and event log, from `ipmitool sdr elist` and `ipmitool sel elist`."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from pytest_fabric.core.errors import Unknown
from pytest_fabric.core.raw_data import RawData
from pytest_fabric.core.tool_output import list_nonempty_lines, make_format_error

_SENSOR = re.compile(
    r"(?P<name>[^|]*)\| [0-9A-Fa-f]{2}h \| (?P<status>ok|ns|[lu]?(?:nc|cr|nr)) *"
    r"\| *\d+\.\d+ *\|(?P<reading>[^|]*)"
)
_RECORD_ID = re.compile(r"[0-9a-f]{1,4}")
_CLOCK = re.compile(r"\d\d:\d\d:\d\d(?: [AP]M)?")
_TIME_FORMATS = [
    f"%m/%d/{y} {clock}" for y in ("%Y", "%y") for clock in ("%H:%M:%S", "%I:%M:%S %p")
]

# States as ipmitool prints them. Some vendors append the component in parentheses.
_CRITICAL = re.compile(
    r"(?:Lower (?:Critical|Non-recoverable) going low|Upper (?:Critical|Non-recoverable) going high"
    r"|Transition to (?:Critical|Non-recoverable).*|Redundancy Lost|Non-Redundant: Insufficient.*"
    r"|Failure detected|Failed|(?:Power Supply )?AC (?:lost|out-of-range).*|.*control failure"
    r"|Config(?:uration)? Error|IERR|Thermal Trip|FRB\d.*|.*Uncorrectable.*|Parity"
    r"|Memory Scrub Failed|Memory Device Disabled|Critical Overtemperature"
    r"|Drive Fault|In (?:Critical|Failed) Array|Fault Status"
    r"|PCI [PS]ERR|Fatal NMI|Bus Fatal Error"
    r")(?: *[(:].*)?",
    re.IGNORECASE,
)
_DEGRADED_STATES = (
    r"Predictive failure(?: Asserted)?|Redundancy Degraded.*|Transition to Degraded|Throttled"
    r"|Bus Degraded"
)
_DEGRADED = re.compile(rf"(?:{_DEGRADED_STATES})(?: *[(:].*)?", re.IGNORECASE)
_NON_CRITICAL = re.compile(
    rf"(?:{_DEGRADED_STATES}|Non-Redundant: Sufficient.*"
    r"|Transition to Non-critical.*|Limit Exceeded|Low"
    r"|Correctable ECC logging limit reached|Log full)(?: *[(:].*)?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class BmcSensor:
    name: str
    status: str  # "ok", "ns" for no reading, or the threshold that is crossed, such as "ucr".
    reading: str
    alarm: bool
    warning: bool

    @property
    def is_degraded(self) -> bool:
        """Whether a non-critical state reports a present defect, and not only a margin."""
        return any(map(_DEGRADED.fullmatch, self.reading.split(", ")))


@dataclass(frozen=True)
class SelEvent:
    time: datetime | None  # In UTC; None if logged before the BMC's clock was set.
    sensor: str
    description: str
    is_critical: bool  # True only if a critical state was asserted.


@dataclass(frozen=True)
class BmcReadings:
    """The output of both ipmitool commands. Each is parsed on access, and can fail alone."""

    outputs: RawData

    @property
    def sensors(self) -> tuple[BmcSensor, ...]:
        return parse_sensors(self.outputs.get_complete_lines("ipmitool sdr"))

    @property
    def events(self) -> tuple[SelEvent, ...]:
        return parse_sel_events(self.outputs.get_complete_lines("ipmitool sel"))


def parse_sensors(text: str) -> tuple[BmcSensor, ...]:
    sensors = tuple(_parse_sensor(line) for line in list_nonempty_lines(text))
    if all(sensor.status == "ns" for sensor in sensors):
        raise Unknown("ipmitool listed no sensor with a reading")
    return sensors


def _parse_sensor(line: str) -> BmcSensor:
    match = _SENSOR.fullmatch(line)
    if match is None:
        raise make_format_error("a row of ipmitool sdr elist", line)
    status, reading = match["status"], match["reading"].strip()
    # A discrete sensor is "ok" whenever it can be read. Its faults are listed as states.
    states = reading.split(", ")
    alarm = status.endswith(("cr", "nr")) or any(map(_CRITICAL.fullmatch, states))
    warning = status.endswith("nc") or any(map(_NON_CRITICAL.fullmatch, states))
    return BmcSensor(match["name"].strip(), status, reading, alarm, warning and not alarm)


def parse_sel_events(text: str) -> tuple[SelEvent, ...]:
    """Parse stdout and stderr under LC_ALL=C. ipmitool reports an empty log on stderr."""
    lines = list_nonempty_lines(text)
    if not lines:
        raise make_format_error("the BMC's event log", text)
    return tuple(_parse_event(line) for line in lines if line != "SEL has no entries")


def _parse_event(line: str) -> SelEvent:
    record, *cells = (cell.strip() for cell in line.split("|"))
    match cells if _RECORD_ID.fullmatch(record) else []:
        case [date, clock, sensor, description, "Asserted" | "Deasserted" as direction, *_]:
            asserted = direction == "Asserted"
            is_critical = asserted and bool(_CRITICAL.fullmatch(description))
            return SelEvent(_parse_time(date, clock), sensor, description, is_critical)
        case [date, clock, sensor, *data] if sensor.startswith("OEM record"):
            return SelEvent(_parse_time(date, clock), sensor, " ".join(data), False)
        case [sensor, *data] if sensor.startswith("OEM record"):
            return SelEvent(None, sensor, " ".join(data), False)
        case [description, *_] if description.startswith("Linux kernel panic"):
            return SelEvent(None, "OS", description, True)
    raise make_format_error("a row of ipmitool sel elist", line)


def _parse_time(date: str, clock: str) -> datetime | None:
    if match := _CLOCK.match(clock):
        for time_format in _TIME_FORMATS:
            with suppress(ValueError):
                return datetime.strptime(f"{date} {match[0]}", time_format).replace(tzinfo=UTC)
    return None
