"""Networks of addresses, as kernels match them."""

from collections.abc import Sequence

import numpy as np

from dnsguard.kernels import helper
from dnsguard.records import Network, address_words

NETWORK = np.dtype([("head", "i8"), ("tail", "i8"), ("head_mask", "i8"), ("tail_mask", "i8")])


def network_rows(networks: Sequence[Network]) -> np.ndarray:
    rows = []
    for network in networks:
        head_mask, tail_mask = address_words(str(network.netmask))
        mask = (-1, tail_mask | 0xFFFFFFFF) if network.version == 4 else (head_mask, tail_mask)
        rows.append((*address_words(str(network.network_address)), *mask))
    return np.array(rows, NETWORK)


@helper
def is_within(network: np.void, head: int, tail: int) -> bool:
    differs = head & network["head_mask"] ^ network["head"]
    return not differs | tail & network["tail_mask"] ^ network["tail"]
