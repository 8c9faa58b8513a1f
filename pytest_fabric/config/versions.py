"""Version expectations: a range such as ">=535.104", or a prefix such as "535"."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from packaging.specifiers import InvalidSpecifier, SpecifierSet

_NUMBERS = re.compile(r"[vV]?([0-9]+(?:[.-][0-9]+)*)")
_MAX_CHARACTERS = 256
# Converts the notation of contracts to that of `packaging`.
_RANGE_REWRITES = {
    "\u2265": ">=",
    "\u2264": "<=",
    r"^([0-9][\w.-]*)\+$": r">=\1",
    r"(?<=\w) +(?=[<>!=])": ",",
}
# "535" matches every 535.x, so "!=535" and ">535" reject 535.104, and "<=535" accepts it.
_PREFIX_OPERATORS = ("==", "!=", "<=", ">")


@dataclass(frozen=True)
class VersionRange:
    text: str
    bounds: SpecifierSet | None  # None for a prefix.
    hexadecimal: bool = False

    @classmethod
    def parse(cls, text: str, hexadecimal: bool = False) -> "VersionRange":
        text = text.strip()
        if len(text) > _MAX_CHARACTERS:
            raise ValueError(f"a version has at most {_MAX_CHARACTERS} characters")
        for pattern, replacement in _RANGE_REWRITES.items():
            text = re.sub(pattern, replacement, text)
        if re.fullmatch(r"[vV]?\d[\w.+:~-]*(\.\*)?", text):
            return cls(text, None)
        with suppress(InvalidSpecifier):
            # Kernels and OFED put a dash between numbers, which `packaging` parses differently.
            if bounds := SpecifierSet(_convert_to_decimal(text, hexadecimal).replace("-", ".")):
                if not any(
                    _is_within(bounds, version) for version in _list_boundary_versions(bounds)
                ):
                    raise ValueError(f"no version fits '{text}': all of its bounds must be met")
                return cls(text, bounds, hexadecimal)
        raise ValueError(f"'{text}' is not a version such as 535.104 or a range such as >=535,<580")

    def __contains__(self, version: str) -> bool:
        return len(version) <= _MAX_CHARACTERS and _matches_range(self, version)

    def __str__(self) -> str:
        return self.text


@lru_cache(maxsize=1024)
def _matches_range(expected: VersionRange, version: str) -> bool:
    if expected.bounds is None:
        prefix = _split_version(re.sub(r"\.[*x]$", "", expected.text))
        return _split_version(version)[: len(prefix)] == prefix
    numbers = _NUMBERS.match(_convert_to_decimal(version, expected.hexadecimal))
    return numbers is not None and _is_within(expected.bounds, re.split("[.-]", numbers[1]))


def _is_within(bounds: SpecifierSet, parts: list[str]) -> bool:
    return all(
        ".".join(
            parts[: bound.version.count(".") + 1] if bound.operator in _PREFIX_OPERATORS else parts
        )
        in bound
        for bound in bounds
    )


def _list_boundary_versions(bounds: SpecifierSet) -> Iterator[list[str]]:
    """Yield candidates that include the lowest version within `bounds`, if there is one."""
    yield ["0"]
    for numbers in filter(None, (_NUMBERS.match(bound.version) for bound in bounds)):
        *prefix, last = numbers[1].split(".")
        yield from ([*prefix, last], [*prefix, str(int(last) + 1)])


def _convert_to_decimal(text: str, hexadecimal: bool) -> str:
    return re.sub("[0-9a-fA-F]+", lambda part: str(int(part[0], 16)), text) if hexadecimal else text


def _split_version(version: str) -> list[str]:
    """Split into unpadded parts: 535.1 is no prefix of 535.104, and 535.104.5 is 535.104.05."""
    parts = re.split(r"[.+~-]", re.sub(r"^v(?=\d)", "", version.strip().lower()))
    return [part.lstrip("0") for part in parts]
