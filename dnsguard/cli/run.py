"""`dnsguard run`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from dnsguard.cli import options
from dnsguard.cli.fleet import access_options, with_fleet
from dnsguard.errors import InputError
from dnsguard.folders import default_state_folder


def live_sources(command: Callable[..., None]) -> Callable[..., None]:
    for name, value, about in (
        ("--dnstap", "ADDRESS", "Listen at a path or HOST:PORT."),
        ("--follow", "FILE", "Follow this log."),
        ("--interface", "IF", "Capture here."),
    ):
        command = click.option(name, multiple=True, metavar=value, help=about)(command)
    return command


@click.command()
@live_sources
@click.option("--from", "server", metavar="nats://HOST:PORT", help="Take a fleet's queries.")
@access_options
@options.state
@click.option("--seed", type=int, metavar="N", help="For tests: draws that anyone can guess.")
@click.option("--metrics", metavar="HOST:PORT", help="Where Prometheus scrapes.")
@options.config
def run(
    interface: tuple[str, ...],
    follow: tuple[str, ...],
    dnstap: tuple[str, ...],
    state: Path | None,
    metrics: str | None,
    seed: int | None,
    config_file: Path | None,
    **fleet: Any,
) -> None:
    """Watch live traffic, and write events to standard output as JSON lines.

    Give any number of sources, or a fleet. With none, it captures on every interface.
    """
    from dnsguard.config import Config, load_config
    from dnsguard.daemon import Daemon
    from dnsguard.ingest.sources import check_sources
    from dnsguard.store.salvage import open_or_stand_in

    given: dict[str, Any] = {"metrics": metrics, "state": state and str(state)}
    given = {key: value for key, value in given.items() if value}
    if interface or follow or dnstap or fleet["server"]:  # These replace the configuration's.
        fleet["server"] = fleet["server"] or ""
        given |= {"interface": interface, "follow": follow, "dnstap": dnstap}

    def load() -> Config:
        try:
            return with_fleet(replace(load_config(config_file), **given), fleet)
        except ValueError as error:
            raise InputError(f"--{error}.") from None

    config = load()
    if config.fleet.server and (config.interface or config.follow or config.dnstap):
        raise InputError("A fleet must be the only source. Run `dnsguard forward` for the others.")
    check_sources(config)
    with open_or_stand_in(config.state_folder or default_state_folder()) as store:
        Daemon(load, config, store, seed).run()
