"""The paths of the shipped suites and targets."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
# They are inside the package in a wheel, and beside it in a checkout.
_HOME = _PACKAGE if (_PACKAGE / "suites").is_dir() else _PACKAGE.parent

SUITES = _HOME / "suites"
TARGETS = _HOME / "targets"
