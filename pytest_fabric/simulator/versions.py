"""Selects a version that satisfies an expected range."""

import re
from functools import cache

from pytest_fabric.config.versions import VersionRange


@cache
def select_version(expected: VersionRange | None, *defaults: str) -> str:
    """Return the first of `defaults` in `expected`, or else a version near one of its bounds."""
    if expected is None:
        return defaults[0]
    bounds = re.findall(r"\d+(?:[.-][\dA-Fa-f]+)*", expected.text)
    majors = [int(re.split("[.-]", bound)[0]) for bound in bounds]
    adjacent = [f"{max(0, major + step)}.1" for step in (-1, 1) for major in majors]
    prefix = re.sub(r"\.[*x]$", "", expected.text)
    candidates = (
        (*bounds, *(f"{bound}.1" for bound in bounds), *adjacent) if expected.bounds else (prefix,)
    )
    return next(
        (version for version in (*defaults, *candidates) if version in expected), defaults[0]
    )
