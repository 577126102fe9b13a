"""Records verdicts: benign traffic gets a baseline, and an attack is excluded from training."""

from dataclasses import replace

from dnsguard.config import Config
from dnsguard.core.keys import DOMAIN
from dnsguard.core.times import DAY_SECONDS, SECOND, WINDOW_SECONDS
from dnsguard.detect.stored_incidents import load_incident
from dnsguard.model.model import Model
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

    The verdict is for the parent and all its children, whichever of them `record` is. A benign
    verdict gives each key a baseline, and any other excludes the traffic from training. A second
    verdict on an incident undoes the first.
    """
    # This check reads the whole history, so it runs before the transaction blocks the daemon.
    members = store.incidents.members(record)
    attacker_owned = set() if verdict == "benign" else _without_other_use(store, config, members)
    model = store.model()
    with store.transaction():
        # Another verdict, or `forget`, may have come since the caller read the record.
        for member in store.incidents.members(store.incidents.by_id_prefix(record.id)):
            judged = replace(member, verdict=verdict, note=note, judged=now)
            _apply(store, model, judged, now, is_attacker_owned=member.key in attacker_owned)
        return store.incidents.by_id_prefix(record.id)


def _apply(
    store: Store, model: Model, record: IncidentRecord, now: int, *, is_attacker_owned: bool
) -> None:
    """Store the verdict in one key's record, and replace the key's baseline or exclusion."""
    evidence = (incident := load_incident(store, record)).evidence
    if evidence.queries and record.key[0] == DOMAIN:
        store.incidents.save_subtrees(record.id, tunnel_subtrees(incident, model))
    closed = record.closed or max(now, evidence.last_time // SECOND + 1)
    first = min(
        record.opened - record.opened % DAY_SECONDS, evidence.first_time // SECOND or FOREVER
    )
    verdict_baseline = exclusion = None
    store.feedback.delete_verdict_baseline(record.verdict_baseline or 0)
    store.feedback.include(record.exclusion or 0)
    if record.verdict == "benign":
        verdict_baseline = learn_from_verdict(
            store, record.key, first - first % WINDOW_SECONDS, closed
        )
    else:
        span = (0, FOREVER) if is_attacker_owned else (first, closed)
        reason = f"{record.verdict}, {(record.parent or record.id)[:8]}"
        exclusion = store.feedback.exclude(record.key, *span, reason)
    store.incidents.save_verdict(
        replace(record, closed=closed, verdict_baseline=verdict_baseline, exclusion=exclusion)
    )


def _without_other_use(store: Store, config: Config, members: list[IncidentRecord]) -> set[bytes]:
    """Return the keys of the members that are domains which only the attacker seems to use.

    Such a domain is excluded from training for ever. For a client or a shared domain, only the time
    of the incident is excluded.
    """
    # The verdicts that are being replaced must not count as signs that a domain is shared.
    replaced = {member.id for member in members}
    incidents = {
        key: [
            (
                replace(other, verdict=None) if other.id in replaced else other,
                load_incident(store, other),
            )
            for other in store.incidents.of_key(key)
        ]
        for key in (member.key for member in members)
        if key[0] == DOMAIN
    }
    if not incidents:
        return set()
    to_review = store.models.load(store.models.active_decision().generation).learning.to_review
    shared = SharedNames(store, config, incidents)
    return {key for key in incidents if key.hex() in to_review or not shared.why(key[1:])}
