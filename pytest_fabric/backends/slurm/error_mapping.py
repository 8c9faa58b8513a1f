"""Maps Slurm's error messages to the target keys that cause them."""

import re
from shlex import join

from pytest_fabric.backends.slurm import srun
from pytest_fabric.backends.slurm.login_node import LoginNode
from pytest_fabric.core.errors import Unknown

# The first match wins, since "account or account/partition combination" matches two patterns.
_PATTERN_BY_KEY = {
    "container.image": r"error: pyxis",
    "container": r"option .--container",
    "account": r"invalid account",
    "qos": r"invalid qos",
    "reservation": r"reservation",
    "time_limit": r"time ?limit|MaxWall",
    "partition": r"partition",
    "gres": r"generic resource|\bgres\b",
    "cpus_per_task": r"more processors",
    "mpi": r"\bmpi/|MPI type|mpi plugin",
}
_MAX_SUMMARY_LENGTH = 600


def summarize_stderr(message: str) -> str:
    """Return the tail of `message`, or the head of a pyxis error, which states the cause first."""
    text = " ".join(message.split())
    _, marker, cause = text.partition("error: pyxis")
    return (marker + cause)[:_MAX_SUMMARY_LENGTH] if marker else text[-_MAX_SUMMARY_LENGTH:]


def parse_launch_failures(message: str) -> dict[str, str]:
    """Return the error of each node whose slurmd did not start a task, which aborts the step."""
    return dict(re.findall(r"Task launch for \S+ failed on node (\S+): (.*)", message))


def find_target_key(message: str) -> str | None:
    return next(
        (key for key, pattern in _PATTERN_BY_KEY.items() if re.search(pattern, message, re.I)), None
    )


def choose_next_step(message: str, default: str) -> str:
    key = find_target_key(message)
    return f"Check slurm.{key}." if key else default


def validate_job_options(login: LoginNode) -> None:
    """Raise InputError for an option that Slurm rejects. The checks report all other errors."""
    target = login.target
    if message := _run_test_submission(login):
        if key := find_target_key(message):
            raise target.document.make_error(("slurm", key), f"Slurm rejected it: {message}")
        return
    for group in target.groups:
        expectation = group.expectations.get("slurm.gres")
        for entry in expectation.value.split(",") if expectation else ():
            message = _run_test_submission(login, f"--gres={entry.rpartition(':')[0]}:1")
            if re.search(r"generic resource|configuration is not available", message):
                raise group.document.make_error(
                    ("slurm", "gres"), f"for {entry}, Slurm rejected it: {message}"
                )


def _run_test_submission(login: LoginNode, *options: str) -> str:
    command = [
        "sbatch",
        "--test-only",
        *srun.build_job_options(login.settings),
        *options,
        "--wrap=true",
    ]
    try:
        result = login.run_to_completion(join(command))
    except Unknown:
        return ""
    return result.complaint if result.status else ""
