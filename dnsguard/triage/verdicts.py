"""What a verdict teaches: a baseline for benign traffic, and nothing at all from an attack."""

from dataclasses import replace

from dnsguard.records import DAY_SECONDS, DOMAIN, SECOND, WINDOW_SECONDS
from dnsguard.retrain.lessons import vouch
from dnsguard.store import Store
from dnsguard.store.guidance import FOREVER
from dnsguard.store.incidents import Record, Verdict
from dnsguard.triage.records import load_incident


def judge(store: Store, record: Record, verdict: Verdict, note: str, now: int) -> Record:
    """A second verdict undoes the first."""
    with store.transaction():
        # Another verdict, or `forget`, may have come since the caller read it.
        record = store.incidents.named(record.id)
        dossier = load_incident(store, record).dossier
        closed = record.closed or max(now, dossier.last_time // SECOND + 1)
        first = min(
            record.opened - record.opened % DAY_SECONDS, dossier.first_time // SECOND or FOREVER
        )
        is_wholly_hostile = verdict != "benign" and _has_no_other_use(store, record.key)
        lesson = exclusion = None
        store.guidance.withdraw(record.lesson or 0)
        store.guidance.include(record.exclusion or 0)
        if verdict == "benign":
            lesson = vouch(store, record.key, first - first % WINDOW_SECONDS, closed)
        else:
            span = (0, FOREVER) if is_wholly_hostile else (first, closed)
            exclusion = store.guidance.exclude(record.key, *span, f"{verdict}, {record.id[:8]}")
        judged = replace(record, closed=closed, verdict=verdict, note=note, judged=now)
        store.incidents.judge(judged := replace(judged, lesson=lesson, exclusion=exclusion))
    return judged


def _has_no_other_use(store: Store, key: bytes) -> bool:
    """A client, or a domain that many use, keeps what it taught outside the incident."""
    model = store.models.load(store.models.standing().generation)
    is_vouched = any(lesson.key == key for lesson in store.guidance.lessons())
    is_unknown = key not in model.keys and not is_vouched
    return key[0] == DOMAIN and (is_unknown or key.hex() in model.learning.to_review)
