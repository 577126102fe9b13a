"""Collect the evidence of incidents. Other code uses only the names that are exported here.

`lookback` keeps recent queries. When an incident opens, the `collector` has the kernel in
`accumulate` add up the key's queries in a page of the `buffer`, and moves that page into the
incident's `evidence` whenever an event or a save needs it.
"""

from dnsguard.detect.evidence.accumulate import (
    EXACT_SUBTREE_NAMES,
    SUBTREE_LEVELS,
    SUBTREE_SAMPLE_STRIDE,
)
from dnsguard.detect.evidence.collector import EvidenceCollector
from dnsguard.detect.evidence.evidence import SHOWN_CLIENTS, Evidence
from dnsguard.detect.evidence.lookback import ChargedRows

__all__ = [
    "EXACT_SUBTREE_NAMES",
    "SHOWN_CLIENTS",
    "SUBTREE_LEVELS",
    "SUBTREE_SAMPLE_STRIDE",
    "ChargedRows",
    "Evidence",
    "EvidenceCollector",
]
