"""Real captures from public clusters. They are read in place, since most may not be copied."""

from pathlib import Path

import pytest
import yaml

CORPUS = Path(__file__).resolve().parents[2] / "shared" / "corpus"
ABSENT = "the corpus of public captures (../shared/corpus) is absent"
needs_corpus = pytest.mark.skipif(not CORPUS.is_dir(), reason=ABSENT)


def list_captures(directory, pattern="*"):
    """Return the parameters `path, expect` for each indexed file that matches the pattern."""
    if not CORPUS.is_dir():
        return [pytest.param(None, None, marks=needs_corpus, id="absent")]
    index = yaml.safe_load((CORPUS / directory / "index.yaml").read_bytes())
    found = [
        pytest.param(CORPUS / directory / entry["file"], entry["expect"], id=entry["file"])
        for entry in index
        if Path(entry["file"]).match(pattern)
    ]
    assert found, f"no capture in {directory} matches {pattern}"
    return found
