"""Build the starter model, whose rules a new install uses until it has learned its own.

`python -m dnsguard.train.starter` rebuilds the shipped file.
"""

from dnsguard.config import Config
from dnsguard.model.model import STARTER_PATH, Model, Rule
from dnsguard.model.views import DEFAULT_VIEWS

# With no baselines, a campus's busiest domains are charged about this much in a day.
DAY_VALUE = 150_000.0


def starter_model() -> Model:
    bursts = [Rule(view) for view in DEFAULT_VIEWS if view.certain_burst]
    (day,) = (view for view in DEFAULT_VIEWS if view.name == "domain-24h")
    rules = *bursts, Rule(day, DAY_VALUE, DAY_VALUE)
    # The starter has no baselines of its own, but benign verdicts can add some.
    return Model(rules, baseline_multiple=Config.baseline_multiple or 0)


if __name__ == "__main__":
    with STARTER_PATH.open("wb") as file:
        starter_model().save(file)
