"""Finds the password in `scheme://user:password@host`, even if it is not percent-encoded."""

import re
from collections.abc import Iterator

_MAX_LENGTH = 1024
_USER = re.compile(r"://[^\s/:\"\[]{0,256}:(?!\s)")
# A URL ends at white space, at the end of a JSON string, or where the next URL of a list starts.
_URL_END = re.compile(r"\s|(?<!\\)\"(?=[\s,:\]}]|\Z)|[,;|](?=[a-z][a-z0-9+]{1,15}://)")
_LINE_END = re.compile(r"[\r\n]|(?<!\\)\"(?=[\s,:\]}]|\Z)")
# By the quote that precedes the URL. A shell writes a single quote within a string as '"'"'.
_VALUE_ENDS = {
    None: re.compile(r"[\r\n]"),
    '"': _LINE_END,
    "'": re.compile(r"[\r\n]|(?<!\")'(?=\"?[\s,;:)\]}]|\Z)|(?<!\\)\"[,:] ?\""),
}
# What precedes "://" if the URL is a whole line, a whole line of `env`, or a quoted string.
_VALUE_START = re.compile(
    r"(?:(?<![^\n])|(?P<quote>['\"]))(?:\w{1,60}=)?[a-z][a-z0-9+]{1,15}\Z", re.I
)
_PORT = re.compile(r"(?:\d{1,5}|\$\{?\w+\}?)(?![\w@])")
_HOST = re.compile(r"@(?!sha\d+:)")  # Anything but an image's digest.
# After what looks like `host:port/path@`, only these show that a password came before.
_CERTAIN_HOST = re.compile(
    r"@(?:[\w.-]+:\d{1,5}|\[[\da-f:]+\]|(?:[\w-]+\.)+[a-z]{2,}|\d+(?:\.\d+){3}|[\w-]*proxy[\w-]*)"
    r"(?![\w.-])",
    re.I,
)


def _find_last_separator(text: str, start: int, end_pattern: re.Pattern[str]) -> int:
    """Return the index of the last "@" before `end_pattern` that precedes a host, or -1."""
    limit = start + _MAX_LENGTH
    end_match = end_pattern.search(text, start, limit)
    end = end_match.start() if end_match else limit
    host_pattern = _CERTAIN_HOST if _PORT.match(text, start) else _HOST
    separators = [match.start() for match in host_pattern.finditer(text, start, end)]
    return max(separators, default=-1)


def find_url_passwords(text: str) -> Iterator[tuple[int, int]]:
    """Yield the span of each password. Where its end is ambiguous, yield each candidate."""
    for match in _USER.finditer(text):
        start = match.end()
        if text.find("@", start, start + _MAX_LENGTH) < 0:
            continue
        ends = {_find_last_separator(text, start, _URL_END)}
        if not _PORT.match(text, start):  # Then the password may hold white space.
            if value := _VALUE_START.search(text, max(0, match.start() - 80), match.start()):
                ends.add(_find_last_separator(text, start, _VALUE_ENDS[value["quote"]]))
            elif ends == {-1}:
                ends.add(_find_last_separator(text, start, _LINE_END))
        yield from ((start, end) for end in ends if end > start)
