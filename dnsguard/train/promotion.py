"""Retrain: learn a candidate model, test it on later traffic, and promote or refuse it."""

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

_DEVIATIONS = 2  # The tolerance, in standard deviations of a Poisson count.
_LOOSER_RATIO = 1.001


@dataclass(frozen=True)
class PromotionTest:
    """Compares the false incidents a day of a candidate (`new`) and the active model (`old`)."""

    new: float
    old: float
    budget: float
    days: float

    @property
    def tolerance(self) -> float:
        return _DEVIATIONS * math.sqrt(self.budget / self.days)

    @property
    def is_passed(self) -> bool:
        """Return whether the candidate is within tolerance of the budget, or is the nearer to it.

        Being nearer than the active model is enough, so that no change in traffic can block
        promotion for good.
        """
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
    """Learn a candidate model, promote or refuse it, and return the decision.

    A refused candidate leaves only its decision and its file in the state. With `is_asked`, a
    person asked for the retrain, so the whole history is used and no day is held back for a test.
    """
    with lock.learning(store.folder):
        try:
            active = store.models.load(store.models.active_decision().generation)
        except InputError:  # A damaged active model must not stop the training that replaces it.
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
    if why := "It was trained by command." if is_asked else _why_untested(trainer, active, config):
        return trainer.model(), "promoted", why
    return _test_candidate(trainer, active, config)


def _why_unfit(trainer: Trainer, active: Model) -> str | None:
    """Return why the history is not enough to replace the active model, or None if it is."""
    if active.learning.is_starter:
        return None
    if any(trainer.timeline.has_lost_too_much(rule.view) for rule in active.rules):
        return "Too much of the recent history was lost to replace a learned model."
    if trainer.learning.is_starter:
        return "There is too little history to replace a learned model."
    return None


def _test_candidate(trainer: Trainer, active: Model, config: Config) -> tuple[Model, Action, str]:
    """Calibrate a candidate without the last day, and test it on that day.

    Return the candidate, whether to promote or refuse it, and the reason.
    """
    later = np.arange(len(trainer.holdout)) == len(trainer.holdout) - 1
    candidate = trainer.model(trainer.counted & ~later)
    budget = config.incidents_per_day or 0

    def test_on(blocks: np.ndarray) -> PromotionTest:
        (new, days), (old, _) = (trainer.expected(model, blocks) for model in (candidate, active))
        return PromotionTest(new, old, budget, days)

    # Traffic just under the threshold opens no incident, yet makes calibration raise the threshold.
    # One day's count is too noisy to show that, so a looser candidate must also win on the recent
    # days.
    may_ratchet = _is_looser(candidate, active) and not active.learning.is_learning
    if may_ratchet and not (recent := test_on(trainer.since_step_up(trainer.counted))).is_passed:
        return candidate, "refused", f"It is looser for no need. On recent days {recent}."
    later_test = test_on(later)
    is_promoted = later_test.is_passed or later_test.new == later_test.old
    return candidate, "promoted" if is_promoted else "refused", f"On a later day {later_test}."


def _is_looser(candidate: Model, active: Model) -> bool:
    """Return whether any rule of the candidate has a higher value than the active model's."""
    pairs = zip(candidate.rules, active.rules, strict=True)
    return any((new.value or 0) > _LOOSER_RATIO * (old.value or math.inf) for new, old in pairs)


def _why_untested(trainer: Trainer, active: Model, config: Config) -> str | None:
    """Return why the candidate is promoted with no test on a later day, or None to test it."""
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
