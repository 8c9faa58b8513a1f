from contextlib import suppress

import pytest
from hypothesis import given

from pytest_fabric.core.errors import Unknown
from pytest_fabric.hardware.host.parse_nvme import SmartLog, parse_smart_log
from tests.text_mutation import corrupted_text, deterministic, list_truncations, to_windows_text

SMART_LOG = """\
{
  "critical_warning" : 4,
  "avail_spare" : 97,
  "spare_thresh" : 10,
  "percent_used" : 104,
  "media_errors" : 12
}
"""


@pytest.mark.parametrize(
    "text",
    [
        SMART_LOG,
        to_windows_text(SMART_LOG),
        SMART_LOG.replace(": 12", ": 12.0"),
        SMART_LOG.replace(": 12", ': "12"'),
        SMART_LOG.replace(
            ": 4,", ': {"value": 4, "available_spare": 0, "reliability_degraded": 1},'
        ),
    ],
)
def test_output_formats_parse_identically(text):
    assert parse_smart_log(text) == SmartLog(4, 104, 12)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("/dev/nvme0: Permission denied", "Permission denied"),
        ('{"error": "smart log: Invalid Log Page"}', "Invalid Log Page"),
        (SMART_LOG.replace("media_errors", "other"), "media_errors"),
        (SMART_LOG.replace("104", "-1"), "percent_used"),
    ],
)
def test_other_text_is_unknown(text, cause):
    with pytest.raises(Unknown, match=cause):
        parse_smart_log(text)


def test_truncated_output_is_unknown():
    for text in list_truncations(SMART_LOG):
        with pytest.raises(Unknown):
            parse_smart_log(text)


@deterministic
@given(corrupted_text(SMART_LOG))
def test_corrupted_output_is_unknown_or_has_valid_counts(text):
    with suppress(Unknown):
        assert min(vars(parse_smart_log(text)).values()) >= 0
