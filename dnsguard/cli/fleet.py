"""The options that `forward` and `run` share for reaching NATS."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from dnsguard.cli.options import need_extra
from dnsguard.errors import InputError

if TYPE_CHECKING:
    from dnsguard.config import Config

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
