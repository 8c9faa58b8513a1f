"""The `cabling` section of a target."""

from pathlib import Path

from pytest_fabric.config.fields import Count, Gbps, Seconds, Section


class CablingConfig(Section):
    plan: Path | None = None
    """A CSV file with one cable per row: `from`, `from port`, `to`, `to port`."""
    rails_per_leaf: Count = 1
    """The maximum number of rails on one leaf switch."""
    switch_rate: Gbps | None = None
    """The minimum rate of inter-switch links, in Gb/s. Default: `expect.rdma.rate`."""
    timeout: Seconds = 120
    """The timeout of `ibnetdiscover` on one subnet."""
