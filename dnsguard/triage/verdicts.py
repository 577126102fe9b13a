"""What a verdict teaches: a baseline for benign traffic, and nothing at all from an attack."""

from dataclasses import replace

from dnsguard.config import Config
from dnsguard.core.keys import DOMAIN
from dnsguard.core.times import DAY_SECONDS, SECOND, WINDOW_SECONDS
from dnsguard.store.feedback import FOREVER
from dnsguard.store.incidents import IncidentRecord, Verdict
from dnsguard.store.store import Store
from dnsguard.train.verdict_baselines import learn_from_verdict
from dnsguard.triage.incident_io import load_incident
from dnsguard.triage.shared_names import SharedNames
from dnsguard.triage.subtrees import tunnel_subtrees


def give_verdict(
    store: Store, config: Config, record: IncidentRecord, verdict: Verdict, note: str, now: int
) -> IncidentRecord:
    """A second verdict undoes the first."""
    # This reads the whole history, which must not happen while the daemon is locked out.
    is_wholly_hostile = verdict != "benign" and _has_no_other_use(store, config, record)
    with store.transaction():
        # Another verdict, or `forget`, may have come since the caller read it.
        record = store.incidents.by_id_prefix(record.id)
        evidence = (incident := load_incident(store, record)).evidence
        if evidence.queries and record.key[0] == DOMAIN:
            store.incidents.save_subtrees(record.id, tunnel_subtrees(incident, store.model()))
        closed = record.closed or max(now, evidence.last_time // SECOND + 1)
        first = min(
            record.opened - record.opened % DAY_SECONDS, evidence.first_time // SECOND or FOREVER
        )
        verdict_baseline = exclusion = None
        store.feedback.delete_verdict_baseline(record.verdict_baseline or 0)
        store.feedback.include(record.exclusion or 0)
        if verdict == "benign":
            verdict_baseline = learn_from_verdict(
                store, record.key, first - first % WINDOW_SECONDS, closed
            )
        else:
            span = (0, FOREVER) if is_wholly_hostile else (first, closed)
            exclusion = store.feedback.exclude(record.key, *span, f"{verdict}, {record.id[:8]}")
        judged = replace(record, closed=closed, verdict=verdict, note=note, judged=now)
        store.incidents.save_verdict(
            judged := replace(judged, verdict_baseline=verdict_baseline, exclusion=exclusion)
        )
    return judged


def _has_no_other_use(store: Store, config: Config, record: IncidentRecord) -> bool:
    """A client, or a domain that many use, keeps what it taught outside the incident."""
    if (key := record.key)[0] != DOMAIN:
        return False
    model = store.models.load(store.models.active_decision().generation)
    if key.hex() in model.learning.to_review:
        return True
    own = [(other, load_incident(store, other)) for other in store.incidents.of_key(key)]
    return not SharedNames(store, config, {key: own}).why(key[1:])
