"""Reads user-written text files, with size limits and normalization of pasted text."""

import re
from pathlib import Path

from pytest_fabric.core.ansi import strip_ansi
from pytest_fabric.core.errors import InputError

MAX_BYTES = 4 << 20

# Characters that terminals, chat clients and word processors insert, with their replacements.
_PASTE_ARTIFACTS = {
    r"(?m)^```\w*(?=\r?$)": "",
    r"[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060\ufeff]": "",
    r"[\u00a0\u2000-\u200a\u202f]": " ",
    r"[\u2010\u2011\u2212]|(?<=\w)\u2013(?=\w)": "-",
}


def read_bytes(path: Path, max_bytes: int) -> bytes:
    try:
        if (
            path.exists() and not path.is_file()
        ):  # Opening a pipe would block until it has a writer.
            raise InputError(f"cannot read {path}: it is a directory, a pipe or a device")
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > max_bytes:
        raise InputError(f"{path.name}: larger than the limit of {max_bytes >> 20} MiB")
    return data


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    data = read_bytes(path, max_bytes)
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path.name}:{line}: not UTF-8 text. Save the file as UTF-8.") from None


def normalize_pasted_text(text: str) -> str:
    """Remove ANSI sequences and invisible characters, and convert spaces and dashes to ASCII."""
    text = strip_ansi(text)
    for pattern, replacement in _PASTE_ARTIFACTS.items():
        text = re.sub(pattern, replacement, text)
    return text
