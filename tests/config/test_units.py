"""Parsing of quantities in the notations that contracts use."""

from contextlib import suppress
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_fabric.config.versions import VersionRange
from pytest_fabric.core.units import (
    format_exact_size,
    parse_gbps,
    parse_gbs,
    parse_size,
    parse_time,
)

seeded = settings(derandomize=True, max_examples=150, deadline=None)


@pytest.mark.parametrize(
    ("parse", "value", "spellings"),
    [
        (parse_size, 2 << 30, "2G|2GiB|2 GB|2g|2048M|2147483648|2,147,483,648|2 147 483 648 bytes"),
        (partial(parse_size, decimal=True), 192 * 10**10, "1.92T|1.920 TB|1,92 TB|1920GB"),
        (parse_gbps, 200, "200|200G|200GbE|200 Gb / s|200gbps|25 GB/s|200000 Mb/s|HDR|ndr200"),
        (parse_gbs, 170.5, "170.5|170,5|170.500|170.5GB/s|170.5 GBps|1364 Gbps|1 364 Gbit/s"),
        (parse_gbs, 1.073741824, "1 GiB/s|1024 MiB/s"),
        (parse_time, 7200, "7200|2h|2 Hours|120 min|7,200.0 s"),
    ],
)
def test_spellings_of_one_value(parse, value, spellings):
    for text in spellings.split("|"):
        assert parse(text) == pytest.approx(value, rel=1e-12), text


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ("1,360 Gbps|1.360 Gbps|2.039|170.000 MB/s", "is ambiguous"),
        ("170G|170 GB|170 gbps|170 gb/s|170 GB/S|170 GBPS", "needs a clear unit"),
        ("0|0,0|-1|nan|.inf|1e99|1,2,3|1 2|NDR|160-170|\u0663", "not a number above zero"),
    ],
)
def test_ambiguous_or_invalid_bandwidth_is_rejected(texts, message):
    for text in texts.split("|"):
        with pytest.raises(ValueError, match=message):
            parse_gbs(text)


@seeded
@given(st.integers(1, 1 << 50))
def test_formatted_size_round_trips(size):
    assert parse_size(format_exact_size(size)) == size


@seeded
@given(st.integers(1, 10**5), st.sampled_from(["", " "]), st.sampled_from(["/s", "ps", "/sec"]))
def test_bits_and_bytes_are_never_confused(number, space, second):
    in_bytes, in_bits = f"{number}{space}GB{second}", f"{8 * number}{space}Gb{second}"
    assert parse_gbs(in_bytes) == parse_gbs(in_bits) == number
    assert parse_gbps(in_bytes) == parse_gbps(in_bits) == 8 * number


@seeded
@given(
    st.lists(st.integers(0, 999), min_size=1, max_size=4), st.sampled_from(["", "==", ">=", "<="])
)
def test_version_matches_its_own_bound(parts, bound):
    version = ".".join(map(str, parts))
    assert version in VersionRange.parse(bound + version)
    assert version not in VersionRange.parse(f"!={version}")


@seeded
@given(st.text("0159.,-+*<>=!~ ef\u0663", max_size=8), st.booleans())
def test_matching_an_arbitrary_version_does_not_raise(text, hexadecimal):
    versions = VersionRange.parse(">=1", hexadecimal)
    with suppress(ValueError):
        versions = VersionRange.parse(text, hexadecimal)
    assert (text in versions) in (True, False)
    assert "9" * 5000 not in versions
