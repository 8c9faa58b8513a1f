import sys
from contextlib import closing

import pytest

from pytest_fabric.backends.ssh import switch_interval
from pytest_fabric.backends.ssh.switch_interval import SwitchIntervalOverride
from pytest_fabric.backends.ssh.transport import SshTransport
from pytest_fabric.config.schema import AccessConfig
from pytest_fabric.core.hosts import Host
from tests.backends.ssh.helpers import capture_connect_error


def test_largest_override_applies_until_the_last_is_restored():
    original = sys.getswitchinterval()
    large, small = SwitchIntervalOverride(), SwitchIntervalOverride()
    large.scale_to(1000)
    small.scale_to(200)
    assert sys.getswitchinterval() == pytest.approx(0.1)
    large.restore()
    large.scale_to(1000)
    assert sys.getswitchinterval() == pytest.approx(0.02)
    small.restore()
    assert sys.getswitchinterval() == original


def test_closing_the_transport_restores_the_interval(monkeypatch):
    monkeypatch.setattr(switch_interval, "_SECONDS_PER_THREAD", 0.05)
    original = sys.getswitchinterval()
    with closing(SshTransport(AccessConfig())) as transport:
        error = capture_connect_error(transport, Host("node", "invalid name"))
        assert "invalid characters" in error.reason
        assert sys.getswitchinterval() == pytest.approx(0.05)
    assert sys.getswitchinterval() == original
