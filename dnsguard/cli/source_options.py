"""The options that name live sources and a fleet, which `run`, `forward` and `check` share."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from dnsguard.cli.options import need_extra
from dnsguard.errors import InputError

if TYPE_CHECKING:
    from dnsguard.config import Config

_SOURCES = {
    "interface": ("IF", "Capture here."),
    "follow": ("FILE", "Follow this log."),
    "dnstap": ("ADDRESS", "Listen at a path or HOST:PORT."),
}


def live_sources(command: Callable[..., None]) -> Callable[..., None]:
    for name, (value, about) in reversed(_SOURCES.items()):
        command = click.option(f"--{name}", multiple=True, metavar=value, help=about)(command)
    return command


def take_sources(given: dict[str, Any], names: list[str] | None = None) -> dict[str, Any]:
    """Remove them from a command's options. If any is given, all replace the configuration's."""
    sources = {name: given.pop(name) for name in _SOURCES}
    if names and any(sources.values()):
        raise InputError("Give files or live sources, not both.")
    return sources if any(sources.values()) else {}


def with_options(config: "Config", given: dict[str, Any]) -> "Config":
    try:
        return replace(config, **given)
    except ValueError as error:
        raise InputError(f"--{error}.") from None


log = logging.getLogger(__name__)

_FILES = {
    "--credentials": "For NATS: a .creds file, a seed, USER:PASSWORD or a token.",
    "--tls-ca": "Who signed the NATS server's certificate.",
    "--tls-cert": "A certificate to show to it.",
    "--tls-key": "That certificate's key.",
}


def access_options(command: Callable[..., None]) -> Callable[..., None]:
    for name, about in reversed(_FILES.items()):
        command = click.option(name, metavar="FILE", help=about)(command)
    return command


def with_fleet(config: "Config", given: dict[str, Any]) -> "Config":
    given = {key: value for key, value in given.items() if value is not None}
    try:
        fleet = replace(config.fleet, **given)
    except ValueError as error:
        raise InputError(f"Bad option: {error}.") from None
    if fleet.server:
        need_extra("fleet", "nats")
    if "@" in given.get("server", ""):
        log.warning("Other users can read a process's arguments. Prefer --credentials FILE.")
    return replace(config, fleet=fleet)
