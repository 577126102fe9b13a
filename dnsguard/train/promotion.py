"""A retrain: learn a candidate, try it on traffic that came later, and promote or refuse it."""

import math
from dataclasses import dataclass

import numpy as np

from dnsguard.config import Config
from dnsguard.errors import InputError
from dnsguard.model.model import STARTER_PATH, Model
from dnsguard.store import lock
from dnsguard.store.feedback import FOREVER
from dnsguard.store.models import Action, Decision
from dnsguard.store.store import Store
from dnsguard.store.timeline import LEAST_BLOCKS
from dnsguard.train.dataset import Reader
from dnsguard.train.trainer import Study

_DEVIATIONS = 2  # Of a Poisson count.
_NOTABLY = 1.001


@dataclass(frozen=True)
class Trial:
    """False incidents a day, of a candidate and of the model in force."""

    new: float
    old: float
    budget: float
    days: float

    @property
    def tolerance(self) -> float:
        return _DEVIATIONS * math.sqrt(self.budget / self.days)

    @property
    def is_won(self) -> bool:
        """Being nearer is enough, so that no change of traffic can deadlock it."""
        miss = abs(self.new - self.budget)
        return miss <= self.tolerance or miss < abs(self.old - self.budget)

    def __str__(self) -> str:
        return (
            f"it gives {self.new:.1f} false incidents a day and the model in force {self.old:.1f}, "
            f"for a budget of {self.budget:g} +/- {self.tolerance:.1f}"
        )


def retrain(
    store: Store,
    config: Config,
    seconds: int,
    reader: Reader | None = None,
    *,
    is_asked: bool = False,
    until: int = FOREVER,
) -> Decision:
    """A person who asks for one gets the best of the whole history, with no day held back."""
    with lock.learning(store.folder):
        try:
            in_force = store.models.load(store.models.standing().generation)
        except InputError:  # A new one is the cure for a damaged one.
            in_force = Model.load(STARTER_PATH)
        study = Study(store, config, reader, until)
        if why := _why_unfit(study, in_force):
            return store.models.add(study.model(), "refused", why, seconds)
        if (
            why := "It was trained by command."
            if is_asked
            else _why_untried(study, in_force, config)
        ):
            return store.models.add(study.model(), "promoted", why, seconds)
        return store.models.add(*_tried(study, in_force, config), seconds)


def _why_unfit(study: Study, in_force: Model) -> str | None:
    """Why the history cannot replace a learned model, if it cannot."""
    if in_force.learning.is_starter:
        return None
    if any(study.timeline.has_lost_too_much(rule.view) for rule in in_force.rules):
        return "Too much of the recent history was lost to replace a learned model."
    if study.learning.is_starter:
        return "There is too little history to replace a learned model."
    return None


def _tried(study: Study, in_force: Model, config: Config) -> tuple[Model, Action, str]:
    later = np.arange(len(study.held)) == len(study.held) - 1
    candidate = study.model(study.counted & ~later)
    budget = config.incidents_per_day or 0

    def tried_on(blocks: np.ndarray) -> Trial:
        (new, days), (old, _) = (study.expected(model, blocks) for model in (candidate, in_force))
        return Trial(new, old, budget, days)

    # Traffic just under the line opens no incident, yet calibration gives way to it. One day's
    # count is too loose to show that, so a looser model must also have been needed on recent days.
    may_ratchet = _is_looser(candidate, in_force) and not in_force.learning.is_learning
    if may_ratchet and not (recent := tried_on(study.since_step_up(study.counted))).is_won:
        return candidate, "refused", f"It is looser for no need. On recent days {recent}."
    trial = tried_on(later)
    is_promoted = trial.is_won or trial.new == trial.old
    return candidate, "promoted" if is_promoted else "refused", f"On a later day {trial}."


def _is_looser(candidate: Model, in_force: Model) -> bool:
    pairs = zip(candidate.rules, in_force.rules, strict=True)
    return any((new.value or 0) > _NOTABLY * (old.value or math.inf) for new, old in pairs)


def _why_untried(study: Study, in_force: Model, config: Config) -> str | None:
    """Why later traffic cannot decide between the two, if it cannot."""
    if in_force.learning.is_starter:
        return "Only the starter was in force."
    if [rule.view.name for rule in in_force.rules] != [view.name for view in study.views]:
        return "It has other views than the model in force."
    if in_force.learning.basis != study.learning.basis:
        return "The model in force was learned under other settings or exclusions."
    if not config.defences.promotion_test or config.incidents_per_day is None:
        return "The promotion test is off, or has no incident budget to test."
    if study.counted.sum() <= LEAST_BLOCKS or not study.has_days:
        return "There is too little history to hold a day back."
    if study.step_up == len(study.held) - 1:
        return "Traffic grew sharply on the last day, so it was calibrated on that day too."
    return None
