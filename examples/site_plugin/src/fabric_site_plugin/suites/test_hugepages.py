"""The check that evaluates the reading of the `hugepages` collector."""

from pytest_fabric.cluster import Findings, Node


def test_enabled(node: Node, findings: Findings) -> None:
    """Transparent huge pages are enabled."""
    if (mode := node.read("hugepages")) == "never":
        findings.add(
            "transparent huge pages (THP) are disabled",
            found=mode,
            expected="always or madvise",
            next_step="Boot with transparent_hugepage=madvise.",
            code="thp-disabled",
        )
