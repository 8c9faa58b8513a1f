"""Parses the NVIDIA kernel module's banner, in /proc/driver/nvidia/version or the kernel log."""

import re
from dataclasses import dataclass

from pytest_fabric.core.tool_output import make_format_error

# The space after the version shows that it is not truncated.
_BANNER = re.compile(
    r"NVIDIA UNIX (?:(?P<open>Open)|\S+) Kernel Module(?: for \S+)? +(?P<version>\d+(?:\.\d+)+)\s"
)


@dataclass(frozen=True)
class DriverModule:
    version: str
    open: bool


def find_driver_banner(text: str) -> DriverModule | None:
    match = _BANNER.search(text)
    return DriverModule(match["version"], bool(match["open"])) if match else None


def parse_driver_version(text: str) -> DriverModule:
    module = find_driver_banner(text)
    if module is None:
        raise make_format_error("the NVIDIA kernel module's version", text)
    return module
