"""Packs the agent's sources into one line of text, which is sent over stdin."""

import ast
import base64
import threading
import zlib
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from pytest_fabric import agent
from pytest_fabric.core.internal_errors import log_internal_error
from pytest_fabric.core.threads import start_thread

_BUILD_LOCK = threading.Lock()


def split_pynvml(source: str) -> tuple[str, dict[str, str]]:
    """Return `source` without its nvml* functions, and the source of each function by name.

    A node compiles a function at its first call, since compiling all of them is slow.
    """
    lines = source.split("\n")
    functions: dict[str, str] = {}
    for statement in reversed(ast.parse(source).body):
        if isinstance(statement, ast.FunctionDef) and statement.name.startswith("nvml"):
            decorators = statement.decorator_list
            first_line = decorators[0].lineno if decorators else statement.lineno
            span = slice(first_line - 1, statement.end_lineno)
            # If a name is defined twice, the last definition applies.
            functions.setdefault(statement.name, "\n".join(lines[span]))
            del lines[span]
    return "\n".join(lines), functions


def prefetch_payload() -> None:
    """Build the payload in the background, while the first connections are being opened."""
    start_thread(get_payload, log_internal_error)


def get_payload() -> bytes:
    with _BUILD_LOCK:  # Without it, each of the first connections would build its own.
        return _build_payload()


@cache
def _build_payload() -> bytes:
    pynvml = find_spec("pynvml")
    assert pynvml is not None
    directory = Path(agent.__file__).parent
    files = {f"{agent.__name__}.{path.stem}": path for path in sorted(directory.glob("[a-z]*.py"))}
    files["pynvml"] = Path(str(pynvml.origin))
    sources = {name: path.read_text(encoding="utf-8") for name, path in files.items()}
    loader = sources.pop(f"{agent.__name__}.loader")
    sources.update({"pytest_fabric": "", agent.__name__: ""})
    sources["pynvml"], functions = split_pynvml(sources["pynvml"])
    program = f"{loader}\nstart({sources!a}, {{'pynvml': {functions!a}}}, payload)\n"
    # A login script may consume lines of stdin, so blank lines come first.
    return b"\n" * 8 + base64.b64encode(zlib.compress(program.encode())) + b"\n"
