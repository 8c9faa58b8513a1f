"""Helpers for parsing the text and JSON output of vendor tools."""

import json
import re

from pydantic import BaseModel, ValidationError

from pytest_fabric.core.ansi import strip_ansi
from pytest_fabric.core.errors import Unknown

JSON_START = re.compile(r"^[ \t]*\{", re.MULTILINE)


class UnexpectedOutputError(Unknown):
    """The output has another format. Usually it is the tool's error message."""


def strip_formatting(text: str) -> str:
    """Return `text` without byte order marks, escape sequences and no-break spaces."""
    if text.isascii():
        return strip_ansi(text)
    return strip_ansi(text).replace("\ufeff", "").replace("\xa0", " ")  # Mail inserts these.


def list_nonempty_lines(text: str) -> list[str]:
    return [line.strip() for line in strip_formatting(text).splitlines() if line.strip()]


def make_format_error(description: str, text: str) -> UnexpectedOutputError:
    lines = list_nonempty_lines(text)
    return UnexpectedOutputError(
        f"expected {description}, but got {repr(lines[0][:200]) if lines else 'no output'}"
    )


def read_json[Shape: BaseModel](text: str, shape: type[Shape], tool: str) -> Shape:
    """Parse the single JSON object in `text`, and validate it against `shape`."""
    text = strip_formatting(text)
    start = JSON_START.search(text)
    if start is None:
        raise make_format_error(f"JSON from {tool}", text)
    try:
        document, end = json.JSONDecoder(strict=False).raw_decode(text, start.end() - 1)
    except (ValueError, RecursionError) as error:
        raise Unknown(f"the JSON from {tool} is cut off or damaged: {error}") from None
    if "{" in text[end:]:
        raise Unknown(f"the output of {tool} holds more than one JSON document")
    try:
        return shape.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        location = ".".join(str(step) for step in first["loc"] if str(step)[:1] != "_")
        raise Unknown(f"unexpected JSON from {tool}: {location}: {first['msg']}") from None
