"""Run every poisoning attacker against every set of defences, and print the results."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dnsguard.config import Config
from dnsguard.config.defences import Defences
from dnsguard.core.batch import Batch
from dnsguard.core.formatting import bytes_text
from dnsguard.errors import InputError
from dnsguard.evaluate.poisoning.attackers import ATTACKERS, Attacker
from dnsguard.evaluate.poisoning.days import SyntheticDays, keeping_tiers
from dnsguard.evaluate.poisoning.simulation import PoisoningSimulation
from dnsguard.render.tables import print_table

log = logging.getLogger(__name__)

CONFIGURED, UNDEFENDED, NOBODY = "as configured", "none", "nobody"


@dataclass(frozen=True)
class Result:
    """One attacker against one set of defences, over the days after the learning period.

    Amounts are daily means. A `times_clean` field is the largest ratio of one day's value to the
    value on that day under a model that was never poisoned.
    """

    defences: str
    attacker: str
    false_incidents_per_day: float
    leak_bound_bytes_per_day: float
    bound_times_clean: float = 1.0
    client_bound_times_clean: float = 1.0
    moved_bytes_per_day: float | None = None
    moved_times_clean: float | None = None
    # The widest bound of the attacker's domains, as a multiple of a new domain's on the same day.
    kept_times_new_domain: float | None = None


def _variants(configured: Defences, is_ablation: bool) -> dict[str, Defences]:
    """Return named sets of defences: as configured, none, and in an ablation each toggled."""
    ablated = {
        "baselines not fixed": replace(configured, fixed_baselines=False),
        "no client cap": replace(configured, client_share=None),
        "no promotion test": replace(configured, promotion_test=False),
        "no screen" if configured.screen else "with the screen": replace(
            configured, screen=not configured.screen
        ),
    }
    basic = {CONFIGURED: configured, UNDEFENDED: Defences(False, None, False, False)}
    return basic | ablated if is_ablation else basic


def _means(days: np.recarray) -> tuple[float, float]:
    """Return the mean false incidents a day and the mean leak bound."""
    return float(days.false_incidents.mean()), float(days.leak_bound.mean())


def _worst_ratio(attacked: Sequence[float], clean: Sequence[float]) -> float:
    """Return the largest ratio of a day's value under attack to that day's value with no attack."""
    pairs = zip(attacked, clean, strict=True)
    return max(1.0 if a == c else a / max(c, 1) for a, c in pairs)  # The values are in bytes.


def run_ablation(
    traffic: Batch,
    config: Config,
    count: int,
    is_ablation: bool,
    attackers: Sequence[Attacker] = ATTACKERS,
) -> Iterator[Result]:
    """Yield a result for each set of defences and each attacker, over `count` synthetic days."""
    days = SyntheticDays(traffic, 1, config.local_zones)
    with keeping_tiers(config, count, days) as ranked:
        yield from _results(days, ranked, count, is_ablation, attackers)


def _results(
    source: SyntheticDays,
    config: Config,
    count: int,
    is_ablation: bool,
    attackers: Sequence[Attacker],
) -> Iterator[Result]:
    """Yield, for each set of defences, the result with no attacker and then with each attacker."""
    simulation = PoisoningSimulation(source, count, config)
    if count < simulation.first_day + 3:
        raise InputError(
            f"Learning takes {simulation.first_day} days. "
            f"Give --days {simulation.first_day + 3} or more."
        )
    for name, defences in _variants(config.defences, is_ablation).items():
        variant = replace(config, defences=defences)
        log.info("Defences: %s. Attacker: %s.", name, NOBODY)
        clean, models = simulation.run(variant, None)
        yield Result(name, NOBODY, *_means(clean))
        for attacker in attackers:
            log.info("Defences: %s. Attacker: %s.", name, attacker.name)
            days, _ = simulation.run(variant, attacker)
            yield Result(
                *(name, attacker.name, *_means(days)),
                _worst_ratio(days.leak_bound.tolist(), clean.leak_bound.tolist()),
                _worst_ratio(days.client_bound.tolist(), clean.client_bound.tolist()),
                float(np.mean(days.moved)),
                _worst_ratio(
                    days.moved.tolist(), simulation.expected_bytes_against(models, attacker)
                ),
                _worst_ratio(days.own_domain_bound.tolist(), days.leak_bound.tolist()),
            )


def _ratio_text(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:,.{2 if ratio < 10 else 0}f}"


def print_results(results: Sequence[Result]) -> None:
    """Print a table of the attackers' results for each set of defences, and then a legend."""
    titles = (
        ">False\na day",
        ">Bound",
        ">Times\nclean",
        ">Client's,\ntimes",
        ">Moved",
        ">Times\nclean",
        ">Kept",
    )
    for defences in dict.fromkeys(result.defences for result in results):
        print(f"Defences: {defences}\n")
        rows = [
            (
                *(r.attacker, f"{r.false_incidents_per_day:.2f}"),
                *(bytes_text(r.leak_bound_bytes_per_day), _ratio_text(r.bound_times_clean)),
                _ratio_text(r.client_bound_times_clean),
                "" if r.moved_bytes_per_day is None else bytes_text(r.moved_bytes_per_day),
                _ratio_text(r.moved_times_clean),
                _ratio_text(r.kept_times_new_domain),
            )
            for r in results
            if r.defences == defences
        ]
        print_table(("Attacker", *titles), rows)
        print()
    print(
        "Amounts are a day's, on average after the learning period. Times clean is the\n"
        "worst day's, beside the same day under a model that never learned from the attack.\n"
        "Kept is the widest bound of the attacker's domains, as a multiple of a new domain's.\n"
        "The days are synthetic, so trust the ratios more than the amounts."
    )
