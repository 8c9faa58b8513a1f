"""Helpers for both the loopback servers and the namespace hosts."""

import os
import shutil
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_GENERATORS = {
    "ed25519": ed25519.Ed25519PrivateKey.generate,
    "ecdsa": lambda: ec.generate_private_key(ec.SECP256R1()),
    "rsa": lambda: rsa.generate_private_key(65537, 2048),
}


def find_program(name):
    return shutil.which(name, path=f"{SYSTEM_PATH}:{os.environ.get('PATH', '')}")


def describe_missing_programs(*names):
    """Return a skip reason that lists the missing programs, or None."""
    missing = [name for name in names if not find_program(name)]
    return f"needs {', '.join(missing)}" if missing else None


def write(path, text, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


def make_key(path, key_type="ed25519"):
    """Write a key pair, and return the public key in OpenSSH format."""
    key = _GENERATORS[key_type]()
    private = key.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.OpenSSH,
        serialization.NoEncryption(),
    )
    public = key.public_key().public_bytes(
        serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
    )
    write(path, private.decode(), 0o600)
    write(Path(f"{path}.pub"), f"{public.decode()}\n")
    return public.decode()


def wait_until(condition, description, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_seconds} s for {description}")
        time.sleep(0.01)


@contextmanager
def block_on_fifo(path):
    """Create a FIFO that blocks readers until exit; yield a predicate for a blocked reader."""
    os.mkfifo(path)
    writers = []

    def is_waiting():
        with suppress(OSError):  # No reader yet.
            writers.append(os.open(path, os.O_WRONLY | os.O_NONBLOCK))
        return writers

    try:
        yield is_waiting
    finally:
        path.unlink()
        for writer in writers:
            os.close(writer)
