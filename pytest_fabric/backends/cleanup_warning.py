"""Warns on stderr of a resource that was not released, since the report may already be final."""

import sys

from pytest_fabric.config.target import Target


def warn_cleanup_failed(target: Target, reason: str, consequence: str, command: str) -> None:
    warning = f"{reason.rstrip('.')}. {consequence}: run `{command}`."
    print(f"\npytest-fabric: {target.redact(warning)}", file=sys.stderr)
