"""Mix thefts into held-out traffic, and measure how surely and how soon a model detects each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dnsguard.core.keys import domain_key
from dnsguard.core.times import SECOND, WINDOW_SECONDS
from dnsguard.evaluate.attacks import as_queries
from dnsguard.evaluate.malware import Theft
from dnsguard.evaluate.simulation import ChargeCounter, Simulation
from dnsguard.model.model import STARTER_PATH, Model

_WINDOW = WINDOW_SECONDS * SECOND


@dataclass(frozen=True)
class Detection:
    """One model against one theft.

    The time and the payload are means over the draws that open an incident, and None if no draw
    does. They run to the end of the 20-second window in which the incident opens.
    """

    incident_probability: float
    seconds_until_detection: float | None
    payload_bytes_until_detection: float | None


@dataclass(frozen=True)
class TheftResult:
    family: str
    activity: str
    domains: int
    queries: int
    seconds: float
    payload_bytes: int
    charged_bytes: float  # What the meter charged to the theft's domains.
    untrained: Detection
    trained: Detection


def detection_of(theft: Theft, ends: np.ndarray, passing: np.ndarray) -> Detection:
    """Return a theft's detection, given its chance of being undetected as each window ends."""
    chances = -np.diff(passing, prepend=1)
    if not chances.any():
        return Detection(0.0, None, None)
    sent = np.cumsum([0, *(message.payload_bytes for message in theft.messages)])
    return Detection(
        float(1 - passing[-1]),
        float(np.average((ends - theft.times[0]) / SECOND, weights=chances)),
        float(np.average(sent[np.searchsorted(theft.times, ends)], weights=chances)),
    )


def _window_ends(theft: Theft) -> np.ndarray:
    return (np.unique(theft.times // _WINDOW) + 1) * _WINDOW


def run_thefts(simulation: Simulation, model: Model, thefts: Sequence[Theft]) -> list[TheftResult]:
    """Return each theft's result under the starter and under `model`.

    The benign traffic is replayed only until the last theft ends.
    """
    queries, benign = as_queries(thefts, simulation.benign), simulation.benign
    end = max(_window_ends(theft)[-1] for theft in thefts)
    shortened = replace(simulation, benign=benign[: np.searchsorted(benign.rows["time"], end)])
    counter = ChargeCounter()
    untrained = shortened.replay(Model.load(STARTER_PATH), (), queries)
    trained = shortened.replay(model, (), queries, counter.add)
    return [
        TheftResult(
            theft.shape.family,
            theft.shape.activity,
            len(theft.domains),
            len(theft.times),
            float(theft.times[-1] - theft.times[0]) / SECOND,
            sum(message.payload_bytes for message in theft.messages),
            sum(counter.charged[domain_key(domain)] for domain in theft.domains),
            detection_of(theft, ends, untrained.passing(theft, ends - 1)),
            detection_of(theft, ends, trained.passing(theft, ends - 1)),
        )
        for theft in thefts
        for ends in [_window_ends(theft)]
    ]
