"""OpenSSH's host patterns, in which only `*`, `?` and a leading `!` are special."""

import functools
import re
from collections.abc import Iterable
from fnmatch import translate


def matches_pattern(name: str, pattern: str) -> bool:
    if not has_wildcard(pattern):
        return name == pattern
    return _compile_pattern(pattern).match(name) is not None


def matches_pattern_list(name: str, patterns: Iterable[str]) -> bool:
    matching = [pattern for pattern in patterns if matches_pattern(name, pattern.removeprefix("!"))]
    return bool(matching) and not any(match.startswith("!") for match in matching)


def has_wildcard(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern or "!" in pattern


@functools.cache
def _compile_pattern(pattern: str) -> re.Pattern[str]:
    return re.compile(translate(pattern.replace("[", "[[]")))
