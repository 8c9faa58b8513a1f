"""Restricts a target inside a run directory, which is untrusted, to plain data."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pytest_fabric.config.document import read_yaml
from pytest_fabric.config.layers import locate_target
from pytest_fabric.core.errors import InputError
from pytest_fabric.evidence.metadata import METADATA_FILE
from pytest_fabric.evidence.run_directory import resolve_file, translate_read_errors

_VARIABLE = re.compile(r"(?<!\$)\$\{")
_OTHER_FILES = {("nodes", "inventory"), ("nodes", "hostfile"), ("mig", "file"), ("cabling", "plan")}


def validate_stored_target(name: str, opened: Path, *, connects: bool) -> None:
    """Validate the target `name` if it is in a run directory, such as the `opened` one."""
    link_not_followed = Path(name).parent.resolve() / Path(name).name
    for path in filter(Path.is_file, (link_not_followed, locate_target(name))):
        if directory := _find_run_directory(path, opened.resolve()):
            if connects:  # Its `access` could name any program, and its secrets are redacted.
                raise InputError(
                    f"{name} is inside a run directory, so it can be used only for a replay"
                )
            _require_plain_data(path, directory)


def _find_run_directory(path: Path, opened: Path) -> Path | None:
    if path.is_relative_to(opened):
        return opened
    return (
        path.parent
        if path.name == "target.yaml" and (path.parent / METADATA_FILE).exists()
        else None
    )


def _require_plain_data(path: Path, directory: Path) -> None:
    with translate_read_errors(directory):
        document = read_yaml(resolve_file(directory, str(path.relative_to(directory))))
    for keys, text in _iterate_scalars(document.data, ()):
        if keys[:1] in (("extends",), ("suites",)) or _is_external_reference(
            keys, text, path.parent
        ):
            message = "a target inside a run directory cannot refer to code, variables or files"
            raise document.make_error(keys, message)


def _is_external_reference(keys: tuple[Any, ...], text: str, directory: Path) -> bool:
    if _VARIABLE.search(text):
        return True
    if keys[-2:] not in _OTHER_FILES:
        return False
    path = directory / os.path.expanduser(text)
    is_own = (path.is_file() or not path.exists()) and path.resolve().is_relative_to(directory)
    return keys[-1] == "inventory" or not is_own


def _iterate_scalars(value: Any, keys: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], str]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _iterate_scalars(item, (*keys, key))
    else:
        yield keys, str(value)
