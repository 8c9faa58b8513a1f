"""Parses the versions of HPC-X and of its bundled Open MPI and UCX."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from pytest_fabric.core.tool_output import list_nonempty_lines, make_format_error

_VERSION = r"\d{1,9}(?:\.\d{1,9}){1,5}"
_COMPONENT = re.compile(r"(?P<name>\w+)-\S+ +(?P<version>\S+) +\(\w+\)")


@dataclass(frozen=True)
class HpcxVersion:
    version: str
    components: Mapping[str, str | None]  # None if the file has no version, as for Open MPI.
    cuda: str | None


def parse_hpcx_version(text: str) -> HpcxVersion:
    """Parse the VERSION file in the HPC-X installation directory."""
    version = _find_line_group(rf"HPC-X v({_VERSION})\S*", text)
    if version is None:
        raise make_format_error("a line such as 'HPC-X v2.21'", text)
    components = (_COMPONENT.fullmatch(line) for line in list_nonempty_lines(text))
    return HpcxVersion(
        version,
        {
            match["name"]: match["version"] if match["version"][0].isdigit() else None
            for match in components
            if match
        },
        cuda=_find_line_group(rf"CUDA: *V?({_VERSION})", text),
    )


def parse_mpirun_version(text: str) -> str:
    """Parse `mpirun --version`. Invoked as mpiexec or orterun, Open MPI 4 prints OpenRTE."""
    version = _find_line_group(r"\S+ \((?:Open MPI|OpenRTE)\) (\d+\.\d+\.\d\w*)(?:-\S+)?", text)
    if version is None:
        raise make_format_error("Open MPI's version", text)
    return version


def parse_ucx_version(text: str) -> str:
    """Parse `ucx_info -v`. Output without its last line, the build options, is truncated."""
    pattern = rf"# (?:Library version: |Version |UCT version=)({_VERSION}).*"
    version = _find_line_group(pattern, text)
    if version is None or _find_line_group(r"# [Cc]onfigured with:(.*)", text) is None:
        raise make_format_error("UCX's version and build options", text)
    return version


def _find_line_group(pattern: str, text: str) -> str | None:
    """Return group 1 of the first line of `text` that fully matches `pattern`."""
    matches = (re.fullmatch(pattern, line) for line in list_nonempty_lines(text))
    return next((match[1] for match in matches if match), None)
