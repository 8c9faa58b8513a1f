"""Reads files. An unreadable file is recorded with its errno name, never omitted."""

import errno
import glob
import os
from typing import Any, Iterable

from pytest_fabric.agent.protocol import Message

MAX_BYTES = 1 << 20


def describe_os_error(error: OSError) -> Message:
    return {"error": errno.errorcode.get(error.errno or 0, str(error))}


def read_file(path: str, strip: bool = True) -> Any:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        return describe_os_error(error)
    if len(data) > MAX_BYTES:
        return {"error": "EFBIG"}
    text = data.decode(errors="replace")
    return text.strip() if strip else text


def list_directory(directory: str) -> Any:
    try:
        return sorted(os.listdir(directory))
    except OSError as error:
        return describe_os_error(error)


def read_into(result: Message, directory: str, names: Iterable[str]) -> None:
    for name in names:
        result[name] = read_file(os.path.join(directory, name))


def list_directory_or_empty(directory: str) -> Iterable[str]:
    """List `directory`, or return [] if it is absent, as a sysfs class is without its module."""
    try:
        return sorted(os.listdir(directory))
    except FileNotFoundError:
        return []


def read_files(result: Message, spec: Message) -> None:
    paths = list(spec.get("paths", ()))
    for directory, pattern in spec.get("globs", ()):
        paths += sorted(glob.glob(os.path.join(glob.escape(directory), pattern)))[:100]
    for path in paths:
        result[path] = read_file(path, strip=False)


def read_directories(result: Message, spec: Message) -> None:
    """Read the files that match spec["patterns"] in each subdirectory of spec["root_folder"]."""
    for name in list_directory_or_empty(spec["root_folder"]):
        directory = os.path.join(spec["root_folder"], name)
        if os.path.isdir(directory):
            result[name] = {}
            for pattern in spec["patterns"]:
                matches = sorted(glob.glob(os.path.join(glob.escape(directory), pattern)))
                read_into(
                    result[name], directory, [os.path.relpath(path, directory) for path in matches]
                )
