"""Records verdicts: benign traffic gets a baseline, and an attack is excluded from training."""

from dataclasses import replace

from dnsguard.config import Config
from dnsguard.core.keys import DOMAIN
from dnsguard.core.times import DAY_SECONDS, SECOND, WINDOW_SECONDS
from dnsguard.detect.stored_incidents import load_incident
from dnsguard.store.feedback import FOREVER
from dnsguard.store.incidents import IncidentRecord, Verdict
from dnsguard.store.store import Store
from dnsguard.train.verdict_baselines import learn_from_verdict
from dnsguard.triage.shared_names import SharedNames
from dnsguard.triage.subtrees import tunnel_subtrees


def give_verdict(
    store: Store, config: Config, record: IncidentRecord, verdict: Verdict, note: str, now: int
) -> IncidentRecord:
    """Close an incident with a verdict, and return the updated record.

    A benign verdict gives the key a baseline, and any other excludes the traffic from training. A
    second verdict on an incident undoes the first.
    """
    # This check reads the whole history, so it runs before the transaction blocks the daemon.
    is_attacker_owned = verdict != "benign" and _has_no_other_use(store, config, record)
    with store.transaction():
        # Another verdict, or `forget`, may have come since the caller read the record.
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
            span = (0, FOREVER) if is_attacker_owned else (first, closed)
            exclusion = store.feedback.exclude(record.key, *span, f"{verdict}, {record.id[:8]}")
        judged = replace(record, closed=closed, verdict=verdict, note=note, judged=now)
        store.incidents.save_verdict(
            judged := replace(judged, verdict_baseline=verdict_baseline, exclusion=exclusion)
        )
    return judged


def _has_no_other_use(store: Store, config: Config, record: IncidentRecord) -> bool:
    """Return whether the incident's key is a domain that only the attacker seems to use.

    Such a domain is excluded from training for ever. For a client or a shared domain, only the time
    of the incident is excluded.
    """
    if (key := record.key)[0] != DOMAIN:
        return False
    model = store.models.load(store.models.active_decision().generation)
    if key.hex() in model.learning.to_review:
        return True
    key_incidents = [
        # The verdict that is being replaced no longer speaks for the domain.
        (
            replace(other, verdict=None) if other.id == record.id else other,
            load_incident(store, other),
        )
        for other in store.incidents.of_key(key)
    ]
    return not SharedNames(store, config, {key: key_incidents}).why(key[1:])
