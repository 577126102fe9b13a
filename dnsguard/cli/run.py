"""`dnsguard run`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from dnsguard.cli import options
from dnsguard.errors import InputError
from dnsguard.folders import default_state_folder


@click.command()
@click.option("--interface", multiple=True, metavar="IF", help="Capture here.")
@click.option("--follow", multiple=True, metavar="FILE", help="Follow this log.")
@click.option("--dnstap", multiple=True, metavar="ADDRESS", help="Listen at a path or HOST:PORT.")
@options.state
@click.option("--metrics", metavar="HOST:PORT", help="Where Prometheus scrapes.")
@options.config
def run(
    interface: tuple[str, ...],
    follow: tuple[str, ...],
    dnstap: tuple[str, ...],
    state: Path | None,
    metrics: str | None,
    config_file: Path | None,
) -> None:
    """Watch live traffic, and write events to standard output as JSON lines.

    Give any number of sources. With none, it captures on every interface.
    """
    from dnsguard.config import Config, load_config
    from dnsguard.daemon import Daemon
    from dnsguard.ingest.sources import check_sources
    from dnsguard.store.salvage import open_or_stand_in

    given: dict[str, Any] = {"metrics": metrics, "state": state and str(state)}
    given = {key: value for key, value in given.items() if value}
    if interface or follow or dnstap:  # These replace all the sources of the configuration.
        given |= {"interface": interface, "follow": follow, "dnstap": dnstap}

    def load() -> Config:
        try:
            return replace(load_config(config_file), **given)
        except ValueError as error:
            raise InputError(f"--{error}.") from None

    config = load()
    check_sources(config)
    with open_or_stand_in(config.state_folder or default_state_folder()) as store:
        Daemon(load, config, store).run()
