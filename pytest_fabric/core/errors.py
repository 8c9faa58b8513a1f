"""The exceptions that end a run or a check without a pass or a failure."""

import difflib
from collections.abc import Iterable


class InputError(Exception):
    """An option, target or file is invalid. The user sees only the message."""


class Unknown(Exception):
    """The evidence is missing or inconclusive, so the check must not pass."""

    def __init__(self, reason: str, next_step: str = "") -> None:
        super().__init__(reason)
        self.reason = reason
        self.next_step = next_step


class NotApplicable(Exception):
    """The hardware lacks the feature that the check evaluates."""


def suggest_correction(word: str, choices: Iterable[str]) -> str:
    """Return a "Did you mean" sentence with the closest of `choices`, or ""."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean '{by_lower_case[close[0]]}'?" if close else ""
