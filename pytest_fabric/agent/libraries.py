"""Finds NVIDIA's libraries in configured paths, staged files, system directories and wheels."""

import ctypes
import glob
import os
import shutil
import sys
from typing import Iterator, List, Optional, Sequence, Tuple

from pytest_fabric.agent.protocol import STAGING_DIRECTORY_VARIABLE, NodeOperationError

# Newest first. cuBLAS is numbered after the CUDA that it needs.
_VERSIONS = {"cuda": (1,), "nccl": (2,), "cublas": (13, 12, 11)}
_DEPENDENCIES = {"cublas": ("cublasLt",)}
_TOOLKITS = ("/usr/local/cuda*/lib64", "/usr/local/nvidia/lib64", "/opt/nccl/build/lib")
_PYTHON_PREFIXES = ("~/.local", "/usr/local", "/usr", "/opt/*", "/opt/*/.venv")


class LibraryNotFoundError(NodeOperationError):
    """No usable library was found. The message gives the reason."""


def load_library(
    name: str, library_paths: Sequence[str] = (), cuda_major: Optional[int] = None
) -> Tuple[ctypes.CDLL, str]:
    """Return the library and its path. `library_paths` are the target's files and directories.

    If a configured or staged library fails to load, there is no fallback to another.
    """
    versions = [v for v in _VERSIONS[name] if cuda_major is None or v <= cuda_major]
    files = [f"lib{name}.so.{version}" for version in versions]
    configured = list(_search_paths([*library_paths, *_list_staged_directories()], files))
    load_errors = []
    for path in configured[:1] or _search_default_paths(files):
        try:
            return _open_library(name, path), _resolve_loaded_path(path)
        except OSError as error:
            if os.path.isabs(path) or not str(error).startswith(path):
                load_errors.append(f"{path} cannot be loaded: {error}")
    expected_files = " or ".join(files) or f"lib{name} for CUDA {cuda_major}"
    searched = ", ".join([*library_paths, "the system directories"])
    raise LibraryNotFoundError(
        load_errors[0] if load_errors else f"{expected_files} is not in {searched} or a pip wheel"
    )


def _open_library(name: str, path: str) -> ctypes.CDLL:
    for dependency in _DEPENDENCIES.get(name, ()):  # ld.so does not search the library's directory.
        directory, file = os.path.split(path)
        sibling_path = os.path.join(directory, file.replace(name, dependency))
        if directory and os.path.exists(sibling_path):
            ctypes.CDLL(sibling_path)
    return ctypes.CDLL(path)


def _resolve_loaded_path(path: str) -> str:
    if os.path.isabs(path):
        return path
    with open("/proc/self/maps", errors="replace") as maps:
        mapped = [line.split(None, 5)[-1].strip() for line in maps]
    stem = path.rpartition(".")[0]
    return next(
        (mapped_path for mapped_path in mapped if os.path.basename(mapped_path).startswith(stem)),
        path,
    )


def _search_paths(library_paths: Sequence[str], files: List[str]) -> Iterator[str]:
    """Yield each path whose name starts with one of `files`, such as libnccl.so.2.28.3."""
    for library_path in library_paths:
        for file in files:
            if os.path.isfile(library_path) and os.path.basename(library_path).startswith(file):
                yield library_path
            for directory in (
                library_path,
                os.path.join(library_path, "lib"),
                os.path.join(library_path, "lib64"),
            ):
                yield from sorted(glob.glob(os.path.join(glob.escape(directory), file + "*")))


def _list_staged_directories() -> List[str]:
    return (
        [directory for directory, _, _ in os.walk(os.environ[STAGING_DIRECTORY_VARIABLE])]
        if STAGING_DIRECTORY_VARIABLE in os.environ
        else []
    )


def _search_default_paths(files: List[str]) -> Iterator[str]:
    yield from files
    # The agent starts without `site`, so sys.path has no site-packages directory.
    programs = filter(None, (sys.executable, shutil.which("python3"), shutil.which("python")))
    prefixes = [glob.escape(os.path.dirname(os.path.dirname(program))) for program in programs]
    prefixes += map(os.path.expanduser, _PYTHON_PREFIXES)
    wheels = [f"{prefix}/lib*/python3*/*-packages/nvidia/*/lib" for prefix in prefixes]
    for pattern in (*_TOOLKITS, *wheels):
        yield from _search_paths(sorted(glob.glob(pattern), reverse=True), files)
