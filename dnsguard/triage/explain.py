"""Why a domain or a client had no incident at some time, or which ones it was part of."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from dnsguard.config import Config
from dnsguard.core.formatting import bytes_text, time_text
from dnsguard.core.health import Health
from dnsguard.core.keys import CLIENT, KEY_KINDS, key_text
from dnsguard.core.names import labels_of
from dnsguard.core.times import DAY_SECONDS, HOUR_SECONDS, SECOND
from dnsguard.core.windows import BURST, BYTES, QUERIES
from dnsguard.detect.draws import Draws, period_of
from dnsguard.model.model import Model
from dnsguard.model.thresholds import thresholds_of_key
from dnsguard.render.incidents import record_facts
from dnsguard.render.status import allowance_text
from dnsguard.store.store import Store
from dnsguard.store.timeline import Timeline
from dnsguard.triage.involvement import Involvement, bytes_as_top_client, involvements

_NO_RECORD = "That traffic was given to `train`, or the incident is past its retention."
_SHOWN_DOMAINS, _SENDERS_SHARE = 5, 0.1


@dataclass(frozen=True)
class _Judgement:
    """Some of a key's windows under one model."""

    model: Model
    views: list[dict[str, Any]]  # Each view's worst look.
    is_beaten: bool  # Whether any look beat its draw.
    about_model: str = ""

    @property
    def chance(self) -> float:
        return float(max((view["probability"] for view in self.views), default=0))


class _Day:
    """From the start of a UTC day up to a time, with the rules that judged its traffic."""

    def __init__(self, store: Store, seconds: int) -> None:
        self.store, self.start, self.end = store, seconds - seconds % DAY_SECONDS, seconds + 1
        self._draws = Draws(store.secret)
        self.starter = store.feedback.applied_to(store.models.load(0), seconds)
        self._watched_hours = [
            hour // HOUR_SECONDS
            for hour in range(self.start, self.end, HOUR_SECONDS)
            if (health := store.health.at(hour)) and health.queries
        ]
        self._first_model_at = min((d.seconds for d in store.models.decisions()), default=0)
        is_watched = seconds // HOUR_SECONDS in self._watched_hours
        self._model, self._about_model = _model_then(store, seconds, is_watched=is_watched)

    def windows(self, key: bytes) -> np.ndarray:
        return self.store.history.windows_of(key, self.start, self.end)

    def judge(self, key: bytes, windows: np.ndarray) -> _Judgement:
        """Traffic that no learned model watched is also judged as `train` judged it.

        The model may have learned a baseline from that very traffic, and so pass all of it.
        """
        judged = [r.judged or 0 for r in self.store.incidents.of_key(key)]
        afresh = max((time for time in judged if time < self.end), default=0)
        windows = windows[windows["seconds"] >= afresh]  # A verdict starts the key's totals again.
        is_watched = np.isin(windows["seconds"] // HOUR_SECONDS, self._watched_hours)
        unwatched = windows[~is_watched | (windows["seconds"] < self._first_model_at)]
        by_model = _judged(self._model, self._draws, key, windows)
        by_starter = _judged(self.starter, self._draws, key, unwatched)
        if (by_starter.is_beaten, by_starter.chance) > (by_model.is_beaten, by_model.chance):
            return replace(by_starter, about_model="That is the starter, by which `train` judges.")
        return replace(by_model, about_model=self._about_model)


def explain(store: Store, config: Config, key: bytes, seconds: int) -> dict[str, Any]:
    """From the start of that UTC day up to `seconds`. It never tells a draw."""
    day, health = _Day(store, seconds), store.health.at(seconds)
    judgement = day.judge(key, windows := day.windows(key))
    led = bytes_as_top_client(store, key, day.start, day.end) if key[0] == CLIENT else {}
    largest = sorted(led, key=lambda domain: (-led[domain], domain))[:_SHOWN_DOMAINS]
    all_parts = involvements(store, key, day.start, day.end, led)
    current = [part for part in all_parts if _is_current(part, day)]
    current.sort(key=lambda part: (part.record.key == key, part.bytes or 0), reverse=True)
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
    is_lessened = any(
        verdict_baseline.key == key and verdict_baseline.last <= seconds
        for verdict_baseline in store.feedback.verdict_baselines()
    )
    if current:
        answer, why = "incident", f"It was part of {'; and of '.join(map(_part_text, current))}."
    elif judgement.is_beaten:
        answer = "not watched"
        why = f"It would have opened an incident, but none is on record: {charged}. {_NO_RECORD}"
    elif unreported := [d for d in largest if _is_unreported(day, d, led[d])]:
        answer, names = "not watched", ", ".join(map(key_text, unreported))
        why = f"Its queries under {names} would have opened an incident. {_NO_RECORD}"
    elif not len(windows) and not led:
        answer, why = "not seen", _why_not_seen(store, key, day.start, seconds)
    elif chance := judgement.chance:
        answer = "lost the draw"
        why = f"It was over the line, but dnsguard lost the draw, at {chance:.0%}: {charged}."
    elif allowances:
        answer = "allowed"
        why = f"It has an allowance. Beyond that, {charged}, which is below the line."
    else:
        verdict = ", which a benign verdict had raised" * is_lessened
        answer, why = "below the line", f"It was below the line{verdict}: {charged}."
    if key[0] == CLIENT and answer != "not seen":
        why += " A client's own totals leave out its queries under domains with a baseline."
    if not current and not is_lessened:
        why += _about_baseline(day, config, key)
    return {
        KEY_KINDS[key[0]]: key_text(key),
        "at": time_text(seconds * SECOND, "seconds"),
        "answer": answer,
        "message": why,
        "incident": current[0].record.id if current else None,
        "incidents": list(map(_part_facts, all_parts)),
        "domains": [{"domain": key_text(d), "bytes_charged": round(led[d], 1)} for d in largest],
        "queries": queries,
        "bytes_charged": round(amount, 1),
        "views": judgement.views,
        "allowances": allowances,
        "model": {"generation": judgement.model.generation, "note": judgement.about_model},
        "health": health and asdict(health),
        "health_message": _about_health(health),
    }


def _is_current(part: Involvement, day: _Day) -> bool:
    """Whether the incident was open then, or had closed that day and not as benign."""
    closed = part.record.closed or day.end
    is_of_that_day = closed > day.start and part.record.verdict != "benign"
    return part.is_sender and (closed >= day.end or is_of_that_day)


def _part_text(part: Involvement) -> str:
    record = part.record
    under = "" if record.key[0] == CLIENT else f" under {key_text(record.key)}"
    amount = f", with {bytes_text(part.bytes)}{under}" if part.bytes else under and f",{under}"
    return f"incident {record.id}{amount}"


def _part_facts(part: Involvement) -> dict[str, Any]:
    facts = record_facts(part.record)
    return {name: facts[name] for name in ("id", "opened", "status", "domain", "verdict")} | {
        "queries": part.queries,
        "bytes_charged": part.bytes and round(part.bytes, 1),
        "incident_bytes_charged": facts["bytes_charged"],
    }


def _is_unreported(day: _Day, domain: bytes, led: float) -> bool:
    """Whether a client had a large part in what would have been this domain's incident."""
    windows = day.windows(domain)
    is_large = led >= _SENDERS_SHARE * windows["features"][:, BYTES].sum()
    has_incident = any(
        (record.closed or day.end) > day.start and record.opened < day.end
        for record in day.store.incidents.of_key(domain)
    )
    return bool(is_large and not has_incident and day.judge(domain, windows).is_beaten)


def _about_baseline(day: _Day, config: Config, key: bytes) -> str:
    """A sentence if the key's baseline may have been learned from an attack, or else nothing."""
    model, timeline = day.store.model(), Timeline.from_store(day.store, config)
    if key not in model.keys:
        return ""
    baselines, none = model.baselines[model.keys.index(key)].astype(float), np.array([-1])
    is_in_doubt = key.hex() in model.learning.to_review or (
        bool(timeline.spans) and day.start < timeline.learning_end
    )
    if any(
        day.starter.probability(index, baselines.max(axis=0, keepdims=True), none)[0]
        for index, rule in enumerate(day.starter.rules)
        if rule.view.key == KEY_KINDS[key[0]]
    ):
        fault = "which is over the starter's line"
    elif is_in_doubt and any(
        model.probability(index, own[None], none)[0] for index, own in enumerate(baselines)
    ):
        fault = "which would be over the line without it"
    else:
        return ""
    return (
        f" Its baseline was learned from its own traffic in the learning period, {fault}. "
        "If that was an attack, keep it out of the model with `dnsguard model exclude`."
    )


def _overlap(first: bytes, second: bytes) -> bool:
    return all(
        a == b for a, b in zip(labels_of(first)[::-1], labels_of(second)[::-1], strict=False)
    )


def _model_then(store: Store, seconds: int, *, is_watched: bool) -> tuple[Model, str]:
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


def _judged(model: Model, draws: Draws, key: bytes, windows: np.ndarray) -> _Judgement:
    seconds, features = windows["seconds"].astype(np.int64), windows["features"].astype(float)
    rows, views, is_beaten = np.repeat(model.rows_of([key]), len(windows)), [], False
    for index, rule in enumerate(model.rules):
        view = rule.view
        if view.key != KEY_KINDS[key[0]] or not len(windows):
            continue
        sums = np.cumsum(features, axis=0)
        totals = (
            sums - (sums - features)[np.searchsorted(seconds, seconds - seconds % view.seconds)]
        )
        totals[:, BURST] = features[:, BURST]
        chances = model.probability(index, totals, rows)
        for row in np.flatnonzero(chances).tolist():
            period = period_of(model, view.seconds, int(seconds[row]))
            is_beaten = is_beaten or draws.draw(key, period) < chances[row]
        for_bytes, for_burst = thresholds_of_key(model, index, int(rows[0]))
        views.append(
            {
                "name": view.name,
                "bytes": round(totals[:, BYTES].max(), 1),
                "baseline_bytes": round(model.baselines_at(index, rows[:1])[0, BYTES], 1),
                "line_bytes": for_bytes and round(for_bytes, 1),
                "burst": view.certain_burst and round(totals[:, BURST].max(), 1),
                "line_burst": for_burst and round(for_burst, 1),
                "probability": round(float(chances.max()), 6),
            }
        )
    return _Judgement(model, views, bool(is_beaten))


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


def _about_health(health: Health | None) -> str:
    if not health or not (health.queries or health.unparsed or health.lost_packets):
        return "In that hour the daemon was not running, or nothing reached it."
    return (
        f"In that hour the daemon read {health.queries:,} queries, could not parse "
        f"{health.unparsed:,} records, and lost {health.lost_packets:,}."
    )
