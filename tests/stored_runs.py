"""Extracts the run directories that release 0.1.0 wrote."""

import tarfile
from pathlib import Path

from tests.running import FinishedRun

FORMAT_1 = Path(__file__).parent / "data/format1"
RUN_NAMES = sorted(path.name.removesuffix(".tar.xz") for path in FORMAT_1.glob("*.tar.xz"))


def extract_run(name, parent_directory):
    with tarfile.open(FORMAT_1 / f"{name}.tar.xz") as archive:
        archive.extractall(parent_directory, filter="data")
    return FinishedRun(0, "", parent_directory / name)
