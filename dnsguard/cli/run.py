"""`dnsguard run`."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from dnsguard.cli import options
from dnsguard.errors import InputError
from dnsguard.folders import default_state_folder


@click.command()
@click.option("--interface", metavar="IF", help="Where to capture. By default, everywhere.")
@options.state
@click.option("--metrics", metavar="HOST:PORT", help="Where Prometheus scrapes.")
@options.config
def run(
    interface: str | None, state: Path | None, metrics: str | None, config_file: Path | None
) -> None:
    """Watch live traffic, and write events to standard output as JSON lines."""
    from dnsguard.config import Config, load_config
    from dnsguard.daemon import Daemon
    from dnsguard.ingest.ring import check_interface
    from dnsguard.store import Store

    given: dict[str, Any] = {
        "interface": interface,
        "metrics": metrics,
        "state": state and str(state),
    }

    def load() -> Config:
        try:
            return replace(load_config(config_file), **{k: v for k, v in given.items() if v})
        except ValueError as error:
            raise InputError(f"--{error}.") from None

    config = load()
    check_interface(config.interface)
    with closing(Store(config.state_folder or default_state_folder(), writable=True)) as store:
        Daemon(load, config, store).run()
