"""Verifies host keys by OpenSSH's rules."""

import os
import subprocess
import threading
from collections.abc import Sequence
from pathlib import Path

from paramiko import MissingHostKeyPolicy, PKey, SSHClient

from pytest_fabric.backends.ssh import certificates
from pytest_fabric.backends.ssh.host_config import SshHostConfig
from pytest_fabric.backends.ssh.known_hosts import KnownHosts, KnownHostsEntry
from pytest_fabric.backends.ssh.single_flight import SingleFlightCache
from pytest_fabric.rpc.transport import UnreachableError


class KnownHostsCache:
    """Caches the known_hosts files of a run, so that each is read once."""

    def __init__(self) -> None:
        self.write_lock = threading.Lock()
        self._files: SingleFlightCache[KnownHosts] = SingleFlightCache()

    def get(self, path: Path) -> KnownHosts:
        try:
            return self._files.get(path, lambda: KnownHosts(path))
        except OSError as error:
            raise _create_host_key_error(
                f"cannot read {path}: {error.strerror}", "Make it readable."
            ) from error


class HostKeyPolicy(MissingHostKeyPolicy):
    """Verifies every host key. Paramiko is given no known keys, so it always calls this policy."""

    def __init__(self, host_config: SshHostConfig, files: KnownHostsCache, timeout: float) -> None:
        self._config, self._files, self._timeout = host_config.host_keys, files, timeout
        self._bare_name = self._name = (host_config.host_keys.alias or host_config.hostname).lower()
        if host_config.port != 22 and not host_config.host_keys.alias:
            self._name = f"[{self._bare_name}]:{host_config.port}"
        exact_entries = self._find_entries(self._name)
        self._has_exact_entry = any(not entry.marker for entry in exact_entries)
        # Without an entry for the port, ssh falls back to the entry without a port.
        falls_back = self._name != self._bare_name and not self._has_exact_entry
        self._entries = (
            exact_entries + self._find_entries(self._bare_name) if falls_back else exact_entries
        )

    def sort_algorithms(self, algorithms: Sequence[str]) -> list[str]:
        """Sort `algorithms` so that the host presents a key that known_hosts can verify."""
        has_authority = bool(self._get_keys("@cert-authority"))
        known = {entry.key_type for entry in self._entries if not entry.marker}

        def rank_algorithm(algorithm: str) -> int:
            if algorithm.endswith(certificates.SUFFIX):
                return 0 if has_authority else 3
            return 1 if ("ssh-rsa" if algorithm.startswith("rsa-") else algorithm) in known else 2

        return sorted(algorithms, key=rank_algorithm)

    def missing_host_key(self, client: SSHClient, hostname: str, key: PKey) -> None:
        key_blob = key.asbytes()
        presented_blob = key.public_blob.key_blob if key.public_blob else key_blob
        certificate = certificates.load_certificate(presented_blob) if key.public_blob else None
        signer = certificate and certificates.to_blob(certificate.signature_key())
        if {key_blob, signer} & self._get_keys("@revoked") or self._is_on_revocation_list(
            presented_blob, key_blob
        ):
            raise _create_host_key_error(
                "the host key is revoked", "Install a new host key on the host."
            )
        detail = ""
        if certificate and signer in self._get_keys("@cert-authority"):
            certificate_error = certificates.validate_host_certificate(certificate, self._bare_name)
            if certificate_error is None:
                return
            detail = f", and its certificate {certificate_error}"
        if key_blob in self._get_keys(""):
            return
        if self._has_exact_entry:
            raise _create_key_changed_error()
        if not self._config.accept_new:
            raise _create_host_key_error(
                f"the host key is not recorded yet{detail}",
                "Set `access.host_keys: accept-new` to record new keys on first contact.",
            )
        self._record_key(KnownHostsEntry("", certificates.get_key_type(key_blob), key_blob))

    def _find_entries(self, name: str) -> list[KnownHostsEntry]:
        paths = self._config.user_files + self._config.global_files
        return [entry for path in paths for entry in self._files.get(path).find(name)]

    def _get_keys(self, marker: str) -> set[bytes]:
        return {entry.key for entry in self._entries if entry.marker == marker}

    def _record_key(self, entry: KnownHostsEntry) -> None:
        path = next(iter(self._config.user_files), Path(os.devnull))
        file = self._files.get(path)
        with self._files.write_lock:
            # A concurrent connection to the same host may already have recorded a key.
            recorded = {other.key for other in file.find(self._name) if not other.marker}
            if recorded and entry.key not in recorded:
                raise _create_key_changed_error()
            try:
                if not recorded:
                    file.add(self._name, entry, hashed=self._config.hash_names)
            except OSError as error:
                raise _create_host_key_error(
                    f"cannot record the host key in {path}: {error.strerror}",
                    "Set `access.known_hosts` to a file that you can write.",
                ) from error

    def _is_on_revocation_list(self, presented_blob: bytes, key_blob: bytes) -> bool:
        path = self._config.revoked_file
        if path is None:
            return False
        try:
            content = path.read_bytes()
            if not content.startswith(b"SSHKRL\n"):
                certificate = certificates.load_certificate(presented_blob)
                signers = [certificates.to_blob(certificate.signature_key())] if certificate else []
                return any(
                    certificates.to_public_line(key) in content for key in (key_blob, *signers)
                )
            query = ["ssh-keygen", "-Q", "-f", str(path), "/dev/stdin"]
            line = certificates.to_public_line(presented_blob)
            result = subprocess.run(query, input=line, capture_output=True, timeout=self._timeout)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise _create_host_key_error(
                f"cannot read RevokedHostKeys {path}", "Make it readable."
            ) from error
        return result.returncode != 0


def _create_key_changed_error() -> UnreachableError:
    return _create_host_key_error(
        "the host key differs from the recorded one",
        "If the host was reinstalled, remove its old key with `ssh-keygen -R`. "
        "If not, another machine has its address.",
    )


def _create_host_key_error(reason: str, next_step: str) -> UnreachableError:
    return UnreachableError(reason, next_step, is_node_fault=False)
