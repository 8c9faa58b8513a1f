"""Truncates and corrupts text, as a dropped connection or a bad paste does."""

from hypothesis import settings
from hypothesis import strategies as st

deterministic = settings(derandomize=True, deadline=None, max_examples=100, database=None)

_RANDOM_TEXT = st.text(alphabet="<>/=\"'{}[]|:,.- \t\n\0é²09aZ", max_size=4)


def list_truncations(text):
    """Return every prefix of `text` that omits more than trailing whitespace."""
    return [text[:length] for length in range(len(text.rstrip()))]


@st.composite
def corrupted_text(draw, text):
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(text)))
        text = text[:start] + draw(_RANDOM_TEXT) + text[start + draw(st.integers(0, 6)) :]
    return text


def to_windows_text(text):
    return "\ufeff" + text.replace("\n", "\r\n") + "\r\n"
