"""Formats the YAML documents that backends submit to a scheduler or print in a dry run."""

from typing import Any

import yaml


class _LiteralBlockDumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def dump_yaml(*documents: dict[str, Any]) -> str:
    """Serialize `documents` in key order, with multi-line strings as literal blocks."""
    return yaml.dump_all(documents, Dumper=_LiteralBlockDumper, sort_keys=False, width=1 << 16)
