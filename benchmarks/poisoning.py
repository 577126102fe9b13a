"""`python -m benchmarks.poisoning LOGS [RANKING]`: `evaluate --poisoning` beside its targets."""

import sys

from benchmarks.campus import Targets
from dnsguard.config import Config
from dnsguard.core.batch import Batch
from dnsguard.evaluate.poisoning.ablation import (
    CONFIGURED,
    NOBODY,
    UNDEFENDED,
    print_results,
    run_ablation,
)
from dnsguard.evaluate.poisoning.attackers import ATTACKERS
from dnsguard.ingest.files.inputs import Inputs

DAYS, BUDGET = 30, 2.5


def main(logs, ranking=Config.popular_domains):
    traffic, targets = Batch.join(list(Inputs([logs]))), Targets()
    config = Config(incidents_per_day=BUDGET, popular_domains=ranking)
    results = list(run_ablation(traffic, config, DAYS, is_ablation=False))
    print_results(results)
    found = {(result.defences, result.attacker): result for result in results}
    clean, undefended = found[CONFIGURED, NOBODY], found[UNDEFENDED, NOBODY]
    cost = clean.leak_bound_bytes_per_day / undefended.leak_bound_bytes_per_day - 1
    targets.check(f"the defences cost {cost:.0%} of the bound", "20%", cost <= 0.2)
    rate = clean.false_incidents_per_day
    targets.check(f"{rate:.2f} false incidents a day", BUDGET, rate <= BUDGET)
    for attacker in (attacker for attacker in ATTACKERS if not attacker.is_early):
        r = found[CONFIGURED, attacker.name]
        worst = max(r.bound_times_clean, r.client_bound_times_clean, r.moved_times_clean)
        targets.check(f"{attacker.name}: {worst:.2f} times clean", 2, worst <= 2)
    targets.exit()


if __name__ == "__main__":
    main(*sys.argv[1:])
