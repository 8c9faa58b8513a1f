"""An ssh-agent client. Paramiko's client ignores IdentityAgent and has no timeout."""

import socket
import threading

from paramiko import Message
from paramiko.agent import (
    ALGORITHM_FLAG_MAP,
    SSH2_AGENT_IDENTITIES_ANSWER,
    SSH2_AGENT_SIGN_RESPONSE,
    cSSH2_AGENTC_REQUEST_IDENTITIES,
    cSSH2_AGENTC_SIGN_REQUEST,
)

from pytest_fabric.rpc.transport import UnreachableError


class SshAgentClient:
    def __init__(self, path: str, timeout: float) -> None:
        self._path, self._timeout = path, timeout
        self._semaphore = threading.Semaphore(32)  # ssh-agent's listen backlog is 128.

    def list_keys(self) -> list[bytes]:
        """Return the agent's public keys and certificates."""
        response = self._send_request(cSSH2_AGENTC_REQUEST_IDENTITIES, SSH2_AGENT_IDENTITIES_ANSWER)
        keys_and_comments = [response.get_binary() for _ in range(2 * response.get_int())]
        return keys_and_comments[::2]

    def sign(self, key: bytes, data: bytes, algorithm: str) -> bytes:
        request = Message()
        request.add_byte(cSSH2_AGENTC_SIGN_REQUEST)
        request.add_string(key)
        request.add_string(data)
        request.add_int(ALGORITHM_FLAG_MAP.get(algorithm, 0))
        return self._send_request(request.asbytes(), SSH2_AGENT_SIGN_RESPONSE).get_binary()

    def _send_request(self, request: bytes, expected_type: int) -> Message:
        if not self._semaphore.acquire(timeout=self._timeout):
            raise _create_agent_error("does not respond: timed out")
        try:
            with socket.socket(socket.AF_UNIX) as agent, agent.makefile("rb") as reader:
                agent.settimeout(self._timeout)
                agent.connect(self._path)
                agent.sendall(len(request).to_bytes(4, "big") + request)
                response = reader.read(int.from_bytes(reader.read(4), "big"))
        except OSError as error:
            raise _create_agent_error(f"does not respond: {error.strerror or error}") from error
        finally:
            self._semaphore.release()
        if response[:1] != bytes([expected_type]):
            raise _create_agent_error("refused the request")
        return Message(response[1:])


def _create_agent_error(reason: str) -> UnreachableError:
    return UnreachableError(
        f"ssh-agent {reason}", "Check it with `ssh-add -l`.", is_node_fault=False
    )
