"""Queries to 20-second windows by key: each query is charged to its domain and to its client."""

import ipaddress
import math
from collections.abc import Iterator, Sequence
from typing import Annotated, NamedTuple

import numpy as np

from dnsguard.features.case import observe_case, randomises_case
from dnsguard.features.hashing import hash_client, tag_of
from dnsguard.features.keys import (
    USED_SLOTS,
    Baselines,
    add_key,
    baseline_row,
    bytes_today,
    expect_key,
    find_key,
)
from dnsguard.features.leaders import credit
from dnsguard.features.meter import Meter, charge_choice_of_domain, charge_domain, charge_envelope
from dnsguard.features.names import Names
from dnsguard.features.tree import expect
from dnsguard.kernels import Bytes, Floats, Ints, helper, kernel
from dnsguard.kernels.primitives import copy_bytes, wide
from dnsguard.records import (
    BURST,
    BYTES,
    CLIENT,
    DAY_SECONDS,
    DOMAIN,
    ENTROPY,
    GARBAGE,
    HOUR_SECONDS,
    LENGTH,
    MAX_NAME,
    QUERIES,
    QUESTION,
    SECOND,
    SPECIAL,
    WINDOW,
    WINDOW_SECONDS,
    Batch,
    Queries,
    WindowRows,
    Windows,
    address_words,
)

BURST_SECONDS = 120
MAX_OPEN_WINDOWS = 2**17  # Past this, the open ones close early, and their keys start new ones.
_WINDOW = WINDOW_SECONDS * SECOND
_ORDINARY_ENVELOPE = 48  # Flags, EDNS, a cookie and a client subnet fit in this many bytes.
_HANDED_TO_DOMAIN = 500  # Past this burst the domain's own rule takes over from the client's.
_AHEAD = 8

NETWORK = np.dtype([("head", "i8"), ("tail", "i8"), ("head_mask", "i8"), ("tail_mask", "i8")])

CLOCK = np.dtype(
    [
        ("now", "i8"),
        ("window_end", "i8"),
        ("started", "i8"),
        ("first_open", "i8"),  # Windows are numbered from 1, over all that were ever opened.
        ("opened", "i8"),
        ("late_queries", "i8"),
    ]
)


class Buffers(NamedTuple):
    """Rows of windows: first the closed ones that are not handed over yet, then the open ones."""

    windows: WindowRows
    costliest: Floats  # For each window, what its name cost.
    bursts: WindowRows  # Copies of windows, taken as their bursts crossed the line.
    text: Bytes
    filled: Ints


WINDOW_ROWS, BURST_ROWS, TEXT_BYTES = range(3)


class Site(NamedTuple):
    resolvers: Annotated[np.ndarray, NETWORK]
    baselines: Baselines
    burst_lines: Floats  # For a domain and a client with no baseline, then by baseline row.
    learning_seconds: int


def network_table(networks: Sequence[ipaddress.IPv4Network | ipaddress.IPv6Network]) -> np.ndarray:
    rows = []
    for network in networks:
        head_mask, tail_mask = address_words(str(network.netmask))
        mask = (-1, tail_mask | 0xFFFFFFFF) if network.version == 4 else (head_mask, tail_mask)
        rows.append((*address_words(str(network.network_address)), *mask))
    return np.array([*rows, (0, 0, -1, -1)], NETWORK)  # A log may not name the server.


@helper
def _is_resolver(site: Site, query: np.void) -> bool:
    for index in range(len(site.resolvers)):
        network = site.resolvers[index]
        head = query["server_head"] & network["head_mask"] ^ network["head"]
        if not head | query["server_tail"] & network["tail_mask"] ^ network["tail"]:
            return True
    return False


@helper
def _look_up_baseline(site: Site, key: np.void) -> None:
    row = key["baseline_row"] = baseline_row(site.baselines, key["hash"])
    key["burst_line"] = site.burst_lines[row + 2 if row >= 0 else key["kind"]]


@helper
def _slot(meter: Meter, site: Site, key_hash: int, kind: int, now: int, spared: int) -> int:
    slot = find_key(meter.keys, key_hash)
    if not slot:
        slot = add_key(meter.keys, key_hash, now, spared)
        meter.keys.rows[slot]["kind"] = kind
        _look_up_baseline(site, meter.keys.rows[slot])
    return slot


@helper
def _is_familiar(site: Site, key: np.void, clock: np.void) -> bool:
    if len(site.baselines.hashes):
        return bool(key["baseline_row"] >= 0)
    # Until a model lists them, those known for a day, or for half of the time watched, will do.
    age = min((clock["now"] - clock["started"]) // 2, DAY_SECONDS * SECOND)
    learning_end = clock["started"] + site.learning_seconds * SECOND
    return bool(key["first_seconds"] * SECOND < min(clock["now"] - age, learning_end))


@helper
def _tick(clock: np.void, time: int) -> None:
    if time >= clock["window_end"]:
        clock["window_end"] = time - time % _WINDOW + _WINDOW
        clock["first_open"] = clock["opened"] + 1
    elif time < clock["window_end"] - _WINDOW:  # It counts in the open window, so is not lost.
        clock["late_queries"] += 1
    clock["now"] = max(clock["now"], time)


@helper
def _add(
    key: np.void,
    slot: int,
    clock: np.void,
    buffers: Buffers,
    query: np.void,
    text: np.ndarray,
    name: np.void,
    client_tag: int,
    amount: float,
    new_amount: float,
) -> None:
    """Add a query that was charged `amount` bytes, `new_amount` of them to the burst."""
    filled, now = buffers.filled, clock["now"]
    is_opening = key["window"] < clock["first_open"]
    if is_opening:
        clock["opened"] += 1
        filled[WINDOW_ROWS] += 1
        key["window"] = clock["opened"]
    row = filled[WINDOW_ROWS] - 1 - (clock["opened"] - key["window"])
    window = buffers.windows[row]
    features = window["features"]
    if is_opening:
        buffers.windows[row], buffers.costliest[row] = buffers.bursts[-1], -1  # That one is blank.
        window["key_hash"], window["kind"], window["slot"] = key["hash"], key["kind"], slot
        window["baseline_row"] = key["baseline_row"]
        window["client_tags"][0] = client_tag
        window["client_head"], window["client_tail"] = query["client_head"], query["client_tail"]
        key["day_bytes"] = bytes_today(key, now)
    if amount > buffers.costliest[row] and (is_opening or new_amount):
        buffers.costliest[row], window["start"] = amount, filled[TEXT_BYTES]
        window["name_length"], window["key_length"] = query["name_length"], name["key_length"]
        copy_bytes(text, query["start"], query["name_length"], buffers.text, filled[TEXT_BYTES])
        filled[TEXT_BYTES] += query["name_length"]
    window["time"] = key["last_time"] = now
    key["day_bytes"] += amount
    features[QUERIES] += 1
    features[LENGTH] += max(wide(query["name_length"]) - 1, 0)
    features[ENTROPY] += name["entropy"]
    features[SPECIAL] += name["special"]
    features[BYTES] += amount
    credit(window, client_tag, query["client_head"], query["client_tail"], amount)
    if new_amount:
        decay = math.exp((key["burst_time"] - now) / (BURST_SECONDS * SECOND))
        key["burst"], key["burst_time"] = key["burst"] * decay + new_amount, now
        is_crossing = features[BURST] < key["burst_line"] <= key["burst"]
        features[BURST] = max(features[BURST], key["burst"])
        if is_crossing:
            buffers.bursts[filled[BURST_ROWS]] = buffers.windows[row]
            filled[BURST_ROWS] += 1


@kernel
def _charge(
    rows: Queries,
    text: Bytes,
    names: Names,
    meter: Meter,
    site: Site,
    clocks: Annotated[np.ndarray, CLOCK],
    buffers: Buffers,
) -> int:
    """Charge queries until the buffers are full, and return how many."""
    clock, keys, filled = clocks[0], meter.keys, buffers.filled
    for index in range(len(rows)):
        if (
            filled[WINDOW_ROWS] + 2 > len(buffers.windows)
            or filled[BURST_ROWS] + 3 > len(buffers.bursts)
            or filled[TEXT_BYTES] + 2 * MAX_NAME > len(buffers.text)
        ):
            return index
        if index + _AHEAD < len(rows):
            coming = names.rows[index + _AHEAD]
            expect_key(keys, coming["key_hash"])
            expect(meter.tree, coming["key_hash"])
            expect(meter.tree, coming["hash"])
        query, name = rows[index], names.rows[index]
        _tick(clock, query["time"])
        if clock["opened"] - clock["first_open"] >= MAX_OPEN_WINDOWS:
            clock["first_open"] = clock["opened"] + 1
        client_hash = hash_client(meter.hash_key, query["client_head"], query["client_tail"])
        client_slot = _slot(meter, site, client_hash, CLIENT, clock["now"], 0)
        client, tag = keys.rows[client_slot], tag_of(client_hash)

        client_bits = 8.0 * query["unread_bytes"]
        new_bits = client_bits if query["content"] == GARBAGE else 0.0
        if query["content"] == QUESTION:
            slot = _slot(meter, site, name["key_hash"], DOMAIN, clock["now"], client_slot)
            key = keys.rows[slot]
            observe_case(client, name)
            is_random = randomises_case(client)
            bits, is_new = charge_domain(meter, slot, query, text, name, names.paths, not is_random)
            _add(key, slot, clock, buffers, query, text, name, tag, bits / 8, is_new * bits / 8)

            envelope_bits, is_new_envelope = charge_envelope(meter, client_slot, query, text)
            # Uncharged case would be a free channel for whoever poses as such a source.
            client_bits += envelope_bits + is_random * name["letters"]
            if is_new_envelope:
                new_bits += 8 * max(query["envelope_length"] - _ORDINARY_ENVELOPE, 0)
            is_direct = not _is_resolver(site, query)
            if is_direct:  # A cookie ends at the server, so it can leak only if that is outside.
                client_bits += 8 * query["cookie_bytes"]
            if is_direct or not name["has_suffix"] or not _is_familiar(site, key, clock):
                choice, is_new_key = charge_choice_of_domain(meter, client_slot, query, text, name)
                client_bits += bits + choice
                if not name["has_suffix"] and key["burst"] < _HANDED_TO_DOMAIN:
                    new_bits += is_new * bits + is_new_key * choice
        # Even a client that costs nothing gets a window now and then, so that history knows it.
        if client_bits or client["last_time"] < clock["now"] - HOUR_SECONDS * SECOND:
            amount = client_bits / 8
            _add(client, client_slot, clock, buffers, query, text, name, tag, amount, new_bits / 8)
    return len(rows)


@kernel
def _drop_closed(closed: int, buffers: Buffers, spare_text: Bytes) -> int:
    """Move the open windows to the front."""
    filled, size = buffers.filled, 0
    for row in range(filled[WINDOW_ROWS] - closed):
        buffers.windows[row] = buffers.windows[closed + row]
        buffers.costliest[row], window = buffers.costliest[closed + row], buffers.windows[row]
        copy_bytes(buffers.text, window["start"], window["name_length"], spare_text, size)
        window["start"], size = size, size + window["name_length"]
    copy_bytes(spare_text, 0, size, buffers.text, 0)
    filled[WINDOW_ROWS], filled[BURST_ROWS], filled[TEXT_BYTES] = (
        filled[WINDOW_ROWS] - closed,
        0,
        size,
    )
    return 0


@kernel
def _apply_baselines(meter: Meter, site: Site, buffers: Buffers) -> int:
    for slot in range(1, int(meter.keys.counters[USED_SLOTS]) + 1):
        _look_up_baseline(site, meter.keys.rows[slot])
    for row in range(buffers.filled[WINDOW_ROWS]):
        window = buffers.windows[row]
        window["baseline_row"] = baseline_row(site.baselines, window["key_hash"])
    return 0


class Step(NamedTuple):
    """What some queries led to. It is valid only until the next step."""

    closed: Windows
    bursts: Windows


class Windower:
    """Call `use` before the first batch."""

    def __init__(self, meter: Meter, clock: np.ndarray) -> None:
        self._meter, self._clock = meter, clock
        rows, text = MAX_OPEN_WINDOWS + 2**14, MAX_OPEN_WINDOWS * 2**8 + 2**20
        self._spare_text = np.empty(text, np.uint8)
        self._buffers = Buffers(
            np.empty(rows, WINDOW),
            np.empty(rows),
            np.zeros(2**12, WINDOW),
            np.empty(text, np.uint8),
            np.zeros(3, np.int64),
        )
        clock["first_open"] = 1

    def resume(self) -> None:
        """Fit tables that were just restored, which hold no open window, to the site."""
        self._clock["first_open"] = self._clock["opened"] + 1
        self.use(self._site)

    def use(self, site: Site) -> None:
        self._site = site
        _apply_baselines(self._meter, site, self._buffers)

    def add(self, batch: Batch, names: Names) -> Iterator[Step]:
        if len(batch) and not self._clock["started"][0]:
            self._clock["started"] = batch.rows["time"][0]
        done = 0
        while True:
            done += _charge(
                batch.rows[done:],
                batch.text,
                Names(names.rows[done:], names.paths),
                *(self._meter, self._site, self._clock, self._buffers),
            )
            if done == len(batch) and batch.until >= self._clock["window_end"][0]:
                _tick(self._clock[0], batch.until)
            yield from self._hand_over()
            if done == len(batch):
                return

    def close(self) -> Iterator[Step]:
        """Close the open windows now, as at the end of the input."""
        self._clock["first_open"] = self._clock["opened"] + 1
        yield from self._hand_over()

    def _hand_over(self) -> Iterator[Step]:
        buffers, clock = self._buffers, self._clock[0]
        closed = buffers.filled[WINDOW_ROWS] - (clock["opened"] + 1 - clock["first_open"])
        bursts = buffers.bursts[: buffers.filled[BURST_ROWS]]
        if closed or len(bursts) or buffers.filled[TEXT_BYTES] > MAX_OPEN_WINDOWS * 2**8:
            yield Step(
                Windows(buffers.windows[:closed], buffers.text), Windows(bursts, buffers.text)
            )
            _drop_closed(closed, buffers, self._spare_text)
