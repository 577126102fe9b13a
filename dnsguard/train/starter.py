"""The starter: the model of a new install, which knows popularity and nothing of the site.

`python -m dnsguard.train.starter LOGS...` solves the game on any clean traffic, as if no key in it
had a history, and writes the shipped file. The file holds nets and numbers, and no name.

A tier is a domain's class of popularity: unlisted, top million, top 10,000 or reverse zone. A key's
room is the most bytes that an attacker can expect to move through it undetected in one window of a
view.
"""

import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import click
import numpy as np

from dnsguard.config import Config, load_config
from dnsguard.core.batch import Batch
from dnsguard.core.keys import KEY_KINDS, KeyKind
from dnsguard.core.tiers import TIERS, TOP_10K
from dnsguard.core.times import DAY_SECONDS
from dnsguard.core.windows import BURST, FEATURES
from dnsguard.errors import InputError
from dnsguard.features.qname import tiers_of
from dnsguard.ingest.files.inputs import Inputs
from dnsguard.model.model import STARTER_PATH, Model, Rule
from dnsguard.model.views import DEFAULT_VIEWS, View
from dnsguard.pipeline import Pipeline
from dnsguard.store.recorder import HistoryRecorder
from dnsguard.store.store import Store
from dnsguard.store.timeline import Timeline
from dnsguard.train.calibration import Calibration
from dnsguard.train.contexts import Histories
from dnsguard.train.covers import covers
from dnsguard.train.dataset import Block, HistoryReader
from dnsguard.train.false_positives import SMOOTHED, FalsePositiveEstimator
from dnsguard.train.holdout import hold_out

_BURST_VIEWS = [view for view in DEFAULT_VIEWS if view.certain_burst]
_GAME_VIEWS = [v for v in DEFAULT_VIEWS if v.is_of_new_names or v.name == "domain-24h"]
# The starter must be quiet at sites that use popular domains far more than the logs do. So those
# tiers count for little, and their rooms come out well above the busiest domain in the logs.
_TIER_WEIGHTS = {"bytes": (0.4, 2e-4, 2e-4, 5e-4), "new_bytes": (0.26, 2e-3, 2e-3, 5e-3)}
_MIN_SECONDS = 20 * 3600


def _days_of(batches: Iterable[Batch], store: Store, config: Config) -> tuple[list[Block], list]:
    """Meter the traffic, and return its days with the keys that they number."""
    recorder = HistoryRecorder(store.history.add)
    bursts_only = Model(tuple(map(Rule, _BURST_VIEWS)))
    for _ in Pipeline(config, bursts_only, store.secret, recorder.add).run(batches):
        pass
    recorder.flush()
    timeline, reader = Timeline.from_store(store, config), HistoryReader(store, _GAME_VIEWS)
    starts = timeline.block_starts(DAY_SECONDS) if timeline.spans else []
    starts = [s for s in starts if timeline.seconds(s, s + DAY_SECONDS) >= _MIN_SECONDS]
    if not starts:
        raise InputError("A starter needs at least one day with 20 hours of traffic.")
    return [reader.block(start, start + DAY_SECONDS) for start in starts], list(reader.keys)


def starter_model(batches: Iterable[Batch], config: Config, budgets: dict[KeyKind, float]) -> Model:
    """Return a starter that keeps each kind of key's budget of false incidents a day."""
    with tempfile.TemporaryDirectory() as folder, Store(Path(folder), access="write") as store:
        days, keys = _days_of(batches, store, config)
    tiers = tiers_of(keys, config.popular_domains)

    def no_history(_: View, __: Block, numbers: np.ndarray) -> tuple[Histories, np.ndarray]:
        return Histories.empty(tiers[numbers]), np.zeros((len(numbers), len(FEATURES)))

    def new_keys(view: View) -> tuple:
        return covers(view, Histories.empty(tiers[:0]), config, _TIER_WEIGHTS[view.reward[0]])

    # The most popular domains have bursts of their own, such as a CDN's, that need no baseline.
    peaks, bursts = [day.peaks["domain-24h"] for day in days], [0.0] * len(TIERS)
    bursts[TOP_10K] = max(
        float(rows.features[tiers[rows.keys] == TOP_10K, BURST].max(initial=0)) for rows in peaks
    )
    rules = [
        Rule(view, tier_bursts=tuple(bursts)) if view.key == "domain" else Rule(view)
        for view in _BURST_VIEWS
    ]
    seconds, no_caps = np.full(len(days), DAY_SECONDS), np.full(len(keys) + 1, np.inf)
    for kind in KEY_KINDS:
        views = [view for view in _GAME_VIEWS if view.key == kind]
        benign = hold_out(views, days, no_history, config, seconds, no_caps)
        benign = replace(benign, follows=np.zeros(len(days), bool))  # Each day is a first day.
        estimator = FalsePositiveEstimator(benign, seconds > 0, config, budgets[kind], SMOOTHED)
        rules += Calibration(benign, [estimator], config).with_context(new_keys)
    return Model(tuple(rules), baseline_multiple=config.baseline_multiple or 0)


@click.command()
@click.argument("names", nargs=-1, required=True, metavar="LOGS...")
@click.option("--config", "config_file", type=Path, help="For `popular_domains` and `resolvers`.")
@click.option("--domain-budget", default=3.4, show_default=True, help="False incidents a day.")
@click.option("--client-budget", default=2.7, show_default=True, help="False incidents a day.")
@click.option("--out", type=Path, default=STARTER_PATH, help="By default, the shipped file.")
def main(
    names: list[str],
    config_file: Path | None,
    domain_budget: float,
    client_budget: float,
    out: Path,
) -> None:
    """Rebuild the starter from a day or more of clean traffic."""
    try:
        config = load_config(config_file)
        inputs = Inputs.from_config(list(names), config)
        model = starter_model(inputs, config, {"domain": domain_budget, "client": client_budget})
    except InputError as error:
        raise click.ClickException(str(error)) from None
    with out.open("wb") as file:
        model.save(file)


if __name__ == "__main__":
    main()
