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
from dnsguard.store.timeline import MIN_BLOCKS
from dnsguard.train.dataset import HistoryReader
from dnsguard.train.trainer import Trainer

_DEVIATIONS = 2  # Of a Poisson count.
_NOTABLY = 1.001


@dataclass(frozen=True)
class PromotionTest:
    """False incidents a day, of a candidate and of the active model."""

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
            f"it gives {self.new:.1f} false incidents a day and the active model {self.old:.1f}, "
            f"for a budget of {self.budget:g} +/- {self.tolerance:.1f}"
        )


def retrain(
    store: Store,
    config: Config,
    seconds: int,
    reader: HistoryReader | None = None,
    *,
    is_asked: bool = False,
    until: int = FOREVER,
) -> Decision:
    """Learn a candidate and decide on it. A refused one leaves only its decision and its file.

    A person who asks for a retrain gets the best of the whole history, with no day held back.
    """
    with lock.learning(store.folder):
        try:
            active = store.models.load(store.models.active_decision().generation)
        except InputError:  # A new one is the cure for a damaged one.
            active = Model.load(STARTER_PATH)
        trainer = Trainer(store, config, reader, until)
        decision = store.models.add(*_candidate(trainer, active, config, is_asked), seconds)
        if decision.action == "promoted":
            trainer.save_baseline_decay()
        return decision


def _candidate(
    trainer: Trainer, active: Model, config: Config, is_asked: bool
) -> tuple[Model, Action, str]:
    """Return the candidate, whether to promote or refuse it, and the reason."""
    if why := _why_unfit(trainer, active):
        return trainer.model(), "refused", why
    if why := "It was trained by command." if is_asked else _why_untried(trainer, active, config):
        return trainer.model(), "promoted", why
    return _tried(trainer, active, config)


def _why_unfit(trainer: Trainer, active: Model) -> str | None:
    """Why the history cannot replace a learned model, if it cannot."""
    if active.learning.is_starter:
        return None
    if any(trainer.timeline.has_lost_too_much(rule.view) for rule in active.rules):
        return "Too much of the recent history was lost to replace a learned model."
    if trainer.learning.is_starter:
        return "There is too little history to replace a learned model."
    return None


def _tried(trainer: Trainer, active: Model, config: Config) -> tuple[Model, Action, str]:
    later = np.arange(len(trainer.holdout)) == len(trainer.holdout) - 1
    candidate = trainer.model(trainer.counted & ~later)
    budget = config.incidents_per_day or 0

    def tried_on(blocks: np.ndarray) -> PromotionTest:
        (new, days), (old, _) = (trainer.expected(model, blocks) for model in (candidate, active))
        return PromotionTest(new, old, budget, days)

    # Traffic just under the line opens no incident, yet calibration gives way to it. One day's
    # count is too loose to show that, so a looser model must also have been needed on recent days.
    may_ratchet = _is_looser(candidate, active) and not active.learning.is_learning
    if may_ratchet and not (recent := tried_on(trainer.since_step_up(trainer.counted))).is_won:
        return candidate, "refused", f"It is looser for no need. On recent days {recent}."
    trial = tried_on(later)
    is_promoted = trial.is_won or trial.new == trial.old
    return candidate, "promoted" if is_promoted else "refused", f"On a later day {trial}."


def _is_looser(candidate: Model, active: Model) -> bool:
    pairs = zip(candidate.rules, active.rules, strict=True)
    return any((new.value or 0) > _NOTABLY * (old.value or math.inf) for new, old in pairs)


def _why_untried(trainer: Trainer, active: Model, config: Config) -> str | None:
    """Why later traffic cannot decide between the two, if it cannot."""
    if active.learning.is_starter:
        return "Only the starter was active."
    if [rule.view.name for rule in active.rules] != [view.name for view in trainer.views]:
        return "It has other views than the active model."
    if active.learning.settings_digest != trainer.learning.settings_digest:
        return "The active model was learned under other settings or exclusions."
    if not config.defences.promotion_test or config.incidents_per_day is None:
        return "The promotion test is off, or has no incident budget to test."
    if trainer.counted.sum() <= MIN_BLOCKS or not trainer.has_days:
        return "There is too little history to hold a day back."
    if trainer.step_up == len(trainer.holdout) - 1:
        return "Traffic grew sharply on the last day, so it was calibrated on that day too."
    return None
