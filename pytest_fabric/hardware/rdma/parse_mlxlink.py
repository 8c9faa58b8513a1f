"""Parses a port's signal quality from `mlxlink -d DEVICE -m -c --json`."""

import re
from dataclasses import dataclass
from typing import Annotated

from pydantic import AliasPath, BaseModel, BeforeValidator, Field

from pytest_fabric.core.errors import Unknown
from pytest_fabric.core.tool_output import read_json

_NUMBER = r"-?[0-9]+(?:\.[0-9]+)?"
_MODULE_READING = re.compile(rf"({_NUMBER}(?:, ?{_NUMBER})*) \[({_NUMBER})\.\.({_NUMBER})\]")

type _OptionalValue[T] = Annotated[
    T | None, BeforeValidator(lambda value: None if value == "N/A" else value)
]
_BitErrorRate = Annotated[float, Field(ge=0, allow_inf_nan=False)]


@dataclass(frozen=True)
class MlxlinkStatus:
    state: str
    raw_ber: float | None  # Before FEC. An error-free link reports 15E-255.
    effective_ber: float | None  # After FEC.
    symbol_ber: float | None  # After FEC and retransmission; InfiniBand only.
    status_opcode: int | None
    recommendation: str | None
    out_of_range: tuple[str, ...]  # The transceiver's readings outside its alarm thresholds.

    @property
    def is_active(self) -> bool:
        return self.state == "Active"


class _MlxlinkOperationalInfo(BaseModel):
    state: str = Field(alias="State")


class _MlxlinkCounters(BaseModel):
    raw_ber: _OptionalValue[_BitErrorRate] = Field(None, alias="Raw Physical BER")
    effective_ber: _OptionalValue[_BitErrorRate] = Field(None, alias="Effective Physical BER")
    symbol_ber: _OptionalValue[_BitErrorRate] = Field(None, alias="Symbol BER")


class _MlxlinkTroubleshooting(BaseModel):
    status_opcode: _OptionalValue[int] = Field(None, alias="Status Opcode")
    recommendation: _OptionalValue[str] = Field(None, alias="Recommendation")


class _MlxlinkOutput(BaseModel):
    operation: _MlxlinkOperationalInfo | None = Field(None, alias="Operational Info")
    counters: _MlxlinkCounters = Field(
        _MlxlinkCounters.model_validate({}), alias="Physical Counters and BER Info"
    )
    advice: _MlxlinkTroubleshooting = Field(
        _MlxlinkTroubleshooting.model_validate({}), alias="Troubleshooting Info"
    )
    module: dict[str, object] = Field({}, alias="Module Info")


class _MlxlinkDocument(BaseModel):
    output: _MlxlinkOutput | None = Field(None, validation_alias=AliasPath("result", "output"))
    code: int = Field(validation_alias=AliasPath("status", "code"))
    message: str = Field("", validation_alias=AliasPath("status", "message"))


def parse_mlxlink(text: str) -> MlxlinkStatus:
    document = read_json(text, _MlxlinkDocument, "mlxlink")
    output = document.output
    if output is None or output.operation is None:
        raise Unknown(f"mlxlink reported no port state: {document.message.strip()}")
    link = MlxlinkStatus(
        **output.operation.model_dump(),
        **output.counters.model_dump(),
        **output.advice.model_dump(),
        out_of_range=tuple(
            f"{name}: {value}"
            for name, value in output.module.items()
            if _is_out_of_range(str(value))
        ),
    )
    # Errors about the transceiver are normal while the link is down.
    if document.code and link.is_active:
        raise Unknown(f"mlxlink returned incomplete data: {document.message.strip()}")
    return link


def _is_out_of_range(reading: str) -> bool:
    """Return whether any lane of a `reading` such as "3.5,-12.1 [-9.9..6.9]" is out of range."""
    match = _MODULE_READING.fullmatch(reading.strip())
    if match is None:
        return False
    low, high = float(match[2]), float(match[3])
    # A copper cable has no thresholds, and reports the same value for both.
    return low < high and any(not low <= float(lane) <= high for lane in match[1].split(","))
