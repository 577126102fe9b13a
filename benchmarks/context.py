"""`python -m benchmarks.context LOGS RANKING`: the net, beside a fitted formula and the fixed rule.

For each seed, each learns on half of the keys in two quarters of the day. It is then scaled to the
same false incidents on the other keys in the other quarters, and its rooms are read off. A key's
context always comes from the three quarters that it is not scored on.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from dnsguard.config import Config
from dnsguard.core.tiers import TIERS
from dnsguard.game.cfs import least_within_budget
from dnsguard.ingest.files.inputs import Inputs
from dnsguard.model.views import DEFAULT_VIEWS
from dnsguard.store.store import Store
from dnsguard.train.calibration import Calibration
from dnsguard.train.contexts import cover_ratio, min_room
from dnsguard.train.false_positives import SMOOTHED, FalsePositiveEstimator
from dnsguard.train.recording import record_history
from dnsguard.train.trainer import Trainer

SEEDS, WINDOWS_A_DAY = range(8), 4
BUDGETS = {"domain": 4.0, "client": 0.5}  # False incidents a day, on half of the keys.
VIEWS = tuple(view for view in DEFAULT_VIEWS if view.name.endswith("-6h"))
# The inputs for the tier, for having a history, and for the usual size.
FORMULA_INPUTS = [*range(2 * len(TIERS) - 1), 2 * len(TIERS) + 1]


def only_size_and_tier(contexts):
    inputs = np.zeros_like(contexts.inputs)
    inputs[:, FORMULA_INPUTS] = contexts.inputs[:, FORMULA_INPUTS]
    return replace(contexts, inputs=inputs)


def part(benign, is_chosen, change=lambda contexts: contexts):
    """Return a calibration set with only the chosen keys, and with no client capped."""

    def chosen(rows):
        return replace(rows := rows[is_chosen[rows.keys]], contexts=change(rows.contexts))

    peaks, windows = (list(map(chosen, views)) for views in (benign.peaks, benign.windows))
    return replace(benign, peaks=peaks, windows=windows, caps=np.full(len(benign.caps), np.inf))


def daily_figures(rule, contexts, config):
    """Return the bytes a day for a new key, for the median known one, and for the 100 widest."""
    if rule.context_net:
        rooms = rule.context_net(contexts).sum(axis=1)
    else:
        rooms = config.baseline_multiple * contexts.usual + rule.cover_value
    widest = np.exp(np.log(np.sort(rooms)[-100:]).mean())
    return WINDOWS_A_DAY * np.array([rule.value, np.median(rooms), widest])


def trial(trainer, config, kind, method, seed):
    benign, random = trainer.benign[kind], np.random.default_rng(seed)
    is_learned = random.random(benign.peaks[0].keys.max() + 2**20) < 0.5
    quarters = np.arange(len(benign.seconds)) % 2 == seed % 2
    change = only_size_and_tier if method == "formula" else lambda contexts: contexts

    def estimator(keys, blocks):
        own = part(benign, keys, change)
        return own, FalsePositiveEstimator(own, blocks, config, BUDGETS[kind], SMOOTHED)

    def covers(view):
        contexts, weights = trainer.covers(view)
        return change(contexts), weights

    learned, on_learned = estimator(is_learned, quarters)
    calibration = Calibration(learned, [on_learned], config)
    if method == "fixed rule":
        (rule,) = calibration.by_formula()
    else:
        (rule,) = calibration.with_context(covers, None, seed, 16 if method == "net" else 0)
    _, on_others = estimator(~is_learned, ~quarters)

    def scaled(factor):
        if not rule.context_net:
            return rule.scaled(factor)
        net = replace(rule.context_net, scale=factor)
        return rule.with_net(net, cover_ratio(rule.view, config))

    lowest = 0.05 if rule.context_net else min_room(rule.view) / rule.value  # Nets have floors.
    factor = least_within_budget(lambda f: on_others.is_within_budget([scaled(f)]), lowest, 1e6)
    known = trainer.known_histories(rule.view).contexts(rule.view, config)
    return daily_figures(scaled(factor), change(known), config)


def main(logs, ranking):
    config = Config(views=VIEWS, popular_domains=ranking)
    with tempfile.TemporaryDirectory() as folder, Store(Path(folder), access="write") as store:
        record_history(Inputs([logs]), store, config)
        trainer = Trainer(store, config)
        print(f"Bytes a day, as the geometric mean of {len(SEEDS)} seeds (lowest to highest).")
        print(f"{'':20}{'A new key':>28}{'The median known key':>28}{'The 100 widest':>28}")
        for kind in BUDGETS:
            for method in ("fixed rule", "formula", "net"):
                runs = np.array([trial(trainer, config, kind, method, seed) for seed in SEEDS])
                cells = (
                    f"{np.exp(np.log(run).mean()):,.0f} ({run.min():,.0f} to {run.max():,.0f})"
                    for run in runs.T
                )
                print(f"{kind:7}{method:13}", *(f"{cell:>28}" for cell in cells), sep="")


if __name__ == "__main__":
    main(*sys.argv[1:])
