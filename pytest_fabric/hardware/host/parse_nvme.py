"""Parses the output of `nvme smart-log DEVICE -o json`."""

from dataclasses import dataclass

from pydantic import AliasChoices, AliasPath, BaseModel, Field, NonNegativeInt

from pytest_fabric.core.errors import Unknown
from pytest_fabric.core.tool_output import read_json


@dataclass(frozen=True)
class SmartLog:
    critical_warning: int  # A bit mask; 0 is healthy.
    percent_used: int  # Of the rated endurance; it can exceed 100.
    media_errors: int


class _NvmeCliError(BaseModel):
    error: str | None = None


class _SmartLogDocument(BaseModel):
    # Verbose output expands the mask into fields, and has the number under "value".
    critical_warning: NonNegativeInt = Field(
        validation_alias=AliasChoices(AliasPath("critical_warning", "value"), "critical_warning")
    )
    percent_used: NonNegativeInt
    media_errors: NonNegativeInt  # It has 128 bits, so some versions write a float or a string.


def parse_smart_log(text: str) -> SmartLog:
    if error := read_json(text, _NvmeCliError, "nvme smart-log").error:
        raise Unknown(f"nvme smart-log failed: {error}")
    return SmartLog(**read_json(text, _SmartLogDocument, "nvme smart-log").model_dump())
