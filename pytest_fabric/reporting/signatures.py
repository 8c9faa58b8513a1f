"""OpenSSH signatures of a run's manifest, one file for each signer."""

import re
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import quote, unquote

from pytest_fabric.core.errors import InputError
from pytest_fabric.evidence.manifest import MANIFEST, SIGNATURES
from pytest_fabric.evidence.run_directory import resolve_file

NAMESPACE = "pytest-fabric"  # Makes a signature for another purpose invalid for a run.
_MAX_SIGNATURE_BYTES = 1 << 16


def get_signature_name(signer: str) -> str:
    if not re.fullmatch(r"\w[\w .@+'-]{0,59}(?<! )", signer):
        raise InputError(
            f"--as {signer!a}: give the name that the allowed-signers file has for the key, "
            "such as buyer@example.com, in at most 60 letters, digits, spaces and .@+'-_"
        )
    return f"{SIGNATURES}/{quote(signer, safe='@+')}.sig"


def list_signatures(run_directory: Path) -> dict[str, str]:
    """Return the signer by signature path. Different paths can decode to the same signer."""
    directory = run_directory / SIGNATURES
    paths = [] if directory.is_symlink() else sorted(directory.glob("*.sig"))
    return {f"{SIGNATURES}/{path.name}": unquote(path.stem) for path in paths}


def _run_ssh_keygen(*arguments: str | Path, data: bytes | None = None) -> tuple[bool, str]:
    try:
        completed = subprocess.run(
            ["ssh-keygen", "-Y", *arguments], input=data, capture_output=True
        )
    except FileNotFoundError:
        raise InputError("signatures need ssh-keygen, of OpenSSH 8.2 or later") from None
    stream = completed.stderr if completed.returncode else completed.stdout
    output = stream.decode(errors="replace")
    return completed.returncode == 0, " ".join(output.strip().splitlines()[-1:])


def make_signature(manifest: bytes, key: Path) -> bytes:
    with tempfile.TemporaryDirectory() as temporary_directory:
        # Pass the manifest as a file, because ssh-keygen may read a passphrase from stdin.
        copy = Path(temporary_directory, MANIFEST)
        copy.write_bytes(manifest)
        signed, output = _run_ssh_keygen("sign", "-n", NAMESPACE, "-f", key, copy)
        if not signed:
            raise InputError(f"cannot sign with {key}: {output}")
        return copy.with_suffix(".sig").read_bytes()


def check_signature(
    run_directory: Path, name: str, signer: str, manifest: bytes, allowed_signers: str
) -> tuple[bool, str]:
    """Return (True, key fingerprint) for a valid signature, and otherwise (False, reason)."""
    if not signer.isprintable():
        return False, "the file name is not a valid signer name"
    try:
        with resolve_file(run_directory, name).open("rb") as file:
            content = file.read(_MAX_SIGNATURE_BYTES)
    except OSError:
        return False, "it is not a regular file"
    with tempfile.TemporaryDirectory() as temporary_directory:
        signature = Path(temporary_directory, "signature")
        signers = Path(temporary_directory, "allowed")
        signature.write_bytes(content)
        signers.write_text(allowed_signers, encoding="utf-8")
        common_arguments = ("-n", NAMESPACE, "-s", signature)
        is_valid, output = _run_ssh_keygen(
            "verify", *common_arguments, "-f", signers, "-I", signer, data=manifest
        )
        if is_valid:
            return True, output.rpartition(" with ")[2]
        if not _run_ssh_keygen("check-novalidate", *common_arguments, data=manifest)[0]:
            return False, f"it does not match this {MANIFEST}"
        is_known, owner = _run_ssh_keygen("find-principals", "-s", signature, "-f", signers)
        if is_known and owner != signer:
            return False, f"the signers file has its key for {owner}"
        return False, "the signers file does not allow its key"
