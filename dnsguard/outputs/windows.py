"""One view's finished windows, with their features and verdicts, as lines of TSV or JSON."""

import json
from typing import TextIO

import numpy as np

from dnsguard.features.totals import Totals
from dnsguard.model import View
from dnsguard.outputs.text import key_text
from dnsguard.pipeline import Pipeline
from dnsguard.records import FEATURES, KEY_KINDS, WINDOW_SECONDS, Windows

_MOST_REMEMBERED_KEYS = 2**18


class WindowPrinter:
    """Give `add` the pipeline's closed windows, and call `flush` at the end."""

    def __init__(self, pipeline: Pipeline, view: View, out: TextIO, as_json: bool) -> None:
        self._pipeline, self._view, self._out, self._as_json = pipeline, view, out, as_json
        slots = len(pipeline.tables.meter.keys.rows)
        self._totals = Totals(KEY_KINDS.index(view.key), view.seconds, slots)
        self._lines = np.full(len(pipeline.model.keys) + 1, -1.0)  # Every total is worth a look.
        spans = [(rule.view.key, rule.view.seconds) for rule in pipeline.model.rules]
        self._rule = spans.index(span) if (span := (view.key, view.seconds)) in spans else None
        self._columns = ["start", view.key, *FEATURES, "probability", "flagged"]
        self._keys: dict[int, tuple[bytes, str]] = {}  # By hash: each key, and its text.
        self._start, self._latest = -1, dict[int, tuple[int, int, list[float], float]]()
        self._header = "" if as_json else "\t".join(self._columns) + "\n"

    def add(self, closed: Windows) -> None:
        looks = self._totals.add(closed, self._lines)
        hashes = looks.rows["key_hash"].tolist()
        if len(self._keys) > _MOST_REMEMBERED_KEYS:
            self._keys = {key_hash: self._keys[key_hash] for key_hash in self._latest}
        new = looks[np.array([key_hash not in self._keys for key_hash in hashes], bool)]
        for key_hash, key in dict(
            zip(new.rows["key_hash"].tolist(), new.keys(), strict=True)
        ).items():
            self._keys[key_hash] = key, key_text(key)
        starts = looks.seconds() // self._view.seconds * self._view.seconds
        chances = np.zeros(len(looks))
        if self._rule is not None:
            chances = self._pipeline.score(self._rule, looks).probabilities
        features = looks.rows["features"].tolist()
        for look in zip(starts.tolist(), hashes, features, chances.tolist(), strict=True):
            if look[0] != self._start or (
                self._view.seconds == WINDOW_SECONDS and look[1] in self._latest
            ):
                self.flush()
                self._start = look[0]
            self._latest[look[1]] = look

    def flush(self) -> None:
        detector, model = self._pipeline.detector, self._pipeline.model
        period = detector.period(model, self._view.seconds, self._start)
        lines = [self._header]
        for start, key_hash, (
            queries,
            length,
            entropy,
            special,
            charged,
            burst,
        ), chance in self._latest.values():
            key, text = self._keys[key_hash]
            is_flagged = chance > 0 and detector.draws.draw(key, period) < chance
            if self._as_json:
                counts = int(queries), int(length), entropy, int(special)
                values = (start, text, *counts, charged, burst, chance, is_flagged)
                lines.append(json.dumps(dict(zip(self._columns, values, strict=True))) + "\n")
            else:
                lines.append(
                    f"{start}\t{text}\t{queries:.0f}\t{length:.0f}\t{entropy:.6f}\t{special:.0f}\t"
                    f"{charged:.3f}\t{burst:.3f}\t{chance:.6g}\t{is_flagged:d}\n"
                )
        self._out.write("".join(lines))
        self._header, self._latest = "", {}
