"""Selects the keys and certificates to offer, and authenticates without prompting."""

import functools
from collections.abc import Callable
from pathlib import Path

from paramiko import AuthenticationException, Message, PKey, Transport
from paramiko.pkey import PublicBlob

from pytest_fabric.backends.ssh import certificates
from pytest_fabric.backends.ssh.host_config import SshCredentials
from pytest_fabric.backends.ssh.key_agent import SshAgentClient
from pytest_fabric.backends.ssh.key_files import read_key_file, read_public_key
from pytest_fabric.rpc.transport import UnreachableError

Signer = Callable[[bytes, str], bytes | Message]
_NEXT_STEP = "Check `access.user` and `access.key`, or add the key to ssh-agent with `ssh-add`."


class _SigningKey(PKey):
    """A public key or certificate, with the function that signs for it."""

    def __init__(self, blob: bytes, sign: Signer) -> None:
        self.public_blob = PublicBlob(certificates.get_key_type(blob), blob)
        self._sign = sign

    def sign_ssh_data(self, data: bytes, algorithm: str | None = None) -> Message:
        signature = self._sign(data, algorithm or "")
        return signature if isinstance(signature, Message) else Message(signature)


class SshIdentities:
    """The keys of one `SshCredentials`, shared by all hosts that use it."""

    def __init__(self, credentials: SshCredentials, timeout: float) -> None:
        self._load_errors: list[str] = []
        agent_signers = self._list_agent_signers(credentials.agent, timeout)
        signers: dict[bytes, Signer] = {}
        explicit_keys = [credentials.key] if credentials.key else []
        files = list(dict.fromkeys([*explicit_keys, *credentials.identity_files]))
        public = {path: self._add_file(path, agent_signers, signers) for path in files}
        if credentials.key and public[credentials.key] is None and not credentials.key.exists():
            raise UnreachableError(
                f"{credentials.key} does not exist", "Correct `access.key`.", is_node_fault=False
            )
        configured = set(public.values())
        for blob, sign in agent_signers.items():
            if not credentials.identities_only or _extract_public_key(blob) in configured:
                signers.setdefault(blob, sign)
        for path in credentials.certificate_files or [Path(f"{f}-cert.pub") for f in files]:
            certificate = read_public_key(path)
            if certificate and (
                signer := (agent_signers | signers).get(_extract_public_key(certificate))
            ):
                signers.setdefault(certificate, signer)

        def rank_identity(blob: bytes) -> tuple[bool, ...]:
            """Return ssh's sort order, with `access.key` first, since MaxAuthTries is 6."""
            key = _extract_public_key(blob)
            is_explicit = any(key == public[path] for path in explicit_keys)
            return not is_explicit, key not in agent_signers, key not in configured, key == blob

        self._candidates = [
            _SigningKey(blob, signers[blob]) for blob in sorted(signers, key=rank_identity)
        ]
        self._last_accepted: _SigningKey | None = None
        if not self._candidates:
            raise self._create_error("there is no key to log in with")

    def log_in(self, transport: Transport, user: str) -> None:
        was_rejected = False
        for identity in sorted(
            self._candidates, key=lambda candidate: candidate is not self._last_accepted
        ):
            try:
                transport.auth_publickey(user, identity)
            except AuthenticationException:
                if not transport.is_active():  # sshd disconnected, for MaxAuthTries or an error.
                    if was_rejected:
                        break
                    raise
            if transport.is_authenticated():
                self._last_accepted = identity
                return
            was_rejected = True
        raise self._create_error(f"the login as {user} was refused")

    def _list_agent_signers(self, path: str | None, timeout: float) -> dict[bytes, Signer]:
        if path is None:
            return {}
        agent = SshAgentClient(path, timeout)
        try:
            return {key: functools.partial(agent.sign, key) for key in agent.list_keys()}
        except UnreachableError as error:
            self._load_errors.append(error.reason)
            return {}

    def _add_file(
        self, path: Path, agent_signers: dict[bytes, Signer], signers: dict[bytes, Signer]
    ) -> bytes | None:
        file = read_key_file(path)
        if file.private:
            signers[file.private.asbytes()] = file.private.sign_ssh_data
        elif file.public and file.public in agent_signers:
            signers[file.public] = agent_signers[file.public]
        elif file.error:
            self._load_errors.append(file.error)
        return file.public

    def _create_error(self, reason: str) -> UnreachableError:
        return UnreachableError(
            "; ".join([reason, *self._load_errors]), _NEXT_STEP, is_node_fault=False
        )


def _extract_public_key(blob: bytes) -> bytes:
    """Return the public key of a certificate, or `blob` itself if it is a plain key."""
    certificate = certificates.load_certificate(blob)
    return certificates.to_blob(certificate.public_key()) if certificate else blob
