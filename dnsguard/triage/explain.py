"""Why a domain or a client had no incident at some time, or which one it had."""

from dataclasses import asdict
from typing import Any

import numpy as np

from dnsguard.config import Config
from dnsguard.detect.detector import period_of
from dnsguard.detect.draws import Draws
from dnsguard.model import Model
from dnsguard.outputs.status import allowance_text
from dnsguard.outputs.text import bytes_text, key_text, time_text
from dnsguard.records import (
    BURST,
    BYTES,
    CLIENT,
    DAY_SECONDS,
    HOUR_SECONDS,
    KEY_KINDS,
    QUERIES,
    SECOND,
    WINDOW_SECONDS,
    Health,
    labels_of,
)
from dnsguard.store import Store
from dnsguard.store.incidents import Record
from dnsguard.triage.records import load_incident

_NO_RECORD = "That traffic was given to `train`, or the incident is past its retention."


def explain(store: Store, config: Config, key: bytes, seconds: int) -> dict[str, Any]:
    """From the start of that UTC day up to `seconds`. It never tells a draw."""
    day, health = seconds - seconds % DAY_SECONDS, store.health.at(seconds)
    windows = store.history.windows_of(key, day, seconds + 1)
    model, about_model = _model_then(store, seconds, is_watched=bool(health and health.queries))
    # A verdict starts the key's totals again.
    judged = [r.judged for r in store.incidents.of_key(key) if r.judged and r.judged <= seconds]
    counted = windows[windows["seconds"] >= max(judged, default=0)]
    views, is_beaten = _looks(model, Draws(store.secret), key, counted)
    chance = max((view["probability"] for view in views), default=0)
    incident = _incident_at(store, key, seconds)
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
        lesson.key == key and lesson.last <= seconds for lesson in store.guidance.lessons()
    )
    if incident:
        answer, why = "incident", f"It was part of incident {incident.id}."
    elif not len(windows):
        answer, why = "not seen", _why_not_seen(store, key, day, seconds)
    elif is_beaten:
        answer = "not watched"
        why = f"It would have opened an incident, but none is on record: {charged}. {_NO_RECORD}"
    elif chance:
        answer = "lost the draw"
        why = f"It was over the line, but dnsguard lost the draw, at {chance:.0%}: {charged}."
    elif allowances:
        answer, why = (
            "allowed",
            f"It has an allowance. Beyond that, {charged}, which is below the line.",
        )
    else:
        verdict = ", which a benign verdict had raised" * is_lessened
        answer, why = "below the line", f"It was below the line{verdict}: {charged}."
    return {
        KEY_KINDS[key[0]]: key_text(key),
        "at": time_text(seconds * SECOND, "seconds"),
        "answer": answer,
        "message": why,
        "incident": incident and incident.id,
        "queries": queries,
        "bytes_charged": round(amount, 1),
        "views": views,
        "allowances": allowances,
        "model": {"generation": model.generation, "note": about_model},
        "health": health and asdict(health),
        "health_message": _about_health(health),
    }


def _overlap(first: bytes, second: bytes) -> bool:
    return all(
        a == b for a, b in zip(labels_of(first)[::-1], labels_of(second)[::-1], strict=False)
    )


def _model_then(store: Store, seconds: int, *, is_watched: bool) -> tuple[Model, str]:
    generation = store.models.in_force_at(seconds)
    if is_watched and generation in (0, *store.models.kept()):
        model = store.guidance.applied_to(store.models.load(generation), seconds)
        return model, "It was in force then."
    cause = "The one in force then is no longer kept" if is_watched else "Nothing was watching then"
    return store.model(), f"{cause}, so this is the one in force now."


def _looks(
    model: Model, draws: Draws, key: bytes, windows: np.ndarray
) -> tuple[list[dict[str, Any]], bool]:
    """Each view's worst look, and whether any look beat its draw."""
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
        allowances = model.allowances(index, rows[:1])
        value = rule.cover_value if rows[0] >= 0 and not rule.net else rule.value
        views.append(
            {
                "name": view.name,
                "bytes": round(totals[:, BYTES].max(), 1),
                "baseline_bytes": round(model.baselines_at(index, rows[:1])[0, BYTES], 1),
                "line_bytes": value and round(allowances[0, BYTES] + value, 1),
                "burst": view.certain_burst and round(totals[:, BURST].max(), 1),
                "line_burst": view.certain_burst
                and round(float(rule.burst_line(allowances[:, BURST])[0]), 1),
                "probability": round(float(chances.max()), 6),
            }
        )
    return views, bool(is_beaten)


def _incident_at(store: Store, key: bytes, seconds: int) -> Record | None:
    """Its own, or for a client, one of a domain that names it."""

    def was_open(record: Record) -> bool:
        start = record.opened - record.opened % WINDOW_SECONDS
        return start <= seconds <= (record.closed or seconds)

    if own := list(filter(was_open, store.incidents.of_key(key))):
        return own[-1]
    if key[0] != CLIENT:
        return None
    for record in filter(was_open, store.incidents.listed()):
        if key[1:].hex() in load_incident(store, record).told_clients:
            return record
    return None


def _why_not_seen(store: Store, key: bytes, day: int, seconds: int) -> str:
    hours = sum(day <= first <= seconds for first, _ in store.history.spans())
    if not hours:
        return "No traffic at all is on record for that day: none came, or it is no longer kept."
    watched = f"{hours} of that day's {(seconds - day) // HOUR_SECONDS + 1} hours up to then"
    subject = "from it" if key[0] == CLIENT else "under it"
    return f"No query {subject} was seen. There is other traffic on record for {watched}."


def _about_health(health: Health | None) -> str:
    if not health or not (health.queries or health.unparsed or health.lost_packets):
        return "In that hour the daemon was not running, or nothing reached it."
    return (
        f"In that hour the daemon read {health.queries:,} queries, could not parse "
        f"{health.unparsed:,} records, and lost {health.lost_packets:,}."
    )
