"""The `dnsguard run` command, which starts the daemon."""

from pathlib import Path
from typing import Any

import click

from dnsguard.cli import options
from dnsguard.cli.source_options import (
    live_sources,
    nats_auth_options,
    take_sources,
    with_fleet,
    with_options,
)
from dnsguard.core.paths import default_state_folder
from dnsguard.errors import InputError


@click.command()
@live_sources
@click.option("--from", "server", metavar="nats://HOST:PORT", help="Take a fleet's queries.")
@nats_auth_options
@options.state
@click.option("--seed", type=int, metavar="N", help="For tests: draws that anyone can guess.")
@click.option("--metrics", metavar="HOST:PORT", help="Where Prometheus scrapes.")
@options.config
def run(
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
    from dnsguard.daemon.daemon import Daemon
    from dnsguard.ingest.live.opening import check_sources
    from dnsguard.store.recovery import open_with_fallback

    given = take_sources(fleet)
    if given or fleet["server"]:  # Sources on the command line replace all configured sources.
        fleet["server"] = fleet["server"] or ""
        given = {"interface": None, "follow": None, "dnstap": None} | given
    given |= {key: str(value) for key, value in (("metrics", metrics), ("state", state)) if value}

    def load() -> Config:
        return with_fleet(with_options(load_config(config_file), given), fleet)

    config = load()
    if config.fleet.server and (config.interface or config.follow or config.dnstap):
        raise InputError("A fleet must be the only source. Run `dnsguard forward` for the others.")
    check_sources(config)
    with open_with_fallback(config.state_folder or default_state_folder()) as store:
        Daemon(load, config, store, seed).run()
