"""Wrong input ends pytest with a message, no traceback and status 4."""

from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from pytest_fabric.core.errors import InputError
from pytest_fabric.reporting.text import sanitize_lines


@contextmanager
def as_usage_error() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise pytest.UsageError(sanitize_lines(str(error))) from None
