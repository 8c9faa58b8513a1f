"""Raises RLIMIT_NOFILE: with a connection to each node, the default of 1,024 is too low."""

import resource
from contextlib import suppress

# Two descriptors for each of 4,096 nodes behind a ProxyCommand, doubled as a margin.
_REQUIRED_FILE_COUNT = 16384


def raise_open_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = (
        _REQUIRED_FILE_COUNT if hard == resource.RLIM_INFINITY else min(_REQUIRED_FILE_COUNT, hard)
    )
    if 0 <= soft < limit:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
