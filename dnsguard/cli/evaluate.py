"""`dnsguard evaluate`."""

import json
import logging
from pathlib import Path

import click

from dnsguard.cli import options
from dnsguard.errors import InputError

log = logging.getLogger(__name__)


@click.command()
@options.inputs
@options.plot("evaluation.png")
@options.as_json
@options.config
def evaluate(names: list[str], plot: Path, as_json: bool, config_file: Path | None) -> None:
    """Set attackers on dnsguard and its rivals, in your own traffic.

    It learns on the earlier three quarters of a day or more, and tests on the rest. It works on
    files and sends nothing.
    """
    from dnsguard.cli.reading import with_progress
    from dnsguard.config import load_config
    from dnsguard.evaluate import report
    from dnsguard.evaluate.comparison import MAX_QUERIES, compare
    from dnsguard.ingest.inputs import Inputs
    from dnsguard.records import Batch

    options.check_plotting(plot, "sklearn")
    config = load_config(config_file)
    inputs, batches = Inputs(names, config.ports), []
    for batch in with_progress(inputs):
        if inputs.tally.used > MAX_QUERIES:
            raise InputError(f"evaluate takes at most {MAX_QUERIES:,} queries. Give it fewer days.")
        batches.append(batch)
    log.info("%s.", inputs.tally)
    traffic = Batch.join(batches).by_time()
    batches.clear()
    comparison = compare(traffic, config)
    if as_json:
        print(json.dumps(report.as_json(comparison)))
    else:
        report.print_tables(comparison)
    report.save_plot(comparison, plot)
    log.info("The plot is in %s.", plot)
