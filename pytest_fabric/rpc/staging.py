"""Uploads the files of access.stage to a temporary directory on each node.

A shell unpacks them before the agent starts, since Python may be one of them. It removes the
directory when the agent exits.
"""

import os
import secrets
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from pytest_fabric.agent.protocol import STAGING_DIRECTORY_VARIABLE
from pytest_fabric.core.errors import InputError

_CHUNK_BYTES = 1 << 18
# An empty executable that detects a noexec mount, on which the staged programs would be skipped.
_EXEC_TEST_FILE = ".pytest-fabric"
# Blank lines precede the archive because a login script may consume some, and follow it because
# `head` may read ahead. mpirun needs the same directory name on all nodes; only nodes that share
# a file system get different ones.
_SCRIPT = (
    'd="${{TMPDIR:-/tmp}}/pytest-fabric-{token}"',
    'mkdir -m 700 "$d" 2>/dev/null || d=$(mktemp -d "$d.XXXXXX") || exit',
    "trap 'rm -rf \"$d\"' EXIT",
    "trap exit HUP INT TERM PIPE",
    'until [ "$line" = files ]; do read -r line || exit; done',
    'head -c {size} | (tar -xof - -C "$d" && cat >/dev/null) || exit',
    '"$d/{test_file}" 2>/dev/null || {{ echo "${{d%/*}} is mounted noexec" >&2; exit 1; }}',
    'for dir in "$d"/*/. "$d"; do PATH="$dir:$dir/bin:$PATH"',
    'LD_LIBRARY_PATH="$dir${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"; done',
    'export PATH LD_LIBRARY_PATH {staged}="$d"',
    '"$@"',
)


class StagingArchive:
    def __init__(self, paths: Sequence[Path]) -> None:
        self._token = secrets.token_hex(8)
        self._archive = tempfile.TemporaryFile()  # noqa: SIM115 - closed in `close`
        try:
            self._pack(paths)
        except InputError:
            self.close()
            raise
        self._size = self._archive.tell()

    def wrap_command(self, argv: Sequence[str]) -> list[str]:
        script = "; ".join(_SCRIPT).format(
            token=self._token,
            size=self._size,
            staged=STAGING_DIRECTORY_VARIABLE,
            test_file=_EXEC_TEST_FILE,
        )
        return ["sh", "-c", script, "sh", *argv]

    def iterate_chunks(self) -> Iterator[bytes]:
        yield b"\n" * 8 + b"files\n"
        for offset in range(0, self._size, _CHUNK_BYTES):
            yield os.pread(self._archive.fileno(), _CHUNK_BYTES, offset)
        yield b"\n" * 8192

    def close(self) -> None:
        self._archive.close()

    def _pack(self, paths: Sequence[Path]) -> None:
        names = [Path(os.path.abspath(path)).name for path in paths]
        with tarfile.open(fileobj=self._archive, mode="w", format=tarfile.GNU_FORMAT) as archive:
            test_file = tarfile.TarInfo(_EXEC_TEST_FILE)
            test_file.mode, test_file.mtime = 0o700, 1  # GNU tar warns of a time of 0.
            archive.addfile(test_file)
            for path, name in zip(paths, names, strict=True):
                if names.count(name) > 1:
                    raise InputError(f"access.stage: two entries have the same name, {name}")
                try:
                    archive.add(os.path.realpath(path), name, filter=_make_removable)
                except OSError as error:
                    failed_path = error.filename or path
                    raise InputError(f"access.stage: {failed_path}: {error.strerror}") from None
        self._archive.flush()


def _make_removable(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.mode = entry.mode & 0o777 | (0o700 if entry.isdir() else 0)
    return entry
