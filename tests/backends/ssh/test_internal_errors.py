"""An exception in our own code during a login is not reported as a fault of sshd."""

import pytest

from pytest_fabric.backends.ssh.identities import SshIdentities
from tests.backends.ssh.helpers import can_connect

pytestmark = pytest.mark.server


def test_internal_error_during_login_is_raised(connect, node, monkeypatch):
    monkeypatch.setattr(SshIdentities, "log_in", None)
    with pytest.raises(TypeError, match="not callable"):
        can_connect(connect(), node.host)
