"""Installs a fake libcuda and cuBLAS, in the directory of the fake NVML."""

import subprocess
import tempfile
from functools import cache
from pathlib import Path

LIBRARIES = ("libcuda.so.1", "libcublas.so.13")


@cache
def _build_library():
    with tempfile.TemporaryDirectory() as directory:
        library, source = Path(directory) / "cuda.so", Path(__file__).with_name("cuda.c")
        subprocess.run(
            ["gcc", "-O2", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True
        )
        return library.read_bytes()


def install_cuda(root, libraries=LIBRARIES):
    """Install `libraries`. Each other one becomes an empty file, which masks the system's."""
    (root / "lib/fake_cuda.so").unlink(missing_ok=True)
    (root / "lib/fake_cuda.so").write_bytes(_build_library())
    for name in LIBRARIES:
        path = root / "lib" / name
        path.unlink(missing_ok=True)
        if name in libraries:
            path.symlink_to("fake_cuda.so")  # One file, so that both share one clock.
        else:
            path.touch()
