"""Reads the input of `inspect`, with limits on file size and line length."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from io import TextIOWrapper
from itertools import count
from pathlib import Path
from typing import IO

from pytest_fabric.core.errors import InputError
from pytest_fabric.core.tool_output import strip_formatting

MAX_LOG_BYTES = 1 << 30
MAX_DOCUMENT_BYTES = 4 << 20
MAX_LINE_CHARACTERS = 1 << 20
STANDARD_INPUT = "-"
_HEAD_BYTES = 4096


@dataclass(frozen=True)
class InputFile:
    name: str
    _data: IO[bytes]

    def read_lines(self) -> Iterator[str]:
        """Yield the lines from the start of the file, without ANSI sequences."""
        self._data.seek(0)
        text = TextIOWrapper(self._data, encoding="utf-8-sig", errors="replace")
        try:
            for number in count(1):
                if not (line := text.readline(MAX_LINE_CHARACTERS + 1)):
                    return
                if len(line) > MAX_LINE_CHARACTERS:
                    limit = f"{MAX_LINE_CHARACTERS:,} characters"
                    raise InputError(f"{self.name}:{number}: longer than the limit of {limit}")
                yield strip_formatting(line)
        finally:
            text.detach()

    def read_head(self) -> str:
        self._data.seek(0)
        return self._data.read(_HEAD_BYTES).decode("utf-8-sig", errors="replace")

    def is_utf8_text(self) -> bool:
        """UTF-16 and compressed files contain NUL or many invalid bytes; a few are allowed."""
        head = self.read_head()
        return "\0" not in head and head.count("\ufffd") <= len(head) / 10

    def read_verbatim(self) -> str:
        """Return the whole text, including its byte order mark and line endings."""
        self._data.seek(0)
        return self._data.read().decode(errors="replace")


@contextmanager
def open_input_file(argument: str, max_bytes: int) -> Iterator[InputFile]:
    piped = argument == STANDARD_INPUT
    name = "standard input" if piped else Path(argument).name
    with ExitStack() as files:
        try:
            data = sys.stdin.buffer if piped else files.enter_context(Path(argument).open("rb"))
            if piped or not Path(argument).is_file():  # A pipe can be read only once.
                data = _copy_stream(data, files.enter_context(tempfile.TemporaryFile()), max_bytes)
            size = data.seek(0, 2)
        except OSError as error:
            raise InputError(f"cannot read {argument}: {error.strerror}") from None
        if size > max_bytes:
            raise InputError(f"{name} is larger than the limit of {max_bytes >> 20} MiB")
        yield InputFile(name, data)


def _copy_stream(source: IO[bytes], copy: IO[bytes], max_bytes: int) -> IO[bytes]:
    while copy.tell() <= max_bytes and (block := source.read(1 << 20)):
        copy.write(block)
    return copy
