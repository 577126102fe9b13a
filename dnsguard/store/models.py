"""The state's models, and the decisions that say which one is active."""

import sqlite3
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from dnsguard.errors import InputError
from dnsguard.model.bounds import bounds_of
from dnsguard.model.model import STARTER_PATH, Model
from dnsguard.store.database import transaction
from dnsguard.store.files import write_atomically

KEPT_MODELS = 10

Action = Literal["promoted", "refused", "rolled-back", "imported", "pinned", "unpinned"]
_PINNING = ("rolled-back", "imported", "pinned")


@dataclass(frozen=True)
class Decision:
    id: int
    seconds: int
    action: Action
    generation: int
    reason: str
    leak_bound: float | None  # Of that generation.


_NO_DECISION = Decision(0, 0, "promoted", 0, "", None)


class Models:
    def __init__(self, database: sqlite3.Connection, folder: Path) -> None:
        self._database, self._folder = database, folder

    def _decisions(self, clauses: str) -> list[Decision]:
        query = "SELECT id, seconds, action, generation, reason, leak_bound FROM decisions"
        return [Decision(*row) for row in self._database.execute(f"{query} {clauses}")]

    def decisions(self) -> list[Decision]:
        return self._decisions("ORDER BY id")

    def _last(self, condition: str) -> Decision:
        found = self._decisions(f"WHERE {condition} ORDER BY id DESC LIMIT 1")
        return found[0] if found else _NO_DECISION

    def last_retrain(self) -> Decision:
        return self._last("action IN ('promoted', 'refused')")

    def active_decision(self) -> Decision:
        """The one that names the active model."""
        return self._last("action != 'refused'")

    @property
    def is_pinned(self) -> bool:
        return self.active_decision().action in _PINNING

    def unreported(self) -> list[Decision]:
        return self._decisions("WHERE NOT is_reported ORDER BY id")

    def mark_reported(self, decision: Decision) -> None:
        self._database.execute("UPDATE decisions SET is_reported = 1 WHERE id = ?", (decision.id,))

    def _path(self, generation: int) -> Path:
        return self._folder / f"{generation:06}.npz" if generation else STARTER_PATH

    @staticmethod
    def files_in(folder: Path) -> list[Path]:
        return sorted(path for path in folder.glob("*.npz") if path.stem.isdigit())

    def kept(self) -> list[int]:
        return [int(path.stem) for path in self.files_in(self._folder)]

    def load(self, generation: int) -> Model:
        """As it was learned."""
        if generation not in (0, self.active_decision().generation, *(kept := self.kept())):
            listed = ", ".join(map(str, [0, *kept]))
            raise InputError(f"The state keeps no model {generation}. Give one of: {listed}.")
        return Model.load(self._path(generation))

    def add(self, model: Model, action: Action, reason: str, seconds: int) -> Decision:
        """Keep a new model. A pin refuses what would have been promoted."""
        with transaction(self._database):
            if action == "promoted" and self.is_pinned:
                pinned = self.active_decision().generation
                action, reason = "refused", f"Model {pinned} is pinned."
            (last,) = self._database.execute("SELECT max(generation) FROM decisions").fetchone()
            model = replace(model, generation=(last or 0) + 1)
            write_atomically(self._path(model.generation), model.save, is_of_state=True)
            decision = self.decide(model, action, reason, seconds)
        self._delete_old()
        return decision

    def decide(self, model: Model, action: Action, reason: str, seconds: int) -> Decision:
        facts = seconds, action, model.generation, reason, bounds_of(model).leak
        cursor = self._database.execute(
            "INSERT INTO decisions VALUES (NULL, ?, ?, ?, ?, ?, 0)", facts
        )
        return Decision(cursor.lastrowid or 0, *facts)

    def previously_active(self) -> int | None:
        """The newest model that was once active, and is older than the one that is."""
        served = {d.generation for d in self.decisions() if d.action != "refused"}
        active = self.active_decision().generation
        return max((g for g in served.intersection(self.kept()) if g < active), default=None)

    def active_at(self, seconds: int) -> int:
        return self._last(f"action != 'refused' AND seconds <= {seconds:d}").generation

    def rewrite(self, change: Callable[[Model], Model]) -> None:
        for generation in self.kept():
            write_atomically(
                self._path(generation), change(self.load(generation)).save, is_of_state=True
            )

    def delete_oldest(self) -> bool:
        """Whether there was one besides the active one."""
        spare = [g for g in self.kept() if g != self.active_decision().generation]
        if spare:
            self._path(spare[0]).unlink(missing_ok=True)
        return bool(spare)

    def _delete_old(self) -> None:
        """Refused ones do not push out those that served, so a long pin loses nothing."""
        newest_first = self.decisions()[::-1]
        served = dict.fromkeys(d.generation for d in newest_first if d.action != "refused")
        newest = max(decision.generation for decision in newest_first)
        for generation in set(self.kept()) - set(list(served)[:KEPT_MODELS]):
            if generation < newest:
                self._path(generation).unlink(missing_ok=True)
