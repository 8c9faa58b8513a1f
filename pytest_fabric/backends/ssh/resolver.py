"""Resolves a host and the `access` settings to an `SshHostConfig`, using `ssh -G`."""

import re
import subprocess
from dataclasses import replace
from pathlib import Path

from pytest_fabric.backends.ssh.host_config import (
    SshHostConfig,
    SshOptions,
    expand_tokens,
    get_local_tokens,
    get_option,
    parse_credentials,
    parse_host_key_config,
    parse_options,
)
from pytest_fabric.backends.ssh.sections import SshConfigSections
from pytest_fabric.backends.ssh.single_flight import SingleFlightCache
from pytest_fabric.config.schema import AccessConfig
from pytest_fabric.core.hosts import Host
from pytest_fabric.rpc.transport import UnreachableError

MAX_HOPS = 8
_HOP = re.compile(
    r"(?:ssh://)?(?:(?P<user>.+)@)?(?:\[(?P<bracketed>[^]]+)\]|(?P<plain>[^:]+))(?::(?P<port>\d+))?"
)
# Names are substituted into ProxyCommand and `Match exec`, which a shell runs.
_SAFE_NAME = re.compile(r"\w[\w.@:%+-]*|:[\w.:%]+")


class SshConfigResolver:
    def __init__(self, access: AccessConfig) -> None:
        self._access = access
        self._sections: SingleFlightCache[SshConfigSections] = SingleFlightCache()
        self._options: SingleFlightCache[SshOptions] = SingleFlightCache()

    def resolve(self, host: Host) -> SshHostConfig:
        user, port = host.user or self._access.user, host.port or self._access.port
        return self._resolve_address(host.address, user, port, self._access.jump, hop_count=0)

    def _resolve_address(
        self, address: str, user: str | None, port: int | None, chain: str | None, hop_count: int
    ) -> SshHostConfig:
        if not _SAFE_NAME.fullmatch(address):
            raise _create_config_error("the host name contains invalid characters")
        options = self._query_options(address, user, port)
        hostname = get_option(options, "hostname") or address
        user, port = user or options["user"][0], port or int(options["port"][0])
        tokens = get_local_tokens() | {"h": hostname, "n": address, "p": str(port), "r": user}
        tokens["k"] = get_option(options, "hostkeyalias") or address

        command = None if chain else get_option(options, "proxycommand")
        if command and "%r" in command and not _SAFE_NAME.fullmatch(user):
            raise _create_config_error(
                "the user name contains shell metacharacters, which ProxyCommand would execute"
            )
        chain = chain or expand_tokens(get_option(options, "proxyjump") or "none", tokens)
        host_key_config = parse_host_key_config(options, tokens)
        if self._access.known_hosts:
            host_key_config = replace(host_key_config, user_files=(self._access.known_hosts,))
        if self._access.host_keys == "accept-new":
            host_key_config = replace(host_key_config, accept_new=True)
        return SshHostConfig(
            hostname=hostname,
            port=port,
            user=user,
            host_keys=host_key_config,
            credentials=parse_credentials(options, tokens, self._access.key),
            proxy_command=command and expand_tokens(command, tokens),
            jump=None if chain == "none" else self._resolve_last_hop(chain, hop_count + 1),
        )

    def _resolve_last_hop(self, chain: str, hop_count: int) -> SshHostConfig:
        if hop_count > MAX_HOPS:
            raise _create_config_error(
                f"the jump hosts form a loop, or a chain of more than {MAX_HOPS}"
            )
        previous_hops, _, last = chain.rpartition(",")
        hop = _HOP.fullmatch(last.strip())
        port = int(hop["port"]) if hop and hop["port"] else None
        if hop is None or not (port is None or 0 < port < 2**16):
            raise _create_config_error(f"the jump host {last!r} is not [user@]host[:port]")
        return self._resolve_address(
            hop["bracketed"] or hop["plain"], hop["user"], port, previous_hops, hop_count
        )

    def _query_options(self, address: str, user: str | None, port: int | None) -> SshOptions:
        cache_key = self._sections.get(None, lambda: self._read_sections(address)).get_cache_key(
            address
        )
        if cache_key is not None:
            shared = self._options.get(
                cache_key, lambda: parse_options(self._run_ssh(address).stdout)
            )
            return {**shared, "hostname": [address]}
        flags = [*(["-l", user] if user else []), *(["-p", str(port)] if port else [])]
        return self._options.get(
            (address, user, port), lambda: parse_options(self._run_ssh(address, *flags).stdout)
        )

    def _read_sections(self, address: str) -> SshConfigSections:
        log = self._run_ssh(address, "-v").stderr
        files = re.findall(r"^debug1: Reading configuration data (.+)", log, re.MULTILINE)
        return SshConfigSections(map(Path, files))

    def _run_ssh(self, address: str, *flags: str) -> subprocess.CompletedProcess[str]:
        config = ["-F", str(self._access.ssh_config)] if self._access.ssh_config else []
        try:
            result = subprocess.run(
                ["ssh", "-G", *config, *flags, "--", address],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=self._access.connect_timeout,
                start_new_session=True,  # Without a terminal, `Match exec` cannot prompt.
            )
        except OSError as error:
            raise UnreachableError(
                f"cannot run ssh to read its configuration: {error.strerror}",
                "Install OpenSSH's client on this machine.",
                is_node_fault=False,
            ) from error
        except subprocess.TimeoutExpired as error:
            raise _create_config_error("`ssh -G` timed out reading the configuration") from error
        if result.returncode:
            messages = [
                line
                for line in result.stderr.splitlines()
                if not line.startswith(("debug", "OpenSSH_"))
            ]
            raise _create_config_error(f"invalid ssh configuration: {' '.join(messages[-2:])}")
        return result


def _create_config_error(reason: str) -> UnreachableError:
    return UnreachableError(reason, "Correct the target or your ssh_config.", is_node_fault=False)
