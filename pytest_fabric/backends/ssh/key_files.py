"""Reads a private key file, and its public key even if the file is encrypted."""

import base64
import contextlib
import io
from dataclasses import dataclass
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from paramiko import ECDSAKey, Ed25519Key, Message, PKey, RSAKey

_OPENSSH_HEADER = b"-----BEGIN OPENSSH PRIVATE KEY-----"


@dataclass(frozen=True)
class KeyFile:
    public: bytes | None
    private: PKey | None
    error: str = ""  # Why there is no private key; empty if there is no file.


def read_key_file(path: Path) -> KeyFile:
    public = read_public_key(path) or read_public_key(Path(f"{path}.pub"))
    try:
        content = path.read_bytes()
        public = _extract_public_key(content) or public
        private = _load_private_key(content)
    except FileNotFoundError:
        return KeyFile(public, None)
    except OSError as error:
        return KeyFile(public, None, f"{path} cannot be read: {error.strerror}")
    except (TypeError, ValueError, UnsupportedAlgorithm) as error:
        if "password" in str(error).lower():
            return KeyFile(public, None, f"{path} is encrypted and not in ssh-agent")
        return KeyFile(public, None, f"{path} is not an RSA, ECDSA or Ed25519 private key")
    return KeyFile(private.asbytes(), private)


def read_public_key(path: Path) -> bytes | None:
    """Return the key or certificate in the `.pub` file at `path`, or None."""
    with contextlib.suppress(OSError, ValueError):
        key_type, encoded, *_ = path.read_text("utf-8-sig").split()
        if key_type.encode() in (blob := base64.b64decode(encoded)):
            return blob
    return None


def _extract_public_key(content: bytes) -> bytes | None:
    if _OPENSSH_HEADER not in content:
        return None
    body = base64.b64decode(content.partition(_OPENSSH_HEADER)[2].partition(b"-----")[0])
    fields = Message(body.removeprefix(b"openssh-key-v1\0"))
    for _ in ("cipher", "key derivation", "its options"):
        fields.get_binary()
    fields.get_int()  # The number of keys, always 1.
    return fields.get_binary()


def _load_private_key(content: bytes) -> PKey:
    """Load a private key, also from PKCS #8, which some clouds issue and paramiko rejects."""
    if _OPENSSH_HEADER in content:
        key: object = serialization.load_ssh_private_key(content, None)
    else:
        key = serialization.load_pem_private_key(content, None)
    if isinstance(key, rsa.RSAPrivateKey):
        return RSAKey(key=key)
    if isinstance(key, ec.EllipticCurvePrivateKey):
        return ECDSAKey(vals=(key, key.public_key()))
    if isinstance(key, ed25519.Ed25519PrivateKey):
        text = key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.OpenSSH,
            serialization.NoEncryption(),
        )
        return Ed25519Key(file_obj=io.StringIO(text.decode()))
    raise UnsupportedAlgorithm(type(key).__name__)
