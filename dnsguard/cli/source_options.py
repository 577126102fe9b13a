"""Defines the options for live sources and a fleet, which `run`, `forward` and `check` share."""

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
    """Add the --interface, --follow and --dnstap options to a command."""
    for name, (value, about) in reversed(_SOURCES.items()):
        command = click.option(f"--{name}", multiple=True, metavar=value, help=about)(command)
    return command


def take_sources(given: dict[str, Any], names: list[str] | None = None) -> dict[str, Any]:
    """Remove the live-source options from `given`, and return them as configuration overrides.

    If any source is given, all three settings are overridden, and otherwise none is. Giving both a
    live source and input files (`names`) raises InputError.
    """
    sources = {name: given.pop(name) for name in _SOURCES}
    if names and any(sources.values()):
        raise InputError("Give files or live sources, not both.")
    return sources if any(sources.values()) else {}


def with_options(config: "Config", given: dict[str, Any]) -> "Config":
    """Return the configuration with the given options applied. A bad value raises InputError."""
    try:
        return replace(config, **given)
    except ValueError as error:
        raise InputError(f"--{error}.") from None


log = logging.getLogger(__name__)

_ACCESS_OPTIONS = {
    "--credentials": "For NATS: a .creds file, a seed, USER:PASSWORD or a token.",
    "--tls-ca": "Who signed the NATS server's certificate.",
    "--tls-cert": "A certificate to show to it.",
    "--tls-key": "That certificate's key.",
}


def nats_auth_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options for NATS credentials and TLS to a command."""
    for name, about in reversed(_ACCESS_OPTIONS.items()):
        command = click.option(name, metavar="FILE", help=about)(command)
    return command


def with_fleet(config: "Config", given: dict[str, Any]) -> "Config":
    """Return the configuration with the given fleet options applied, ignoring any that is None.

    Raise InputError for a bad value, or if a server is set and the `fleet` extra is missing.
    """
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
