"""Bash that restricts Open MPI's TCP to the interface that routes to the other nodes.

By default Open MPI tries every interface, and hangs on one that does not connect the nodes: a BMC
link, a container bridge or an isolated rail. The scripts do not need iproute2, which many images
lack. They change no parameter that the site has set.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from shlex import join, quote

_FALLBACK_EXCLUDE = "lo,docker0,virbr0,169.254.0.0/16"
_OOB_PARAMETERS = tuple(
    f"{prefix}_if_{mode}" for prefix in ("oob_tcp", "prte") for mode in ("include", "exclude")
)
_PARAMETER_FILE_OPTIONS = frozenset(("--tune", "-tune", "--am", "-am"))

# POSIX sh, since it also runs inside nccl.mpirun.wrapper. $1 is a regular expression for the
# parameter's prefix; $2 is an executable that belongs to, or is linked to, the Open MPI in use.
_PRINT_SITE_SETTINGS = r"""exec 2>/dev/null </dev/null
libraries=$(ldd "$2" | sed -n "s,.*libmpi\.so.* => \(/.*\)/.*,\1,p")
binaries=$(dirname "$(readlink -f "$2")")
prefix=$1; shift 2
{ env | sed "s/^[A-Z]*_MCA_//"
  env | sed -n "s/^[A-Z]*_MCA_mca_base_[a-z_]*file[a-z_]*=//p" | tr ,: "\n\n" | xargs -r cat
  for directory in ~/.openmpi ~/.prte /etc/openmpi* /etc/prte "$OPAL_SYSCONFDIR" \
    "$OPAL_PREFIX/etc" "$libraries/../etc" "$binaries/../etc"; do
    cat "$directory"/*mca-params*.conf
  done
  cat "$@"
} | grep -E "^[[:space:]]*(--?mca +)?${prefix}_if_(in|ex)clude"
"""

# Sets `peer_address` to the IPv4 address of the first host argument that is not this node's
# loopback, and `source_hex` and `peer_hex` to the route's endpoints as /proc/net has them.
# Connecting a UDP socket sends no packet; it only makes the kernel select the route.
_FIND_ROUTE = r"""find_route() {
  local host inode
  for host; do
    read -r peer_address _ < <(getent ahostsv4 "$host")
    [[ $peer_address == [1-9]* && $peer_address != 127.* ]] || continue
    { inode=$(readlink /proc/self/fd/3)
      IFS=" :" read -r _ source_hex _ peer_hex _ < <(
        grep -E "^ *[^ ]+( +[^ ]+){8} +${inode//[!0-9]} " /proc/net/udp)
    } 2>/dev/null 3<>"/dev/udp/$peer_address/9" && return
  done
  peer_address=; false
}"""

_FORMAT_ADDRESS = r"""format_address() {
  printf %d.%d.%d.%d "0x${1:6:2}" "0x${1:4:2}" "0x${1:2:2}" "0x${1:0:2}"
}"""

# mpirun forwards the parameter to its daemons, so one value must be valid on every node: the
# subnet if all SSH hosts in "$@" are on it, else the interface's name. It must match a single
# interface, because Open MPI 5 can crash on a second. Prints nothing if there is only one.
_PRINT_OOB_INTERFACE = r"""print_oob_interface() {
  local name destination gateway mask length longest=-1 selected subnet names=() host
  while read -r name destination gateway _ _ _ _ mask _; do
    [[ $name != Iface ]] || continue
    names+=("$name")
    (((16#$peer_hex & 16#$mask) == 16#$destination)) || continue
    length=0; for ((bits = 16#$mask; bits; bits &= bits - 1)); do ((++length)); done
    ((length != longest)) || subnet=
    ((length > longest)) || continue
    longest=$length selected=$name subnet=
    ((16#$gateway || !length)) || subnet=$destination subnet_mask=$mask
  done </proc/net/route
  printf '%s\n' "${names[@]}" | grep -qvxF "$selected" || return
  for host; do
    [[ $subnet ]] && find_ssh_route "$host" && (((16#$peer_hex & 16#$subnet_mask) == 16#$subnet)) ||
      { echo "$selected"; return; }
  done
  echo "$(format_address "$subnet")/$longest"
}"""

_FIND_SSH_ROUTE = r"""find_ssh_route() {
  find_route "$(${OMPI_MCA_plm_rsh_agent:-ssh} $ssh_args -G "$1" 2>/dev/null |
    sed -n "s/^hostname //p")" "$1"
}"""


def _render_site_query(prefix: str, executable: str, arguments: Sequence[str]) -> str:
    """Return a command that prints the site's own interface parameters starting with `prefix`."""
    parameter_files = [
        path
        for option, value in pairwise(arguments)
        if option in _PARAMETER_FILE_OPTIONS
        for path in value.split(",")
    ]
    query = f'sh -c "$site_query" sh {quote(prefix)} {executable} {join(parameter_files)}'
    return query.rstrip()


def render_definitions() -> list[str]:
    """Return the lines that must precede those of the other functions in this module."""
    return [f"site_query={quote(_PRINT_SITE_SETTINGS)}", _FIND_ROUTE, _FORMAT_ADDRESS]


def render_oob_selection(
    peer_names: Sequence[str], mpirun_path: str, mca: Mapping[str, str], arguments: Sequence[str]
) -> list[str]:
    """Return lines that restrict mpirun's daemons to the route to the SSH hosts `peer_names`.

    They also set `peer_address`. `mpirun_path` is a shell expression; `ssh_args` must be set.
    """
    lines = [_FIND_SSH_ROUTE, f"find_ssh_route {quote(peer_names[0])}"]
    if any(name in mca or name in arguments for name in _OOB_PARAMETERS):
        return lines
    site_query = _render_site_query("(oob_tcp|prte)", mpirun_path, arguments)
    return [
        *lines,
        _PRINT_OOB_INTERFACE,
        f"if [[ $peer_address ]] && ! {site_query} >/dev/null &&",
        f"  interface=$(print_oob_interface {join(peer_names)}) && [[ $interface ]]; then",
        '  export OMPI_MCA_oob_tcp_if_include="$interface" PRTE_MCA_prte_if_include="$interface"',
        "fi",
    ]


def render_btl_selection(
    program: str, wrapper: Sequence[str], arguments: Sequence[str] = (), *, is_single_node: bool
) -> str:
    """Return the function `select_btl_interface HOST...`, which each rank calls before it starts.

    The rank's own route to the first usable HOST selects the interface. Its address is given as a
    /31, because Open MPI computes an empty netmask for a /32, which matches every interface.
    """
    site_query = _render_site_query("btl_tcp", quote(program), arguments)
    selection = (
        "export OMPI_MCA_btl_tcp_if_include=lo"
        if is_single_node
        else f"""if find_route "$@"; then
    export OMPI_MCA_btl_tcp_if_include="$(format_address "$source_hex")/31"
  else
    export OMPI_MCA_btl_tcp_if_exclude={_FALLBACK_EXCLUDE}
  fi"""
    )
    return f"""select_btl_interface() {{
  [[ $({join(wrapper)}{" " * bool(wrapper)}{site_query} </dev/null) != *_if_??clude* ]] || return 0
  {selection}
}}"""


# The start of a rank's command line under mpirun. Without --norc, bash under sshd reads ~/.bashrc.
RANK_PREFIX = (
    'bash --norc -c "$(declare -p site_query; '
    "declare -f find_route format_address select_btl_interface)\"'"
    '; select_btl_interface "$1"; shift; exec "$@"\' rank "${peer_address:-127.0.0.1}"'
)
