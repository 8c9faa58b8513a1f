"""Keeps tokens, keys and passwords out of everything that a run writes or prints.

Text is redacted before it is put into JSON, XML or HTML, never after, so no file can be broken.
"""

import json
import re
import shlex
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any
from urllib.parse import quote

from pytest_fabric.core.url_passwords import find_url_passwords

REDACTED = "[redacted]"
_MIN_SECRET_LENGTH = 6  # Redacting every "1" or "true" would destroy the evidence.
_MIN_UNAMBIGUOUS_LENGTH = (
    12  # A shorter secret may by chance be a part of a word or a serial number.
)
_NO_SECRETS = frozenset(("", "true", "false", "yes", "no", "none", "null", "0", "1", REDACTED))

# HF_TOKEN and clientSecret, but not TOKENIZERS_PARALLELISM, NCCL_IB_PKEY or PasswordAuthentication.
# An image's pull secret is only the name of one.
_PASSWORD = (
    r"(?:(?i:pass(?:word|wd|wrd|phrase|code)|pswd|pword"
    r"|(?<=\w)_(?:pw|pwd|psw)|(?<=\w)(?<!first)(?<!second)(?<!single)(?<!test)(?<!tests)_pass)"
    # Without a separator: ROOTPW, SSHPASS and dbPass, but not OLDPWD or BYPASS.
    r"|(?<=[A-Z]{2})(?:PW|(?<!OLD)PWD|(?<!BY)(?<!COM)PASS)|(?<=[a-z])(?<![Bb]y)P(?:wd?|ass)"
    # On its own, PASS is also a test's result, and PWD the working directory.
    r"|(?<![\w-])(?:PW|pw|PASS)(?==|\Z)|(?<=-)(?:pw|pass)(?==))"
)
_NAME = (
    r"(?=[_AaCcLlPpSsTt])"  # The first letters of what follows; this makes the search fast.
    r"(?:(?i:token|(?<!pull)(?<!pull_)secrets?|credentials?|(?<![a-z])(?:creds?|psk)"
    r"|(?:api|access|priv|private|secret|license|client)[_-]?key|(?<=\w)_(?:jwt|tok|tkn))"
    # InfiniBand has SM_KEY, SA_KEY, VS_KEY, CC_KEY, AM_KEY and P_KEY.
    r"|(?:(?<=\w{3})|(?<=\w{2})(?<!SM|SA|VS|CC|AM))_(?:KEY|AUTH|PAT)"
    rf"|{_PASSWORD})(?![A-Za-z])"
)
_END = r"[\w-]{0,40}"
_BARE = r"(?!\\\"[^\"\\\n]+\\\")(?:[^\s\"'\\<]|\\[^n\s]|<(?!/)|(?<=\w)'(?=\w))+"
_QUOTED = (
    r"(?:\"(?![\s,:\]}])(?P<double>(?:[^\"\\\n]|\\.){1,8192})\""
    r"|\\\"(?![\s,:\]}])(?P<escaped>[^\"\\\n]{1,8192})\\\""
    r"|'(?![\s,:\]}])(?P<single>[^'\"\n]{1,8192})')"
)
_KEY_LINE = r"-----{} [A-Z0-9 ]{{0,20}}PRIVATE KEY(?: BLOCK)?-----"
# In each, the group that matches is the secret. Each is tried only on text that has a hint of it.
_NAME_HINTS = (
    *("token", "secret", "pass", "cred", "key", "pw", "psw", "psk"),
    *("_auth", "_pat", "_jwt", "_tok", "_tkn"),
)
_PATTERNS: tuple[tuple[tuple[str, ...], str], ...] = (
    (
        ("private key",),
        rf"({_KEY_LINE.format('BEGIN')}(?:(?s:.){{0,16384}}?{_KEY_LINE.format('END')}"
        r"|(?:(?:\s|\\n)+[A-Za-z0-9+/=]{16,})*))",
    ),
    (("://",), r"://([\w.~%-]{16,1024})@"),
    (("://",), r"[?&](?i:sig|key|auth|code|jwt|[\w-]{0,20}signature)=([^\s\"'\\&<]+)"),
    # A line of `env`, or an entry of nccl-tests' JSON, where a password may hold spaces.
    (
        ("pass", "pw", "psw"),
        rf"(?:(?m:^)|\")\w{{0,60}}{_PASSWORD}=(?![\"'\\\s])((?:[^\"\\\r\n]|\\[^n\r\n])+)",
    ),
    (_NAME_HINTS, rf"{_NAME}{_END}(?:\\?[\"'])?(?:,\s*\"value\")?[ \t]?[=:][ \t]*{_QUOTED}"),
    (_NAME_HINTS, rf"{_NAME}{_END}(?:=| = )({_BARE})"),
    (_NAME_HINTS, rf"{_NAME}{_END}:[ \t]+([^\s\"'\\]+)(?=[ \t\r]*(?m:$))"),
    # A pod's variable, in YAML.
    (_NAME_HINTS, rf"{_NAME}{_END}[\"']?[,\s]{{1,80}}value:[ \t]+(?:{_QUOTED}|([^\s\"',}}]+))"),
    (
        _NAME_HINTS,
        rf"--[\w-]{{0,40}}?(?:{_NAME}|(?<=-)(?:pw|pass)|(?<=\w-)pwd) (?:{_QUOTED}|(?!-)({_BARE}))",
    ),
    (("authorization", "bearer "), r"(?i:authorization: (?:basic|token)|bearer) ([\w.~+/=-]{8,})"),
    (
        ("ipmitool", "sshpass", "curl"),
        r"(?:ipmitool [^\n]{0,200}?-P |sshpass -p ?|curl [^\n]{0,200}?(?:-u|--user) [^\s:]+:)"
        rf"(?:{_QUOTED}|({_BARE}))",
    ),
    (
        ("ghp_", "ghs_", "github_pat_", "glpat-", "hf_", "nvapi-", "xoxb-", "akia", "eyj"),
        r"\b((?:gh[ps]_|github_pat_|glpat-|nvapi-|xoxb-)[\w-]{20,}|hf_[A-Za-z0-9]{30,}"
        r"|AKIA[A-Z0-9]{16}|(?<!-)eyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]*)",
    ),
)
_HINTS = frozenset(hint for hints, _ in _PATTERNS for hint in hints)
# Every probe has these, and none is a secret.
_HARMLESS = ("pkey", "passthrough", "library_path", "pwr", "credit")


@cache
def _compile_pattern(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern)


def is_secret(name: str) -> bool:
    return _compile_pattern(_NAME).search(name) is not None


def _find_hints(text: str) -> set[str]:
    lower = text.lower()
    for word in _HARMLESS:
        lower = lower.replace(word, " ")
    return {hint for hint in _HINTS if hint in lower}


def _find_secret_spans(text: str) -> Iterator[tuple[int, int]]:
    found = _find_hints(text)
    if "://" in found:
        yield from (span for span in find_url_passwords(text) if text[slice(*span)] != REDACTED)
    for hints, pattern in _PATTERNS if found else ():
        for match in _compile_pattern(pattern).finditer(text) if found.intersection(hints) else ():
            group = match.lastindex or 0
            if match[group].lower() not in _NO_SECRETS:
                yield match.span(group)


def find_secrets(text: str) -> set[str]:
    """Return the secrets that `text` identifies, as in TOKEN=... or a URL's password."""
    return {text[start:end] for start, end in _find_secret_spans(text)}


def _find_occurrences(secret: str, text: str) -> Iterator[tuple[int, int]]:
    if secret in text:
        pattern = re.escape(secret)
        if len(secret) < _MIN_UNAMBIGUOUS_LENGTH:
            pattern = rf"(?:(?<![A-Za-z0-9])|(?<=\\n)|(?<= -[A-Za-z])){pattern}(?![A-Za-z0-9])"
        yield from (match.span() for match in re.finditer(pattern, text))


def _redact_spans(text: str, spans: Iterable[tuple[int, int]]) -> str:
    pieces, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            pieces += [text[done:start], REDACTED]
        done = max(done, end)
    return "".join([*pieces, text[done:]])


class Redactor:
    """Redacts the given secrets, and any text that matches a pattern of one."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        plain = {s for s in secrets if len(s) >= _MIN_SECRET_LENGTH and s not in REDACTED}
        quoted = plain | {shlex.quote(secret)[1:-1] for secret in plain if "'" in secret}
        in_urls = {quote(secret, safe="", errors="replace") for secret in plain}
        self._spellings = quoted | in_urls | {json.dumps(secret)[1:-1] for secret in quoted}
        self._in_json = {json.dumps(spelling)[1:-1] for spelling in self._spellings}

    def __call__(self, text: str) -> str:
        # Repeat to a fixed point, so that a replay, which redacts again, evaluates the same text.
        while (redacted := self._redact_once(text)) != text:
            text = redacted
        return text

    def _redact_once(self, text: str) -> str:
        spans = list(_find_secret_spans(text))
        # A value that is named as a secret once can occur again without its name.
        shown = {
            text[start:end] for start, end in spans[:100] if end - start >= _MIN_UNAMBIGUOUS_LENGTH
        }
        for secret in self._spellings | shown:
            spans += _find_occurrences(secret, text)
        return _redact_spans(text, spans) if spans else text

    def can_change(self, serialised: str) -> bool:
        """Return whether `redact_json` could change the `serialised` JSON. This is fast."""
        return bool(_find_hints(serialised)) or any(
            secret in serialised for secret in self._in_json
        )

    def redact_json(self, value: Any, name: str = "") -> Any:
        """Return a redacted copy of `value`, with the same structure, numbers and field names."""
        if isinstance(value, str):
            named = value.lower() not in _NO_SECRETS and is_secret(name)
            return REDACTED if named else self(value)
        if isinstance(value, list | tuple):
            return [self.redact_json(item) for item in value]
        if not isinstance(value, dict):
            return value
        # Kubernetes spells a variable as {"name": ..., "value": ...}.
        names = {"value": str(value.get("name"))}
        return {
            self._redact_key(key): self.redact_json(item, names.get(key, str(key)))
            for key, item in value.items()
        }

    def _redact_key(self, key: Any) -> Any:
        return self(key) if isinstance(key, str) and not key.isidentifier() else key
