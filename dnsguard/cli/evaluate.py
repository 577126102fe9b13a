"""The `dnsguard evaluate` command, which simulates attacks in the user's recorded traffic."""

import json
import logging
from dataclasses import asdict, replace
from pathlib import Path

import click

from dnsguard.cli import options
from dnsguard.errors import InputError

log = logging.getLogger(__name__)


@click.command()
@options.inputs
@options.plot("evaluation.png")
@click.option("--poisoning", is_flag=True, help="Attack the learning, over synthetic days.")
@click.option("--ablation", is_flag=True, help="The same, with each defence changed in turn.")
@click.option(
    "--days", type=click.IntRange(max=90), default=30, show_default=True, help="Of poisoning."
)
@options.as_json
@options.config
def evaluate(
    names: list[str],
    plot: Path,
    poisoning: bool,
    ablation: bool,
    days: int,
    as_json: bool,
    config_file: Path | None,
) -> None:
    """Set attackers and malware on dnsguard and other detectors, in your own traffic.

    It learns on the earlier three quarters of a day or more, and tests on the rest. It works on
    files and sends nothing.
    """
    from dnsguard.cli.reading import with_progress
    from dnsguard.config import load_config
    from dnsguard.core.batch import Batch
    from dnsguard.evaluate import report
    from dnsguard.evaluate.comparison import MAX_QUERIES, compare
    from dnsguard.evaluate.poisoning.ablation import print_results, run_ablation
    from dnsguard.ingest.files.inputs import Inputs

    options.check_plotting(plot, "sklearn")
    # The attackers are looked up by their real addresses, and no output names a client.
    config = replace(load_config(config_file), pseudonyms=False)
    if config.incidents_per_day is None or config.baseline_multiple is None or config.draw != "day":
        raise InputError("evaluate needs a budget, baselines and daily draws. Leave out --config.")
    inputs, batches = Inputs.from_config(names, config), []
    for batch in with_progress(inputs):
        if inputs.stats.used > MAX_QUERIES:
            raise InputError(f"evaluate takes at most {MAX_QUERIES:,} queries. Give it fewer days.")
        batches.append(batch)
    log.info("%s.", inputs.stats)
    traffic = Batch.join(batches).sorted_by_time()
    batches.clear()
    if poisoning or ablation:
        results = run_ablation(traffic, config, days, ablation)
        if as_json:
            for result in results:
                print(json.dumps(asdict(result)), flush=True)
        else:
            print_results(list(results))
        return
    comparison = compare(traffic, config)
    if as_json:
        print(json.dumps(report.as_json(comparison)))
    else:
        report.print_tables(comparison)
    report.save_plot(comparison, plot)
    log.info("The plot is in %s. To attack the learning too, add --poisoning.", plot)
