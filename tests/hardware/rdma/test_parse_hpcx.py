from contextlib import suppress

import pytest
from hypothesis import given

from pytest_fabric.core.errors import Unknown
from pytest_fabric.hardware.rdma.parse_hpcx import (
    HpcxVersion,
    parse_hpcx_version,
    parse_mpirun_version,
    parse_ucx_version,
)
from tests.corpus import list_captures
from tests.text_mutation import corrupted_text, deterministic, to_windows_text

VERSION = """\
HPC-X v2.19
ompi-0a1b2c3 gitclone (0a1b2c3)
ucx-4d5e6f7  1.17.0 (4d5e6f7)
Linux: ubuntu22.04
CUDA: V12.2.91
"""
UCX = """\
# Library version: 1.17.0
# Library path: /opt/hpcx/ucx/lib/libucs.so.0
# Configured with: --enable-mt --with-cuda=/usr/local/cuda
"""


def test_version_file_is_parsed():
    assert parse_hpcx_version(to_windows_text(VERSION)) == HpcxVersion(
        "2.19", {"ompi": None, "ucx": "1.17.0"}, "12.2.91"
    )


@pytest.mark.parametrize(
    ("text", "version"),
    [
        ("mpirun (Open MPI) 4.1.7a1\n\nReport bugs", "4.1.7a1"),
        ("mpiexec (OpenRTE) 4.1.5rc2", "4.1.5rc2"),
        ("A warning first\nmpirun (Open MPI) 5.0.3", "5.0.3"),
    ],
)
def test_mpirun_version_is_parsed(text, version):
    assert parse_mpirun_version(text) == version


def test_ucx_version_is_parsed():
    assert parse_ucx_version(UCX) == "1.17.0"
    old_format = "# UCT version=1.10.1 revision 6a5856e\n# configured with: --without-cuda"
    assert parse_ucx_version(old_format) == "1.10.1"


@pytest.mark.parametrize("parse", [parse_hpcx_version, parse_mpirun_version, parse_ucx_version])
@pytest.mark.parametrize(
    "text", ["", "HYDRA build details:", "HPC-X v2", "mpirun (Open MPI) 4.1", UCX[:40]]
)
def test_other_text_is_unknown(parse, text):
    with pytest.raises(Unknown, match="expected"):
        parse(text)


@deterministic
@given(corrupted_text(VERSION), corrupted_text(UCX))
def test_corrupted_text_is_unknown_or_contains_parsed_version(version, ucx):
    with suppress(Unknown):
        assert parse_hpcx_version(version).version in version
    with suppress(Unknown):
        assert parse_ucx_version(ucx) in ucx


@pytest.mark.parametrize(("path", "expect"), list_captures("hpcx", "VERSION-*"))
def test_public_version_files(path, expect):
    hpcx = parse_hpcx_version(path.read_text())
    facts = {"kind": "hpcx_version", "hpcx": hpcx.version, **hpcx.components, **vars(hpcx)}
    expected = {key: expect[key] for key in expect.keys() - {"linux", "ofed"}}
    assert {key: facts[key] for key in expected} == expected


@pytest.mark.parametrize(("path", "expect"), list_captures("hpcx", "ucx_info-*"))
def test_public_ucx_info(path, expect):
    assert parse_ucx_version(path.read_text()) == expect["ucx"]


@pytest.mark.parametrize(("path", "expect"), list_captures("hpcx", "mpirun-*"))
def test_public_mpirun_versions(path, expect):
    assert parse_mpirun_version(path.read_text()) == expect["ompi"]
