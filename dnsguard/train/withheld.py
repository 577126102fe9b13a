"""The traffic that is kept out of the baselines because it was flagged and has no verdict yet."""

from typing import NamedTuple

from dnsguard.core.keys import CLIENT
from dnsguard.store.store import Store


class Withheld(NamedTuple):
    """One key's traffic between two times, in epoch seconds."""

    key: bytes
    first: int
    last: int
    # True for a client that was flagged for rotating over domains. Those domains are withheld
    # themselves, so only its `new_bytes` is cut, to an amount that no model flags.
    is_only_new_bytes: bool


def withheld_traffic(store: Store) -> list[Withheld]:
    """Return the days on which each incident with no verdict was flagged.

    A benign verdict lets the traffic be learned, and any other makes an exclusion of it.
    """
    return [
        Withheld(record.key, *record.flagged_days, record.is_of_new_names and is_client)
        for record in store.incidents.all()
        for is_client in [record.key[0] == CLIENT]
        if record.verdict is None
    ]
