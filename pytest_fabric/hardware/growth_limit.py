"""A limit on the rate at which an error counter may grow."""

from dataclasses import dataclass

from pytest_fabric.core.findings import HEALTH

_MINUTE_SECONDS, _HOUR_SECONDS = 60, 3600


@dataclass(frozen=True)
class GrowthLimit:
    """At most `count` errors per `window_seconds`. A shorter run counts as one window."""

    count: int
    window_seconds: int = _HOUR_SECONDS
    source: str = HEALTH

    @classmethod
    def from_rate(cls, errors_per_second: int) -> "GrowthLimit":
        """Return a limit of `errors_per_second`, averaged over at least one minute."""
        return cls(errors_per_second * _MINUTE_SECONDS, _MINUTE_SECONDS)

    def compute_maximum(self, elapsed_seconds: float) -> int:
        return int(self.count * max(1, elapsed_seconds / self.window_seconds))


NO_GROWTH = GrowthLimit(0)
