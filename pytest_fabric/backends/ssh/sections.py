"""Groups the hosts for which `ssh -G` prints the same options, so that its output is cached.

The options themselves always come from ssh.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pytest_fabric.backends.ssh.patterns import matches_pattern

_LINE = re.compile(r"^[ \t]*(\w+)[ \t=]+(.*)", re.MULTILINE)
_LOCALLY_EXPANDED = {"proxycommand", "proxyjump", "identityfile", "certificatefile"}
_UNUSED_KEYWORDS = {"controlpath", "localcommand", "remotecommand"}
_ALWAYS_TRUE = {"all", "final"}


@dataclass
class _HostSection:
    patterns: list[str]
    per_host: bool = False  # Its effect depends on more than whether its patterns match.


class SshConfigSections:
    def __init__(self, files: Iterable[Path]) -> None:
        self._sections = [
            section
            for file in files
            for section in _parse_sections(file.read_text(errors="replace"))
        ]

    def get_cache_key(self, address: str) -> frozenset[str] | None:
        """Return a key shared by hosts with equal options, or None if they are not cacheable."""
        if not re.fullmatch(r"[a-z0-9._-]+", address):  # ssh may normalize other names.
            return None
        matched: set[str] = set()
        for section in self._sections:
            if matching := [
                pattern for pattern in section.patterns if matches_pattern(address, pattern)
            ]:
                if section.per_host:
                    return None
                matched.update(matching)
        return frozenset(matched)


def _parse_sections(text: str) -> list[_HostSection]:
    sections = [_HostSection(["*"])]
    for raw_keyword, value in _LINE.findall(text):
        keyword = raw_keyword.lower()
        if keyword == "host" and not re.search(r"""["'\\]""", value):
            sections.append(_HostSection([pattern.removeprefix("!") for pattern in value.split()]))
        elif keyword in ("host", "match"):
            sections.append(_HostSection(["*"], per_host=not set(value.split()) <= _ALWAYS_TRUE))
        elif keyword in ("hostname", "canonicalizehostname") or (
            "%" in value and keyword not in _LOCALLY_EXPANDED | _UNUSED_KEYWORDS
        ):
            sections[-1].per_host = True
    return sections
