"""Deletes old data, to keep the state within its limits on age and size."""

import logging
from collections.abc import Iterator

from dnsguard.config import Config
from dnsguard.core.times import DAY_SECONDS, HOUR_SECONDS
from dnsguard.store.store import Store
from dnsguard.store.timeline import Timeline, delete_unused_history, record_learning_end

log = logging.getLogger(__name__)


def enforce_retention(store: Store, config: Config, now: int) -> bool:
    """Delete expired data, then the least needed. Return whether the state fits `state_mib`."""
    # Limit `now` by the history, so that a forward clock jump does not expire everything at once.
    last_day = store.history.spans()[-24:]
    now = min(now, last_day[0][0] + 2 * DAY_SECONDS) if last_day else now
    _expire_evidence(store, now - int(config.evidence_days * DAY_SECONDS))
    record_learning_end(store, config)
    delete_unused_history(store, config)
    steps, last_logged = _deletion_steps(store, config, now), None
    while store.size() > config.state_mib * 2**20:
        if (step := next(steps, None)) is None:
            return False
        if step != last_logged:
            log.warning("The state is past state_mib, so %s.", last_logged := step)
    return True


def _expire_evidence(store: Store, seconds: int) -> None:
    store.incidents.expire(seconds)
    store.outbox.expire(seconds)


def _deletion_steps(store: Store, config: Config, now: int) -> Iterator[str]:
    """Delete data one step at a time, least needed first, and yield a description of each step.

    The learning period is never deleted, because the baselines are computed from it.
    """
    while store.models.delete_oldest():
        yield "older models are deleted"
    timeline = Timeline.from_store(store, config)
    for first, _ in timeline.spans[timeline.learning_hours : -1]:
        hour = first - first % HOUR_SECONDS
        store.history.delete_between(hour, hour + HOUR_SECONDS)
        yield "history is deleted early"
    for days in range(int(config.evidence_days), 0, -1):
        _expire_evidence(store, now - days * DAY_SECONDS)
        yield "evidence is deleted early"
