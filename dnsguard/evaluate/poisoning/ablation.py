"""Every poisoning attacker against every set of defences, and the table of what came of it."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dnsguard.config import Config
from dnsguard.config.defences import Defences
from dnsguard.core.batch import Batch
from dnsguard.core.formatting import bytes_text
from dnsguard.errors import InputError
from dnsguard.evaluate.poisoning.attackers import ATTACKERS
from dnsguard.evaluate.poisoning.days import SyntheticDays
from dnsguard.evaluate.poisoning.simulation import PoisoningSimulation
from dnsguard.render.tables import print_table

log = logging.getLogger(__name__)

CONFIGURED, UNDEFENDED, NOBODY = "as configured", "none", "nobody"


@dataclass(frozen=True)
class Result:
    """Over the days after learning. Times clean is the worst day's, beside that day unattacked."""

    defences: str
    attacker: str
    false_incidents_per_day: float
    leak_bound_bytes_per_day: float
    bound_times_clean: float = 1.0
    client_bound_times_clean: float = 1.0
    moved_bytes_per_day: float | None = None
    moved_times_clean: float | None = None


def _variants(own: Defences, is_ablation: bool) -> dict[str, Defences]:
    ablated = {
        "baselines not fixed": replace(own, fixed_baselines=False),
        "no client cap": replace(own, client_share=None),
        "no promotion test": replace(own, promotion_test=False),
        "no screen" if own.screen else "with the screen": replace(own, screen=not own.screen),
    }
    ends = {CONFIGURED: own, UNDEFENDED: Defences(False, None, False, False)}
    return ends | ablated if is_ablation else ends


def _means(days: np.recarray) -> tuple[float, float]:
    return float(days.false_incidents.mean()), float(days.leak_bound.mean())


def _worst(attacked: Sequence[float], clean: Sequence[float]) -> float:
    return max(1.0 if a == c else a / c for a, c in zip(attacked, clean, strict=True))


def run_ablation(traffic: Batch, config: Config, count: int, is_ablation: bool) -> Iterator[Result]:
    simulation = PoisoningSimulation(SyntheticDays(traffic, seed=1), count, config)
    if count < simulation.first_day + 3:
        raise InputError(
            f"Learning takes {simulation.first_day} days. "
            f"Give --days {simulation.first_day + 3} or more."
        )
    for name, defences in _variants(config.defences, is_ablation).items():
        tried = replace(config, defences=defences)
        log.info("Defences: %s. Attacker: %s.", name, NOBODY)
        clean, models = simulation.run(tried, None)
        yield Result(name, NOBODY, *_means(clean))
        for attacker in ATTACKERS:
            log.info("Defences: %s. Attacker: %s.", name, attacker.name)
            days, _ = simulation.run(tried, attacker)
            yield Result(
                *(name, attacker.name, *_means(days)),
                _worst(days.leak_bound.tolist(), clean.leak_bound.tolist()),
                _worst(days.client_bound.tolist(), clean.client_bound.tolist()),
                float(np.mean(days.moved)),
                _worst(days.moved.tolist(), simulation.moved_against(models, attacker)),
            )


def _times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:,.{2 if ratio < 10 else 0}f}"


def print_results(results: Sequence[Result]) -> None:
    titles = (
        ">False\na day",
        ">Bound",
        ">Times\nclean",
        ">Client's,\ntimes",
        ">Moved",
        ">Times\nclean",
    )
    for defences in dict.fromkeys(result.defences for result in results):
        print(f"Defences: {defences}\n")
        rows = [
            (
                *(r.attacker, f"{r.false_incidents_per_day:.2f}"),
                *(bytes_text(r.leak_bound_bytes_per_day), _times(r.bound_times_clean)),
                _times(r.client_bound_times_clean),
                "" if r.moved_bytes_per_day is None else bytes_text(r.moved_bytes_per_day),
                _times(r.moved_times_clean),
            )
            for r in results
            if r.defences == defences
        ]
        print_table(("Attacker", *titles), rows)
        print()
    print(
        "Amounts are a day's, on average after the learning period. Times clean is the\n"
        "worst day's, beside the same day under a model that never learned from the attack.\n"
        "The days are synthetic, so trust the ratios more than the amounts."
    )
