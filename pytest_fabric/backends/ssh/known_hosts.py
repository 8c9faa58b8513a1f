"""Looks up and appends the entries of one known_hosts file."""

import base64
import contextlib
import hmac
import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from pytest_fabric.backends.ssh.patterns import has_wildcard, matches_pattern_list


@dataclass(frozen=True)
class KnownHostsEntry:
    marker: str  # "", "@cert-authority" or "@revoked"
    key_type: str
    key: bytes


class KnownHosts:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._entries_by_name: dict[str, list[KnownHostsEntry]] = defaultdict(list)
        self._pattern_entries: list[tuple[list[str], KnownHostsEntry]] = []
        self._hashed_entries: list[tuple[hmac.HMAC, bytes, KnownHostsEntry]] = []
        with contextlib.suppress(FileNotFoundError):
            for line in path.read_text("utf-8-sig", errors="replace").splitlines():
                with contextlib.suppress(ValueError):  # ssh also skips a malformed line.
                    self._index_line(line.split())

    def find(self, name: str) -> list[KnownHostsEntry]:
        entries = list(self._entries_by_name.get(name, ()))
        entries += [
            entry
            for patterns, entry in self._pattern_entries
            if matches_pattern_list(name, patterns)
        ]
        encoded = name.encode()
        for salted, digest, entry in self._hashed_entries:
            candidate = salted.copy()
            candidate.update(encoded)
            if candidate.digest() == digest:
                entries.append(entry)
        return entries

    def add(self, name: str, entry: KnownHostsEntry, *, hashed: bool) -> None:
        host_field = _hash_hostname(name) if hashed else name
        line = f"{host_field} {entry.key_type} {_encode_base64(entry.key)}\n"
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A single write in append mode is atomic with respect to other processes.
        with self._path.open("a+b", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            lacks_newline = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write((f"\n{line}" if lacks_newline else line).encode())
        if self._path != Path(os.devnull):  # With /dev/null, ssh does not retain the key.
            self._entries_by_name[name].append(entry)

    def _index_line(self, fields: list[str]) -> None:
        if not fields or fields[0].startswith("#"):
            return
        marker = fields.pop(0) if fields[0].startswith("@") else ""
        hosts, key_type, key, *_ = fields
        entry = KnownHostsEntry(marker, key_type, base64.b64decode(key, validate=True))
        if hosts.startswith("|1|"):
            salt, digest = map(base64.b64decode, hosts.removeprefix("|1|").split("|"))
            self._hashed_entries.append((hmac.new(salt, digestmod="sha1"), digest, entry))
        elif has_wildcard(hosts):
            self._pattern_entries.append((hosts.lower().split(","), entry))
        else:
            for name in hosts.lower().split(","):
                self._entries_by_name[name].append(entry)


def _hash_hostname(name: str) -> str:
    salt = os.urandom(20)
    return f"|1|{_encode_base64(salt)}|{_encode_base64(hmac.digest(salt, name.encode(), 'sha1'))}"


def _encode_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
