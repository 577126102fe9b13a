"""Add the windows of input files to a history that may already hold the same or later hours."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from dnsguard.config import Config
from dnsguard.core.batch import Batch
from dnsguard.core.checkpoint import Checkpoint, is_by_slot
from dnsguard.core.times import HOUR_SECONDS, SECOND, WINDOW_SECONDS
from dnsguard.detect.incident import Incident
from dnsguard.detect.stored_incidents import load_open_incidents, save_incident
from dnsguard.errors import InputError
from dnsguard.model.model import STARTER_PATH, Model
from dnsguard.pipeline import Pipeline
from dnsguard.store.feedback import FOREVER
from dnsguard.store.history import Chunk
from dnsguard.store.recorder import HistoryRecorder
from dnsguard.store.store import Store
from dnsguard.store.timeline import record_learning_end

log = logging.getLogger(__name__)


class Recording:
    """One pass over input files, which stores their windows in the history.

    What a query is charged depends on all that its meter saw before, so the choice of meter
    matters.
    """

    def __init__(self, store: Store, config: Config) -> None:
        self._store, self._config = store, replace(config, pseudonyms=store.has_pseudonyms(config))
        self._recorder, self._model = HistoryRecorder(self._save), _active_model(store, config)
        self._hours_before = store.history.meter_starts()
        self._stored_hours, self._refused_hours = set[int](), set[int]()
        # For each incident that is left out, the id of the stored parent that takes its children.
        self._stand_ins: dict[str | None, str | None] = {}
        self.pipeline, self.incidents = self._new_pipeline(), list[bytes]()

    def _new_pipeline(self) -> Pipeline:
        store, on_closed = self._store, self._recorder.add
        still_open = load_open_incidents(store)
        return Pipeline(self._config, self._model, store.secret, on_closed, incidents=still_open)

    def read(self, batches: Iterable[Batch]) -> None:
        """Meter the batches and store their windows. Save a checkpoint unless the state's is later.

        The state's saved meter takes over where the input passes the end of that meter's traffic.
        If the input starts before the saved meter started, a new meter charges all of the input.
        """
        rest = filter(len, batches)
        if not (first := next(rest, None)):
            return
        checkpoint, start = self._store.checkpoint(), int(first.rows["time"][0])
        self.pipeline.resume(checkpoint, start)
        batches, clock = itertools.chain([first], rest), checkpoint and checkpoint["clock"][0]
        if not clock or self.pipeline.stats().meter_time or start < clock["started"]:
            self._run(batches)
        else:
            earlier, later = _split(batches, int(clock["now"]))
            self._run(earlier)
            if not (first := next(later, None)):
                return
            self.pipeline = self._new_pipeline()
            self._run(itertools.chain([first], later), checkpoint)
        if not clock or clock["now"] <= self.pipeline.stats().meter_time:
            positions = {name: a for name, a in (checkpoint or {}).items() if not is_by_slot(name)}
            self._store.save_checkpoint(positions | self.pipeline.checkpoint())

    def _run(self, batches: Iterable[Batch], checkpoint: Checkpoint | None = None) -> None:
        for alert in self.pipeline.run(batches, checkpoint):
            if alert.action in ("opened", "closed"):
                self._save_incident(alert.incident, None if alert.opens else alert.seconds)
        for incident in self.pipeline.take_changed_incidents():
            self._save_incident(incident)
        self._recorder.flush()

    def _save_incident(self, incident: Incident, closed: int | None = None) -> None:
        """Store an incident and its children, unless the state has one for the same traffic.

        A child whose parent is left out joins the stored incident that stands for the parent, or
        stands alone if that incident is closed.
        """
        if not self._config.baseline_multiple:  # With no baselines, there is nothing to withhold.
            return
        for member in incident.members:
            records, opened = self._store.incidents.of_key(member.key), member.opened // SECOND
            if member.id not in [record.id for record in records]:
                same = [r for r in records if r.flagged_days[0] <= opened < (r.closed or FOREVER)]
                if same:
                    self._stand_ins[member.id] = (
                        None if same[0].closed else same[0].parent or same[0].id
                    )
                    continue
                self.incidents.append(member.key)
            parent = self._stand_ins.get(member.parent, member.parent)
            save_incident(self._store, replace(member, parent=parent, children=[]), closed)

    def _save(self, chunk: Chunk) -> None:
        started = self.pipeline.stats().meter_started // SECOND
        chunk = replace(chunk, meter_started=started - started % WINDOW_SECONDS)
        refused = self._store.history.add_after_learning(chunk)
        hours = self._refused_hours if refused else self._stored_hours
        hours.update((chunk.windows["seconds"][:1] // HOUR_SECONDS).tolist())

    def log_what_was_left_out(self) -> None:
        """Log the hours and windows that were refused, repeated, skipped or given out of order."""
        if self._refused_hours:
            log.warning(
                "The state's learning period is over, so the traffic from before its end is left "
                "out: %d of the input's hours. To learn from that, train a new state.",
                len(self._refused_hours),
            )
        if repeated := self._stored_hours & self._hours_before.keys():
            log.info(
                "The state already had %d of the input's hours. What is the same counts once.",
                len(repeated),
            )
        if self._recorder.skipped:
            log.warning(
                "A flood passed the history's limits, so %s windows are left out. The time in "
                "which they came does not count as history.",
                f"{self._recorder.skipped:,}",
            )
        new = self._stored_hours - repeated
        if new and min(new) < max(self._hours_before, default=0):
            log.info(
                "Later hours were trained first, and were charged as if nothing came before them. "
                "For the bounds of logs in order, give all of them to one `dnsguard train`, with "
                "a new state if the learning period is over."
            )


def _active_model(store: Store, config: Config) -> Model:
    """Return the model that would judge the traffic in the daemon, or else the starter."""
    with suppress(InputError):  # A damaged model must not stop the training that replaces it.
        if config.baseline_multiple and (model := store.model()).draw == "day":
            return model
    return Model.load(STARTER_PATH)


def _split(batches: Iterator[Batch], time: int) -> tuple[Iterator[Batch], Iterator[Batch]]:
    """Split the batches before the first row that is later than `time`.

    Read the first iterator to its end before the second.
    """
    remainder: list[Batch] = []

    def earlier() -> Iterator[Batch]:
        for batch in batches:
            if len(later := np.flatnonzero(batch.rows["time"] > time)):
                remainder.append(batch[later[0] :])
                yield batch[: later[0]]
                return
            yield batch

    return earlier(), itertools.chain(remainder, batches)


def record_history(
    batches: Iterable[Batch], store: Store, config: Config
) -> tuple[Pipeline, list[bytes]]:
    """Store the windows of the batches in the history, as the daemon would have.

    The incidents that the active model opens are stored too. Return the pipeline and their keys.
    """
    record_learning_end(store, config)
    recording = Recording(store, config)
    recording.read(batches)
    recording.log_what_was_left_out()
    record_learning_end(store, config)
    return recording.pipeline, recording.incidents
