"""Text matching and formatting for the host checks."""

import re


def contains_words(text: str, words: str) -> bool:
    """Return whether `text` contains `words` as whole words: "9.10" does not contain "9.1"."""
    normalized = " ".join(re.sub(r"\((?:R|TM)\)", "", text).split())
    return any(
        re.search(rf"(?<![\w.]){re.escape(words)}(?!\w)", candidate, re.I)
        for candidate in (text, normalized)
    )


def to_kebab_case(text: str) -> str:
    """Convert `text` to a part of a finding's code.

    >>> to_kebab_case("iommu=pt")
    'iommu-pt'
    """
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")
