import pytest

from pytest_fabric.simulator import cluster as simulated
from tests.running import write_target


@pytest.fixture
def run_cabling_checks(simulate, tmp_path, monkeypatch):
    """Run the cabling checks on simulated nodes. `discover(node, device)` fakes ibnetdiscover."""

    def run(*arguments, discover=None, cabling=None, **keys):
        def simulate_discovery(machine, spec, _):
            return {"ibnetdiscover": discover(machine.name, spec["device"])}

        if discover:
            monkeypatch.setitem(simulated._READERS, "cabling.discover", simulate_discovery)
        write_target(tmp_path, cabling=cabling or {}, **{"extends": "crusoe-a100", **keys})
        return simulate("site", "-m", "cabling", *arguments)

    return run
