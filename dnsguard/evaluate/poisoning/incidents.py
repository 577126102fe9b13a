"""Open and store incidents as the daemon does, so that a retrain withholds the flagged traffic.

Withheld traffic was flagged and has no verdict yet, so it gives no baseline.
"""

from dnsguard.core.batch import Batch
from dnsguard.detect.detector import Detector, ScoredWindows
from dnsguard.detect.stored_incidents import save_incident
from dnsguard.ingest.sink import BATCH_ROWS
from dnsguard.model.model import Model
from dnsguard.pipeline import Pipeline
from dnsguard.store.store import Store


class ChanceDetector(Detector):
    """The real detector, which also keeps the highest probability that each key has faced."""

    def __init__(self, secret: bytes) -> None:
        super().__init__(secret)
        self.chances: dict[bytes, float] = {}

    def discounted_probability(
        self, model: Model, scored: ScoredWindows, row: int, seconds: int
    ) -> float:
        probability = super().discounted_probability(model, scored, row, seconds)
        (key,) = scored.windows[row : row + 1].keys()
        self.chances[key] = max(self.chances.get(key, 0), probability)
        return probability


def run_and_store_incidents(pipeline: Pipeline, queries: Batch, store: Store | None) -> None:
    """Run queries through a pipeline, and save its incidents if there is a store."""
    for alert in pipeline.run(queries.slices(BATCH_ROWS)):
        if store and alert.action in ("opened", "closed"):
            save_incident(store, alert.incident, None if alert.opens else alert.seconds)
    for incident in pipeline.take_changed_incidents():
        if store:
            save_incident(store, incident)
