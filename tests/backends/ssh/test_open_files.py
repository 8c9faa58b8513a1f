import subprocess

import pytest

from tests.lab.common import write
from tests.running import build_environment, build_pytest_command, write_target

pytestmark = pytest.mark.server


def test_low_file_limit_is_reported_before_connecting(servers, configure, tmp_path):
    sentinel = write(tmp_path / "called", "")
    configure(f"ProxyCommand rm '{sentinel}'")
    write_target(tmp_path, nodes="gpu[1-128]", access={"ssh_config": servers.ssh_config})
    command = build_pytest_command(tmp_path / "run", "--target=site")
    limited = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", *command]
    result = subprocess.run(
        limited, cwd=tmp_path, env=build_environment(), capture_output=True, text=True
    )
    assert result.returncode == 4, result.stdout
    assert "128 nodes need" in result.stderr
    assert "its limit is 256" in result.stderr
    assert sentinel.exists()
