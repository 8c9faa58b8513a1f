"""Parses and validates OpenSSH host and user certificates."""

import base64
import time

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    PublicFormat,
    SSHCertificate,
    SSHCertificateType,
    SSHCertPublicKeyTypes,
    load_ssh_public_identity,
)
from paramiko import Message

from pytest_fabric.backends.ssh.patterns import matches_pattern

SUFFIX = "-cert-v01@openssh.com"


def get_key_type(blob: bytes) -> str:
    return Message(blob).get_string().decode(errors="replace")


def to_public_line(blob: bytes) -> bytes:
    """Return a key or certificate in the format of a `.pub` file."""
    return get_key_type(blob).encode() + b" " + base64.b64encode(blob)


def to_blob(key: SSHCertPublicKeyTypes) -> bytes:
    return base64.b64decode(key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).split()[1])


def load_certificate(blob: bytes) -> SSHCertificate | None:
    try:
        identity = load_ssh_public_identity(to_public_line(blob))
    except (ValueError, UnsupportedAlgorithm):
        return None
    return identity if isinstance(identity, SSHCertificate) else None


def validate_host_certificate(certificate: SSHCertificate, hostname: str) -> str | None:
    """Return why `certificate` is invalid for `hostname`, or None. Its signer is not checked."""
    try:
        certificate.verify_cert_signature()
    except InvalidSignature:
        return "has an invalid signature"
    if certificate.type is not SSHCertificateType.HOST or certificate.critical_options:
        return "is not a plain host certificate"
    if not certificate.valid_after <= time.time() < certificate.valid_before:
        return "has expired or is not valid yet"
    names = [name.decode(errors="replace") for name in certificate.valid_principals]
    if names and not any(matches_pattern(hostname, name) for name in names):
        return "is for another name"
    return None
