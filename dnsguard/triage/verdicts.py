"""What a verdict teaches: a baseline for benign traffic, and nothing at all from an attack."""

from dataclasses import replace

from dnsguard.config import Config
from dnsguard.core.keys import DOMAIN
from dnsguard.core.times import DAY_SECONDS, SECOND, WINDOW_SECONDS
from dnsguard.store.feedback import FOREVER
from dnsguard.store.incidents import Record, Verdict
from dnsguard.store.store import Store
from dnsguard.train.verdict_baselines import vouch
from dnsguard.triage.incident_io import load_incident
from dnsguard.triage.shared_names import SharedNames
from dnsguard.triage.subtrees import tunnel_subtrees


def judge(
    store: Store, config: Config, record: Record, verdict: Verdict, note: str, now: int
) -> Record:
    """A second verdict undoes the first."""
    # This reads the whole history, which must not happen while the daemon is locked out.
    is_wholly_hostile = verdict != "benign" and _has_no_other_use(store, config, record)
    with store.transaction():
        # Another verdict, or `forget`, may have come since the caller read it.
        record = store.incidents.named(record.id)
        dossier = (incident := load_incident(store, record)).dossier
        if dossier.queries and record.key[0] == DOMAIN:
            store.incidents.save_subtrees(record.id, tunnel_subtrees(incident, store.model()))
        closed = record.closed or max(now, dossier.last_time // SECOND + 1)
        first = min(
            record.opened - record.opened % DAY_SECONDS, dossier.first_time // SECOND or FOREVER
        )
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


def _has_no_other_use(store: Store, config: Config, record: Record) -> bool:
    """A client, or a domain that many use, keeps what it taught outside the incident."""
    if (key := record.key)[0] != DOMAIN:
        return False
    model = store.models.load(store.models.standing().generation)
    if key.hex() in model.learning.to_review:
        return True
    own = [(other, load_incident(store, other)) for other in store.incidents.of_key(key)]
    return not SharedNames(store, config, {key: own}).why(key[1:])
