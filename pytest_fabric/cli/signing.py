"""The `sign` and `verify` commands."""

import re
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from pytest_fabric.config.text_file import read_text
from pytest_fabric.core.errors import InputError
from pytest_fabric.core.units import format_count
from pytest_fabric.evidence.manifest import MANIFEST, list_mismatches, make_manifest, read_manifest
from pytest_fabric.evidence.metadata import METADATA_FILE, RunMetadata, read_stored
from pytest_fabric.evidence.run_directory import translate_read_errors
from pytest_fabric.evidence.stored_report import DAMAGED, StoredReport, read_report
from pytest_fabric.reporting.signatures import (
    check_signature,
    get_signature_name,
    list_signatures,
    make_signature,
)
from pytest_fabric.reporting.text import sanitize_line

_SIGNER = re.compile(r"\S.*?\s(ssh-|ecdsa-|sk-)\S+\s+AAAA")


def _print_lines(*lines: str) -> None:
    print("\n".join(map(sanitize_line, lines)))


def _list_signing_blockers(directory: Path, report: StoredReport) -> Iterator[str]:
    if report.simulated or read_stored(RunMetadata, directory, METADATA_FILE).simulated:
        yield "the run is simulated"
    if report.partial or report.verdict == "partial":
        yield "the run is partial: only a part of the target was evaluated"
    if report.shared_hardware:
        yield "the target sets shared_hardware, so its nodes may be one machine"
    if report.has_modified_evidence(directory):
        yield DAMAGED


def sign_run(options: Namespace) -> int:
    directory, name = Path(options.run), get_signature_name(options.signer)
    report = read_report(directory)
    with translate_read_errors(directory):
        problems = list(_list_signing_blockers(directory, report))
        manifest = read_manifest(directory)
        if manifest is not None:
            problems += list_mismatches(directory, manifest)
        elif list_signatures(directory):
            problems.append(f"missing: {MANIFEST}")
        if options.signer in list_signatures(directory).values():
            problems.append(f"{options.signer} has already signed; to sign again, remove {name}")
        if problems:
            _print_lines(*problems, f"{directory} cannot be signed.")
            return 1
        manifest = manifest or make_manifest(directory)
    signature = make_signature(manifest, Path(options.key).expanduser())
    try:
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / MANIFEST).write_bytes(manifest)
        (directory / name).write_bytes(signature)
    except OSError as error:
        raise InputError(f"cannot write the signature to {directory}: {error.strerror}") from None
    _print_lines(
        report.headline, *report.list_caveats(), f"Signed by {options.signer}: {directory / name}"
    )
    return 0


def _read_allowed_signers(path: Path) -> str:
    """Read and validate the file, because ssh-keygen silently ignores a malformed line."""
    lines = [line.strip() for line in read_text(path).splitlines()]
    for number, line in enumerate(lines, start=1):
        if line and not line.startswith("#") and not _SIGNER.match(line):
            raise InputError(
                f"{path}:{number}: expected a name followed by a public key, as in "
                "'buyer@example.com ssh-ed25519 AAAA...'"
            )
    if not any(map(_SIGNER.match, lines)):
        raise InputError(f"{path} lists no signer")
    return "\n".join([*lines, ""])


def verify_run(options: Namespace) -> int:
    directory = Path(options.run)
    allowed_signers = _read_allowed_signers(Path(options.signers).expanduser())
    if not directory.is_dir():
        raise InputError(f"there is no directory {directory}")
    try:
        problems = list(_list_verification_errors(directory, allowed_signers, options.signed_by))
    except (OSError, RecursionError, InputError) as error:
        problems = [str(error)]
    if problems:
        _print_lines(*problems, f"{directory} does NOT verify.")
        return 1
    report = read_report(directory)
    count = format_count(len(set(list_signatures(directory).values())), "signature")
    _print_lines(report.headline, *report.list_caveats())
    _print_lines(f"{directory} is verified: {count}, and no file has changed.")
    return 0


def _list_verification_errors(
    directory: Path, allowed_signers: str, required: list[str]
) -> Iterator[str]:
    manifest, signers = read_manifest(directory), list_signatures(directory)
    if not signers:
        yield "the run has no signature"
    yield from (f"{signer} has not signed" for signer in required if signer not in signers.values())
    if manifest is None:
        yield f"missing: {MANIFEST}"
        return
    for name, signer in signers.items():
        is_valid, detail = check_signature(directory, name, signer, manifest, allowed_signers)
        if is_valid:
            _print_lines(f"good signature by {signer}, with {detail}")
        else:
            yield f"bad signature by {signer}, {name}: {detail}"
    yield from list_mismatches(directory, manifest) or _list_signing_blockers(
        directory, read_report(directory)
    )
