"""Stores the model files, and the log of decisions that says which model is active."""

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
    """An entry in the log of what was done with each model generation, and why."""

    id: int
    seconds: int
    action: Action
    generation: int
    reason: str
    leak_bound: float | None  # The leak bound of the model that `generation` names.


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
        """Return the latest promotion or refusal, or a placeholder with id 0 if there is none."""
        return self._last("action IN ('promoted', 'refused')")

    def active_decision(self) -> Decision:
        """Return the decision that names the active model. Generation 0 is the starter model."""
        return self._last("action != 'refused'")

    @property
    def is_pinned(self) -> bool:
        return self.active_decision().action in _PINNING

    def unreported(self) -> list[Decision]:
        """Return the decisions for which no event has been emitted yet."""
        return self._decisions("WHERE NOT is_reported ORDER BY id")

    def mark_reported(self, decision: Decision) -> None:
        self._database.execute("UPDATE decisions SET is_reported = 1 WHERE id = ?", (decision.id,))

    def _path(self, generation: int) -> Path:
        return self._folder / f"{generation:06}.npz" if generation else STARTER_PATH

    @staticmethod
    def files_in(folder: Path) -> list[Path]:
        return sorted(path for path in folder.glob("*.npz") if path.stem.isdigit())

    def kept(self) -> list[int]:
        """Return the generations whose files are on disk, oldest first."""
        return [int(path.stem) for path in self.files_in(self._folder)]

    def load(self, generation: int) -> Model:
        """Return a model as it was trained, without analysts' feedback applied."""
        if generation not in (0, self.active_decision().generation, *(kept := self.kept())):
            listed = ", ".join(map(str, [0, *kept]))
            raise InputError(f"The state keeps no model {generation}. Give one of: {listed}.")
        return Model.load(self._path(generation))

    def add(self, model: Model, action: Action, reason: str, seconds: int) -> Decision:
        """Store a model as the next generation, log the decision, and delete old models.

        While a model is pinned, a promotion is logged as a refusal.
        """
        with transaction(self._database):
            if action == "promoted" and self.is_pinned:
                pinned = self.active_decision().generation
                action, reason = "refused", f"Model {pinned} is pinned."
            (last,) = self._database.execute("SELECT max(generation) FROM decisions").fetchone()
            model = replace(model, generation=(last or 0) + 1)
            write_atomically(self._path(model.generation), model.save, owned_by_state=True)
            decision = self.decide(model, action, reason, seconds)
        self._delete_old()
        return decision

    def decide(self, model: Model, action: Action, reason: str, seconds: int) -> Decision:
        """Log a decision about a stored model. Any action but "refused" activates the model."""
        facts = seconds, action, model.generation, reason, bounds_of(model).leak
        cursor = self._database.execute(
            "INSERT INTO decisions VALUES (NULL, ?, ?, ?, ?, ?, 0)", facts
        )
        return Decision(cursor.lastrowid or 0, *facts)

    def previously_active(self) -> int | None:
        """Return the newest kept generation that was once active and precedes the active one."""
        served = {d.generation for d in self.decisions() if d.action != "refused"}
        active = self.active_decision().generation
        return max((g for g in served.intersection(self.kept()) if g < active), default=None)

    def active_at(self, seconds: int) -> int:
        """Return the generation that was active at the time `seconds`."""
        return self._last(f"action != 'refused' AND seconds <= {seconds:d}").generation

    def rewrite(self, change: Callable[[Model], Model]) -> None:
        """Replace each stored model with the result of `change`."""
        for generation in self.kept():
            write_atomically(
                self._path(generation), change(self.load(generation)).save, owned_by_state=True
            )

    def delete_oldest(self) -> bool:
        """Delete the oldest model that is not active, and return whether there was one."""
        spare = [g for g in self.kept() if g != self.active_decision().generation]
        if spare:
            self._path(spare[0]).unlink(missing_ok=True)
        return bool(spare)

    def _delete_old(self) -> None:
        """Delete all models but the newest, and the last KEPT_MODELS that were active.

        Refused models do not count towards the limit, so a long pin evicts no model that was
        active.
        """
        newest_first = self.decisions()[::-1]
        served = dict.fromkeys(d.generation for d in newest_first if d.action != "refused")
        newest = max(decision.generation for decision in newest_first)
        for generation in set(self.kept()) - set(list(served)[:KEPT_MODELS]):
            if generation < newest:
                self._path(generation).unlink(missing_ok=True)
