"""Explains why a domain or a client had no incident at some time, or lists its incidents."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from dnsguard.config import Config
from dnsguard.core.formatting import bytes_text, time_text
from dnsguard.core.health import Health
from dnsguard.core.keys import CLIENT, KEY_KINDS, domain_key, key_text
from dnsguard.core.names import labels_of, name_text
from dnsguard.core.tiers import TIERS, UNLISTED
from dnsguard.core.times import DAY_SECONDS, HOUR_SECONDS, SECOND
from dnsguard.core.windows import BURST, BYTES, PEAKS, QUERIES
from dnsguard.detect.draws import Draws, period_of
from dnsguard.features.qname import registered_domain
from dnsguard.features.zones import local_zone_names, zone_holding
from dnsguard.model.model import Model
from dnsguard.model.thresholds import thresholds_of_key
from dnsguard.render.incidents import record_facts
from dnsguard.render.status import allowance_text
from dnsguard.store.store import Store
from dnsguard.store.timeline import Timeline
from dnsguard.triage.domain_tiers import DomainTiers
from dnsguard.triage.involvement import Involvement, bytes_as_top_client, involvements

_NO_RECORD = "The incident is past its retention, or another model judged that traffic."
_SHOWN_DOMAINS, _SENDERS_SHARE = 5, 0.1


@dataclass(frozen=True)
class _Scores:
    """The result of scoring some of a key's windows with one model."""

    model: Model
    views: list[dict[str, Any]]  # Each view's largest totals, thresholds and probability.
    would_alert: bool  # Whether any window's detection probability exceeded its random draw.
    about_model: str = ""

    @property
    def chance(self) -> float:
        """The highest detection probability in any view."""
        return float(max((view["probability"] for view in self.views), default=0))


class _Day:
    """The time from the start of a UTC day up to `seconds`, with the models that scored it."""

    def __init__(self, store: Store, config: Config, seconds: int) -> None:
        self.store, self.start, self.end = store, seconds - seconds % DAY_SECONDS, seconds + 1
        self._draws = Draws(store.secret)
        self.tiers, ranking = DomainTiers(config), config.popular_domains
        self.starter = store.feedback.applied_to(store.models.load(0), seconds).for_ranking(ranking)
        self._watched_hours = [
            hour // HOUR_SECONDS
            for hour in range(self.start, self.end, HOUR_SECONDS)
            if (health := store.health.at(hour)) and health.queries
        ]
        self._first_model_at = min((d.seconds for d in store.models.decisions()), default=0)
        is_watched = seconds // HOUR_SECONDS in self._watched_hours
        model, self._about_model = _model_at(store, seconds, is_watched=is_watched)
        self._model = model.for_ranking(ranking)

    def tier_of(self, key: bytes) -> int:
        return UNLISTED if key[0] == CLIENT else self.tiers.tier(key[1:])

    def windows(self, key: bytes) -> np.ndarray:
        return self.store.history.windows_of(key, self.start, self.end)

    def score(self, key: bytes, windows: np.ndarray) -> _Scores:
        """Score a key's windows since its last verdict, and return the more suspicious result.

        The day's model scores all the windows. That model may have learned a baseline from this
        very traffic, so windows that no learned model monitored live are also scored by the starter
        model, as `train` scored them.
        """
        judged = [r.judged or 0 for r in self.store.incidents.of_key(key)]
        last_verdict = max((time for time in judged if time < self.end), default=0)
        windows = windows[windows["seconds"] >= last_verdict]  # A verdict resets the totals.
        is_watched = np.isin(windows["seconds"] // HOUR_SECONDS, self._watched_hours)
        unwatched = windows[~is_watched | (windows["seconds"] < self._first_model_at)]
        tier = self.tier_of(key)
        by_model = _score_windows(self._model, self._draws, key, tier, windows)
        by_starter = _score_windows(self.starter, self._draws, key, tier, unwatched)
        if (by_starter.would_alert, by_starter.chance) > (by_model.would_alert, by_model.chance):
            return replace(
                by_starter, about_model="That is the starter, by which a first `train` judges."
            )
        return replace(by_model, about_model=self._about_model)


def explain(store: Store, config: Config, key: bytes, seconds: int) -> dict[str, Any]:
    """Return a report on the key's traffic from the start of the UTC day up to `seconds`.

    A name below a domain stands for that domain. The report never reveals the value of a secret
    random draw.
    """
    day, health, name, zone = _Day(store, config, seconds), store.health.at(seconds), key[1:], None
    if key[0] != CLIENT:
        key = domain_key(registered_domain(name))
        zone = zone_holding(name, set(local_zone_names(config.local_zones)))
    scores = day.score(key, windows := day.windows(key))
    bytes_by_domain = (
        bytes_as_top_client(store, key, day.start, day.end) if key[0] == CLIENT else {}
    )
    largest = sorted(bytes_by_domain, key=lambda domain: (-bytes_by_domain[domain], domain))[
        :_SHOWN_DOMAINS
    ]
    all_involvements = involvements(store, key, day.start, day.end, bytes_by_domain)
    current = [involvement for involvement in all_involvements if _is_current(involvement, day)]
    current.sort(
        key=lambda involvement: (involvement.record.key == key, involvement.bytes or 0),
        reverse=True,
    )
    allowances = [
        allowance_text(allowance)
        for allowance in config.allowances
        if key[0] != CLIENT
        and seconds < allowance.ends_at()
        and _overlap(allowance.name(), key[1:])
    ]
    features = windows["features"].astype(float)
    queries, amount = int(features[:, QUERIES].sum()), float(features[:, BYTES].sum())
    charged = f"{queries:,} queries were charged {bytes_text(amount)} that day, up to then"
    has_verdict_baseline = any(
        verdict_baseline.key == key and verdict_baseline.last <= seconds
        for verdict_baseline in store.feedback.verdict_baselines()
    )
    if current:
        answer, why = (
            "incident",
            f"It was part of {'; and of '.join(map(_involvement_text, current))}.",
        )
    elif scores.would_alert:
        answer = "not watched"
        why = f"It would have opened an incident, but none is on record: {charged}. {_NO_RECORD}"
    elif unreported := [d for d in largest if _is_unreported(day, d, bytes_by_domain[d])]:
        answer, names = "not watched", ", ".join(map(key_text, unreported))
        why = f"Its queries under {names} would have opened an incident. {_NO_RECORD}"
    elif not len(windows) and not bytes_by_domain:
        answer, why = "not seen", _why_not_seen(store, key, day.start, seconds)
    elif chance := scores.chance:
        answer = "lost the draw"
        why = f"It was over the threshold, but dnsguard lost the draw, at {chance:.0%}: {charged}."
    elif allowances:
        answer = "allowed"
        why = f"It has an allowance. Beyond that, {charged}, which is below the threshold."
    else:
        verdict = ", which a benign verdict had raised" * has_verdict_baseline
        answer, why = "below the line", f"It was below the threshold{verdict}: {charged}."
    if key[0] == CLIENT and answer != "not seen":
        why += " A client's own totals leave out its queries under domains with a baseline."
    if not current and not has_verdict_baseline:
        why += _baseline_warning(day, config, key)
    if zone:
        note = (
            f"{name_text(name)} is in the local zone {name_text(zone)}, so it is not charged when "
            "it is asked of one of the site's resolvers."
        )
        why = note + f" As for what was charged to {key_text(key)}: {why}" * (answer != "not seen")
        answer = answer if answer in ("incident", "not watched") else "not charged"
    elif key[0] != CLIENT:
        why += f" {day.tiers.sentence(key[1:])}"
    return {
        KEY_KINDS[key[0]]: key_text(key),
        "at": time_text(seconds * SECOND, "seconds"),
        "answer": answer,
        "tier": None if key[0] == CLIENT else TIERS[day.tier_of(key)],
        "local_zone": zone and name_text(zone),
        "message": why,
        "incident": current[0].record.id if current else None,
        "incidents": list(map(_involvement_facts, all_involvements)),
        "domains": [
            {"domain": key_text(d), "bytes_charged": round(bytes_by_domain[d], 1)} for d in largest
        ],
        "queries": queries,
        "bytes_charged": round(amount, 1),
        "views": scores.views,
        "allowances": allowances,
        "model": {"generation": scores.model.generation, "note": scores.about_model},
        "health": health and asdict(health),
        "health_message": _health_text(health),
    }


def _is_current(involvement: Involvement, day: _Day) -> bool:
    """Return whether the key was a sender in an incident that is relevant to the day.

    Such an incident was open at the time asked about, or closed that day and not as benign.
    """
    closed = involvement.record.closed or day.end
    is_of_that_day = closed > day.start and involvement.record.verdict != "benign"
    return involvement.is_sender and (closed >= day.end or is_of_that_day)


def _involvement_text(involvement: Involvement) -> str:
    record = involvement.record
    under = "" if record.key[0] == CLIENT else f" under {key_text(record.key)}"
    amount = (
        f", with {bytes_text(involvement.bytes)}{under}"
        if involvement.bytes
        else under and f",{under}"
    )
    return f"incident {record.id}{amount}"


def _involvement_facts(involvement: Involvement) -> dict[str, Any]:
    facts = record_facts(involvement.record)
    return {name: facts[name] for name in ("id", "opened", "status", "domain", "verdict")} | {
        "queries": involvement.queries,
        "bytes_charged": involvement.bytes and round(involvement.bytes, 1),
        "incident_bytes_charged": facts["bytes_charged"],
    }


def _is_unreported(day: _Day, domain: bytes, client_bytes: float) -> bool:
    """Return whether a client had a large part in a domain's incident that is not on record.

    The domain's traffic must have been enough to open an incident, and `client_bytes` must be at
    least a tenth of the domain's bytes.
    """
    windows = day.windows(domain)
    is_large = client_bytes >= _SENDERS_SHARE * windows["features"][:, BYTES].sum()
    has_incident = any(
        (record.closed or day.end) > day.start and record.opened < day.end
        for record in day.store.incidents.of_key(domain)
    )
    return bool(is_large and not has_incident and day.score(domain, windows).would_alert)


def _baseline_warning(day: _Day, config: Config, key: bytes) -> str:
    """Return a warning if the key's baseline may have been learned from an attack, or else ""."""
    model = day.store.model().for_ranking(config.popular_domains)
    if key not in model.keys:
        return ""
    timeline, no_baseline = (
        Timeline.from_store(day.store, config),
        np.array([-1 - day.tier_of(key)]),
    )
    baselines = model.baselines[model.keys.index(key)].astype(float)
    spans = np.array([rule.view.seconds for rule in model.rules])
    is_in_doubt = key.hex() in model.learning.to_review or (
        bool(timeline.spans) and day.start < timeline.learning_end
    )
    if any(
        day.starter.probability(index, within.max(axis=0, keepdims=True, initial=0), no_baseline)[0]
        for index, rule in enumerate(day.starter.rules)
        for within in [baselines[spans <= rule.view.seconds]]
        if rule.view.key == KEY_KINDS[key[0]]
    ):
        fault = "which is over the starter's threshold"
    elif is_in_doubt and any(
        model.probability(index, own[None], no_baseline)[0] for index, own in enumerate(baselines)
    ):
        fault = "which would be over the threshold without it"
    else:
        return ""
    period = "after" if key in model.provisional else "in"
    return (
        f" Its baseline was learned from its own traffic {period} the learning period, {fault}. "
        "If that was an attack, keep it out of the model with `dnsguard model exclude`."
    )


def _overlap(first: bytes, second: bytes) -> bool:
    """Return whether two names are equal, or one is a subdomain of the other."""
    return all(
        a == b for a, b in zip(labels_of(first)[::-1], labels_of(second)[::-1], strict=False)
    )


def _model_at(store: Store, seconds: int, *, is_watched: bool) -> tuple[Model, str]:
    """Return the model that was active at `seconds`, and a sentence about that choice.

    If that model is no longer kept, or nothing was monitoring then, return today's active model.
    """
    generation = store.models.active_at(seconds)
    if is_watched and generation in (0, *store.models.kept()):
        model = store.feedback.applied_to(store.models.load(generation), seconds)
        return model, "It was active then."
    cause = (
        "The one that was active then is no longer kept"
        if is_watched
        else "Nothing was watching then"
    )
    return store.model(), f"{cause}, so this is the one that is active now."


def _score_windows(
    model: Model, draws: Draws, key: bytes, tier: int, windows: np.ndarray
) -> _Scores:
    """Score a key's 20-second windows in each of the model's views, as the detector would."""
    seconds, features = windows["seconds"].astype(np.int64), windows["features"].astype(float)
    rows, views, would_alert = np.repeat(model.rows_of([key], tier), len(windows)), [], False
    for index, rule in enumerate(model.rules):
        view = rule.view
        if view.key != KEY_KINDS[key[0]] or not len(windows):
            continue
        sums = np.cumsum(features, axis=0)
        totals = (
            sums - (sums - features)[np.searchsorted(seconds, seconds - seconds % view.seconds)]
        )
        totals[:, PEAKS], column = features[:, PEAKS], view.reward_column or BYTES
        chances = model.probability(index, totals, rows)
        for row in np.flatnonzero(chances).tolist():
            period = period_of(model, view.seconds, int(seconds[row]))
            would_alert = would_alert or draws.draw(key, period) < chances[row]
        bytes_threshold, burst_threshold = thresholds_of_key(model, index, int(rows[0]))
        views.append(
            {
                "name": view.name,
                "of_new_names": view.is_of_new_names,
                "bytes": round(totals[:, column].max(), 1),
                "baseline_bytes": round(model.baselines_at(index, rows[:1])[0, column], 1),
                "line_bytes": bytes_threshold and round(bytes_threshold, 1),
                "burst": view.certain_burst and round(totals[:, BURST].max(), 1),
                "line_burst": burst_threshold and round(burst_threshold, 1),
                "probability": round(float(chances.max()), 6),
            }
        )
    return _Scores(model, views, bool(would_alert))


def _why_not_seen(store: Store, key: bytes, day: int, seconds: int) -> str:
    why = "No traffic at all is on record for that day: none came, or it is no longer kept."
    if hours := sum(day <= first <= seconds for first, _ in store.history.spans()):
        watched = f"{hours} of that day's {(seconds - day) // HOUR_SECONDS + 1} hours up to then"
        subject = "from it" if key[0] == CLIENT else "under it"
        why = f"No query {subject} was seen. There is other traffic on record for {watched}."
    if earlier := [hour for hour, keys in store.history.keys_by_hour(0, day) if key in keys]:
        end = time_text(((earlier[-1] + 1) * HOUR_SECONDS - 1) * SECOND, "seconds")
        why += f" For the last hour in which it was seen before, give --at {end}."
    return why


def _health_text(health: Health | None) -> str:
    if not health or not (health.queries or health.unparsed or health.lost_packets):
        return "In that hour the daemon was not running, or nothing reached it."
    return (
        f"In that hour the daemon read {health.queries:,} queries, could not parse "
        f"{health.unparsed:,} records, and lost {health.lost_packets:,}."
    )
