"""Keeping the state within its age and its size."""

import logging
from collections.abc import Iterator

from dnsguard.config import Config
from dnsguard.core.times import DAY_SECONDS, HOUR_SECONDS
from dnsguard.store.store import Store
from dnsguard.store.timeline import Timeline, delete_unused_history, record_learning_end

log = logging.getLogger(__name__)


def enforce_retention(store: Store, config: Config, now: int) -> bool:
    """Delete what is too old, then what is least needed. Return whether the state fits its cap."""
    # A clock that has just leapt ahead must not age everything at once.
    day_before = store.history.spans()[-24:]
    now = min(now, day_before[0][0] + 2 * DAY_SECONDS) if day_before else now
    _expire_evidence(store, now - int(config.evidence_days * DAY_SECONDS))
    record_learning_end(store, config)
    delete_unused_history(store, config)
    cuts, said = _cuts(store, config, now), None
    while store.size() > config.state_mib * 2**20:
        if (cut := next(cuts, None)) is None:
            return False
        if cut != said:
            log.warning("The state is past state_mib, so %s.", said := cut)
    return True


def _expire_evidence(store: Store, seconds: int) -> None:
    store.incidents.expire(seconds)
    store.outbox.expire(seconds)


def _cuts(store: Store, config: Config, now: int) -> Iterator[str]:
    """The learning period stays: every baseline rests on it."""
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
