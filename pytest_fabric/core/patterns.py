"""Validates raw values against regular expressions."""

import re

from pytest_fabric.core.raw_data import RawData

PCI_ADDRESS = r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]"


def match_reading(readings: RawData, key: str, pattern: str) -> re.Match[str]:
    if match := re.fullmatch(pattern, readings.get_text(key)):
        return match
    raise readings.make_invalid_error(key)


def match_all_items(
    readings: RawData, key: str, pattern: str, length: int | None = None
) -> list[str]:
    texts = readings.get_list(key, str, length)
    if all(re.fullmatch(pattern, text) for text in texts):
        return texts
    raise readings.make_invalid_error(key)
