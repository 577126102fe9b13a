"""The `dnsguard forward` command, which sends a sensor's queries to a central detector."""

import logging
import signal
from dataclasses import replace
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
from dnsguard.errors import InputError

log = logging.getLogger(__name__)


@click.command()
@click.argument("names", metavar="[INPUT]...", nargs=-1)
@live_sources
@click.option("--to", "server", metavar="nats://HOST:PORT", help="The NATS server.")
@click.option("--sensor", metavar="NAME", help="What incidents call this sensor.")
@click.option("--spool", metavar="DIR", help="Where batches wait for the server.")
@nats_auth_options
@options.config
def forward(
    names: list[str],
    config_file: Path | None,
    **given: Any,
) -> None:
    """Send queries to a detector that runs with --from, through NATS JetStream.

    With INPUT, it exits once all are acknowledged. Otherwise its sources are those of `run`.
    """
    from dnsguard.config import Fleet, load_config

    config = with_options(load_config(config_file), take_sources(given, names))
    config = with_fleet(config, given)
    fleet, config = config.fleet, replace(config, fleet=Fleet())
    if not fleet.server or not fleet.sensor:
        raise InputError("Give --to nats://HOST:PORT and --sensor NAME.")

    from dnsguard.cli.reading import log_stats, with_progress
    from dnsguard.daemon.systemd import notify
    from dnsguard.fleet.forwarder import Forwarder
    from dnsguard.ingest.files.inputs import Inputs
    from dnsguard.ingest.live.feed import Feed
    from dnsguard.ingest.live.opening import check_sources, open_sources

    # Deduplication is left to the detector, which alone sees every sensor's copy of a query.
    if names:
        inputs = Inputs.from_config(names, config, keeps_duplicates=True)
        with Forwarder(fleet, fleet.sensor) as forwarder:
            forwarder.send_files(inputs, with_progress(inputs))
        log_stats(inputs)
        return
    check_sources(config)
    with Forwarder(fleet, fleet.sensor) as forwarder:
        feed = Feed(open_sources(config, forwarder.spool.positions()), keeps_duplicates=True)
        for stop in (signal.SIGTERM, signal.SIGINT):
            signal.signal(stop, lambda *_: feed.stop())
        forwarder.send_live(feed, notify)
    log.info("%s; %d lost.", feed.stats, feed.stats.lost)
