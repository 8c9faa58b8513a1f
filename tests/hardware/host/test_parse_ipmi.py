from contextlib import suppress
from datetime import UTC, datetime

import pytest
from hypothesis import given

from pytest_fabric.core.errors import Unknown
from pytest_fabric.hardware.host.parse_ipmi import (
    BmcSensor,
    SelEvent,
    parse_sel_events,
    parse_sensors,
)
from tests.text_mutation import corrupted_text, deterministic, to_windows_text

SENSORS = """\
FAN1             | 41h | ok  | 29.1 | 8400 RPM
PS1 Status       | C8h | ok  | 10.1 | Presence detected
Intrusion        | AAh | ok  | 23.1 |
"""
EVENT = "  1a | 03/02/2026 | 14:05:09 | Power Supply PS2 Status | Failure detected | Asserted\n"
TIME = datetime(2026, 3, 2, 14, 5, 9, tzinfo=UTC)


def test_healthy_sensors():
    assert parse_sensors(to_windows_text(SENSORS)) == (
        BmcSensor("FAN1", "ok", "8400 RPM", False, False),
        BmcSensor("PS1 Status", "ok", "Presence detected", False, False),
        BmcSensor("Intrusion", "ok", "", False, False),
    )


@pytest.mark.parametrize(
    ("status", "reading", "alarm", "warning"),
    [
        ("lcr", "0 RPM", True, False),
        ("unr", "105 degrees C", True, False),
        ("unc", "41 degrees C", False, True),
        ("ns", "No Reading", False, False),
        ("ok", "Presence detected, Failure detected", True, False),
        ("ok", "Presence detected, Power Supply AC lost", True, False),
        ("ok", "AC out-of-range, but present", True, False),
        ("ok", "Redundancy Lost", True, False),
        ("ok", "Presence detected, Predictive failure", False, True),
        ("ok", "Predictive Failure Deasserted", False, False),
        ("ok", "Drive Present, Parity Check In Progress", False, False),
        ("ok", "Fully Redundant", False, False),
    ],
)
def test_sensor_states(status, reading, alarm, warning):
    sensor = parse_sensors(f"{SENSORS}Other            | 01h | {status:<3} |  7.1 | {reading}")[-1]
    assert (sensor.alarm, sensor.warning) == (alarm, warning)


@pytest.mark.parametrize(
    ("stamp", "time"),
    [
        ("03/02/2026 | 14:05:09", TIME),
        ("03/02/26 | 14:05:09 UTC", TIME),
        ("03/02/2026 | 02:05:09 PM UTC", TIME),
        (" Pre-Init  |0000000042", None),
    ],
)
def test_event_times(stamp, time):
    assert parse_sel_events(EVENT.replace("03/02/2026 | 14:05:09", stamp)) == (
        SelEvent(time, "Power Supply PS2 Status", "Failure detected", True),
    )


@pytest.mark.parametrize(
    ("rest", "serious"),
    [
        ("Memory #0x01 | Uncorrectable ECC (DIMM A1) | Asserted", True),
        ("Memory #0x01 | Correctable ECC | Asserted", False),
        ("Fan FAN1 | Lower Critical going low  | Asserted | Reading 0 < Threshold 500 RPM", True),
        ("Fan FAN1 | Lower Critical going low  | Deasserted", False),
        ("Fan FAN1 | Lower Non-critical going low  | Asserted", False),
        ("Event Logging Disabled SEL | Log area reset/cleared | Asserted", False),
        ("Unknown #0xff |  | Asserted", False),
        ("OEM record c1 | 000000 | 0102030405ff", False),
    ],
)
def test_critical_events(rest, serious):
    (event,) = parse_sel_events(f"   2 | 03/02/2026 | 14:05:09 | {rest}")
    assert (event.time, event.is_critical) == (TIME, serious)


def test_records_without_a_time():
    events = parse_sel_events("   3 | OEM record e0 | 00ff\n   4 | Linux kernel panic: Fatal excep")
    assert [(event.time, event.is_critical) for event in events] == [(None, False), (None, True)]


def test_empty_sel_has_no_events():
    assert parse_sel_events("SEL has no entries\n") == ()


@pytest.mark.parametrize("read", [parse_sensors, parse_sel_events])
@pytest.mark.parametrize(
    "text",
    [
        "",
        "Could not open device at /dev/ipmi0",
        "FAN1             | 41h | ns  | 29.1 | No Reading",
        SENSORS + "FAN2             | 42h | l",
        EVENT + EVENT[:-4],
    ],
)
def test_other_text_is_unknown(read, text):
    with pytest.raises(Unknown):
        read(text)


@deterministic
@given(corrupted_text(SENSORS), corrupted_text(EVENT))
def test_corrupted_rows_are_unknown_or_parsed(sensors, event):
    with suppress(Unknown):
        assert parse_sensors(sensors)
    with suppress(Unknown):
        assert len(parse_sel_events(event)) == 1
