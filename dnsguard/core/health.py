"""The health of the capture, which the leak bound depends on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Health:
    """What weakened the leak bound over some span of time."""

    lost_packets: int = 0
    largest_evicted_bytes: float = 0.0
    case_randomisers: int = 0  # The number of clients that randomise letter case (0x20).
    queries: int = 0  # Only the daemon counts `queries` and `unparsed`.
    unparsed: int = 0
