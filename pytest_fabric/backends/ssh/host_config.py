"""Parses the output of `ssh -G` into the connection settings of one host."""

import os
import pwd
import re
import socket
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

SshOptions = Mapping[str, list[str]]


@dataclass(frozen=True)
class HostKeyConfig:
    """The settings for verifying the host key."""

    alias: str | None
    user_files: tuple[Path, ...]  # New keys are appended to the first file.
    global_files: tuple[Path, ...]
    revoked_file: Path | None
    accept_new: bool
    hash_names: bool


@dataclass(frozen=True)
class SshCredentials:
    """The settings for user authentication."""

    key: Path | None  # access.key: tried first, and it must exist.
    identity_files: tuple[Path, ...]
    certificate_files: tuple[Path, ...]
    agent: str | None
    identities_only: bool


@dataclass(frozen=True)
class SshHostConfig:
    hostname: str
    port: int
    user: str
    host_keys: HostKeyConfig
    credentials: SshCredentials
    proxy_command: str | None
    jump: "SshHostConfig | None"


def parse_options(dump: str) -> SshOptions:
    """Return the values of each keyword in `dump`. An unset or `none` keyword has no values."""
    options: dict[str, list[str]] = defaultdict(list)
    for line in dump.splitlines():
        keyword, _, value = line.partition(" ")
        if value != "none" or keyword in ("hostname", "user", "identityagent"):
            options[keyword].append(value)
    return options


def get_option(options: SshOptions, keyword: str) -> str | None:
    return next(iter(options.get(keyword, ())), None)


def get_local_tokens() -> dict[str, str]:
    """Return the `%` tokens that are the same for every host."""
    account = pwd.getpwuid(os.getuid())  # ssh uses the passwd entry, not $HOME.
    user, home = account.pw_name, account.pw_dir
    name = socket.gethostname()
    short_name = name.partition(".")[0]
    return {"%": "%", "u": user, "d": home, "i": str(os.getuid()), "l": name, "L": short_name}


def expand_tokens(text: str, tokens: Mapping[str, str]) -> str:
    return re.sub("%(.)", lambda token: tokens.get(token[1], token[0]), text)


def expand_path(text: str, tokens: Mapping[str, str]) -> Path:
    text = expand_tokens(re.sub("^~(?=/)", "%d", text), tokens)
    return Path(os.path.expanduser(os.path.expandvars(text)))


def parse_host_key_config(options: SshOptions, tokens: Mapping[str, str]) -> HostKeyConfig:
    def get_paths(keyword: str) -> tuple[Path, ...]:
        # ssh prints the list unquoted, so a space ends a path only where another one begins.
        paths = re.split(" (?=[/~])", get_option(options, keyword) or "")
        return tuple(expand_path(path, tokens) for path in paths if path)

    return HostKeyConfig(
        alias=get_option(options, "hostkeyalias"),
        user_files=get_paths("userknownhostsfile"),
        global_files=get_paths("globalknownhostsfile"),
        revoked_file=next(iter(get_paths("revokedhostkeys")), None),
        accept_new=get_option(options, "stricthostkeychecking")
        in ("accept-new", "false", "no", "off"),
        hash_names=get_option(options, "hashknownhosts") == "yes",
    )


def parse_credentials(
    options: SshOptions, tokens: Mapping[str, str], key: Path | None
) -> SshCredentials:
    def get_paths(keyword: str) -> tuple[Path, ...]:
        return tuple(expand_path(path, tokens) for path in options.get(keyword, ()))

    return SshCredentials(
        key=key,
        identity_files=get_paths("identityfile"),
        certificate_files=get_paths("certificatefile"),
        agent=_resolve_agent_socket(
            get_option(options, "identityagent") or "SSH_AUTH_SOCK", tokens
        ),
        identities_only=get_option(options, "identitiesonly") == "yes",
    )


def _resolve_agent_socket(setting: str, tokens: Mapping[str, str]) -> str | None:
    if setting == "none":
        return None
    if re.fullmatch(r"SSH_AUTH_SOCK|\$\w+", setting):
        return os.environ.get(setting.removeprefix("$")) or None
    return str(expand_path(setting, tokens))
