"""Typed access to raw evidence. A missing, denied or invalid value raises Unknown."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

from pytest_fabric.core.errors import Unknown
from pytest_fabric.core.requests import Response

SKIP_HINT = "put this check under `skip` in the target, with a reason"
ROOT_HINT = f"Set `access.sudo: true`, or {SKIP_HINT}."
_ABSENT = {"ENOENT": "it does not exist", "NotSupported": "NVML says it is not supported"}
_UPPER_BOUNDS = {int: 1 << 64, float: 1e12}  # Limits of counters, and of metrics and times.
_MAX_SIGNAL_NUMBER = 255  # A command that a signal ended has its number as a negative status.
_DENIED = ("EACCES", "EPERM", "NoPermission")
_EXPLAINED = {
    "FunctionNotFound": ("the driver is too old for it", f"Update the driver, or {SKIP_HINT}."),
    "Hung": ("the NVML call did not return", "Look in the kernel log, and reboot the node."),
    "EFBIG": ("it is larger than the limit of 1 MiB", ""),
}


class NotPresentError(Unknown):
    """The node reports that the item does not exist. The check decides whether it must."""


def _make_read_error(description: str, failure: Mapping[str, Any]) -> Unknown:
    error = str(failure["error"])
    if error in _ABSENT:
        return NotPresentError(
            f"cannot read {description}: {_ABSENT[error]}", f"If that is normal, {SKIP_HINT}."
        )
    if error in _DENIED:
        return Unknown(f"only root can read {description}", ROOT_HINT)
    if failure.get("sudo"):
        next_step = f"Allow `sudo -n` without a password, or {SKIP_HINT}."
        return Unknown(f"only root can read {description}, and sudo refused: {error}", next_step)
    reason, next_step = _EXPLAINED.get(error, (error, str(failure.get("next", ""))))
    return Unknown(f"cannot read {description}: {reason}", next_step)


def is_valid_value(value: Any, kind: type, minimum: int = 0) -> bool:
    """Return whether `value` has exactly the type `kind` and a plausible range."""
    is_of_kind = type(value) is kind
    return is_of_kind and (kind not in _UPPER_BOUNDS or minimum <= value < _UPPER_BOUNDS[kind])


@dataclass(frozen=True)
class RawData:
    raw: Mapping[str, Any]

    def get[Value](self, key: str, kind: type[Value], minimum: int = 0) -> Value:
        value: Any = self.raw.get(key)
        if type(value) is dict and "error" in value:
            raise _make_read_error(key, value)
        if not is_valid_value(value, kind, minimum):
            raise self.make_invalid_error(key)
        return cast(Value, value)

    def require_success(self, key: str) -> None:
        """Raise Unknown unless the call `key`, which returns no value, succeeded."""
        if key not in self.raw:
            raise self.make_invalid_error(key)
        self.get(key, type(None))

    def make_invalid_error(self, key: str) -> Unknown:
        if key not in self.raw:
            return Unknown(f"the evidence has no reading of {key}")
        return Unknown(f"invalid value for {key}: {str(self.raw[key])[:80]!r}")

    def get_error(self, key: str) -> str | None:
        value = self.raw.get(key)
        return str(value["error"]) if type(value) is dict and "error" in value else None

    def is_absent(self, key: str) -> bool:
        return self.get_error(key) in _ABSENT

    def get_text(self, key: str) -> str:
        if text := self.get(key, str).strip():
            return text
        raise self.make_invalid_error(key)

    def get_integer(self, key: str, base: int = 10, minimum: int = 0) -> int:
        """Return an integer from NVML, or parse one from sysfs text."""
        value = self.raw.get(key)
        try:
            number = value if type(value) is int else int(self.get_text(key), base)
        except ValueError:
            raise self.make_invalid_error(key) from None
        if not is_valid_value(number, int, minimum):
            raise self.make_invalid_error(key)
        return number

    def get_list[Value](
        self, key: str, kind: type[Value], length: int | None = None
    ) -> list[Value]:
        values = self.get(key, list)
        if length not in (None, len(values)) or not all(
            is_valid_value(item, kind) for item in values
        ):
            raise self.make_invalid_error(key)
        return values

    def get_section(self, key: str) -> "RawData":
        return RawData(self.get(key, dict))

    def get_command_result(self, key: str, label: str = "") -> "CommandResult":
        return parse_command_result(self.get(key, dict), label or key)

    def get_stdout(self, key: str, label: str = "") -> str:
        """Return the stdout of the command `key`; raise Unknown if it failed."""
        result = self.get_command_result(key, label)
        if result.status != 0:
            hint = ROOT_HINT if "ermission denied" in result.stderr else ""
            raise Unknown(f"{label or key} failed: {result.complaint}", hint)
        return result.stdout

    def get_complete_lines(self, key: str) -> str:
        """Return the stdout of the command `key`; raise Unknown if its last line is truncated."""
        if (text := self.get_stdout(key)) and not text.endswith("\n"):
            raise Unknown(f"the output of {key} is truncated")
        return text


@dataclass(frozen=True)
class CommandResult:
    status: int
    stdout: str
    stderr: str

    @property
    def complaint(self) -> str:
        output = " ".join((self.stderr.strip() or self.stdout).split())[-200:]
        return output or f"exit status {self.status}"


def parse_command_result(raw: Response, label: str) -> CommandResult:
    if "error" in raw:
        raise _make_read_error(f"the output of {label}", raw)
    if raw.get("stopped"):
        reason = (
            "printed more than the limit" if raw["stopped"] == "flood" else "did not end in time"
        )
        raise Unknown(f"{label} {reason}")
    streams = RawData({"stdout": "", "stderr": "", **raw})
    stdout, stderr = streams.get("stdout", str), streams.get("stderr", str)
    return CommandResult(streams.get("status", int, -_MAX_SIGNAL_NUMBER), stdout, stderr)


def require_response(response: Response, description: str) -> RawData:
    if "error" in response:
        raise _make_read_error(description, response)
    return RawData(response)


def read_section(response: Response, name: str, description: str) -> RawData:
    """Return the data of the section `name` in a probe's `response`."""
    raw = require_response(response, description).raw.get(name)
    if type(raw) is dict and "error" in raw:
        raise _make_read_error(description, raw)
    if type(raw) is not dict or type(raw.get("found")) is not dict:
        raise Unknown(f"the evidence has no reading of {description}")
    return RawData(raw["found"])
