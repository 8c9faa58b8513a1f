"""Locates a program on a node, in the environment that its ranks will have."""

from shlex import join

from pytest_fabric.backends.jobs import ProgramSpec
from pytest_fabric.backends.mpi.mpirun import render_prelude
from pytest_fabric.config.group import Group
from pytest_fabric.core.errors import Unknown

_LOOKUP_SCRIPT = (
    'for name; do program=$(command -v "$name") && [ -x "$program" ] && break; program=; done; '
    '[ -n "$program" ] || exit 0; echo "$program"; ldd "$program" 2>&1 | grep "not found"; :'
)


def render_program_lookup(group: Group, program: ProgramSpec) -> str:
    """Return a script that prints the path of `program`, then its missing shared libraries."""
    wrapper = group.nccl.mpirun.wrapper
    command = join([*wrapper, "sh", "-c", _LOOKUP_SCRIPT, "sh", *program.candidates])
    return "\n".join([*render_prelude(group, dict(group.nccl.env)), command])


def parse_program_path(output: str, program: ProgramSpec) -> str:
    """Return the path in the `output` of the lookup script. Raise Unknown if it cannot run."""
    path, *missing_libraries = output.strip().splitlines() or [""]
    if not path:
        raise Unknown(program.not_found_reason, program.not_found_next_step)
    if missing_libraries:
        names = ", ".join(sorted({line.split()[0] for line in missing_libraries}))
        next_step = "Install them, or add their directory to LD_LIBRARY_PATH in nccl.env."
        raise Unknown(f"{path} lacks the libraries {names}", next_step)
    return path
