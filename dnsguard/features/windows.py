"""Charged queries to 20-second windows by key."""

from collections.abc import Iterator
from typing import Annotated, NamedTuple

import numpy as np

from dnsguard.core.batch import ANSWER, Batch, Queries
from dnsguard.core.checkpoint import Checkpoint
from dnsguard.core.keys import CLIENT, DOMAIN
from dnsguard.core.names import MAX_NAME
from dnsguard.core.rows import rows_at
from dnsguard.core.times import SECOND, WINDOW_SECONDS
from dnsguard.core.windows import (
    BURST,
    BYTES,
    ENTROPY,
    LENGTH,
    QUERIES,
    SPECIAL,
    WINDOW,
    WindowRows,
    Windows,
)
from dnsguard.features.meter.charge import Charges, is_redundant_forward
from dnsguard.features.qname import NameRows, ParsedNames
from dnsguard.features.top_clients import add_to_top_clients
from dnsguard.jit import Bytes, Floats, inline, kernel
from dnsguard.jit.hashmap import HashMap, map_get
from dnsguard.jit.memory import aligned
from dnsguard.jit.primitives import BLOCK, append_bytes, copy_bytes, to_i64
from dnsguard.jit.set_associative import tag_of

MAX_OPEN_WINDOWS = 2**17  # Past this, the open ones close early, and their keys start new ones.
_WINDOW = WINDOW_SECONDS * SECOND
_OPEN_TEXT = MAX_OPEN_WINDOWS * 2**8

_PLACE = np.dtype(
    [
        ("now", "i8"),
        ("window_end", "i8"),
        ("late_queries", "i8"),
        ("first_open", "i8"),  # The windows before this row are closed.
        ("windows", "i8"),
        ("bursts", "i8"),
        ("text", "i8"),
    ]
)


class _Buffers(NamedTuple):
    windows: WindowRows  # First the closed ones that are not handed over yet, then the open ones.
    costliest: Floats  # For each window, what its name cost.
    bursts: WindowRows  # Copies of windows, taken as their bursts crossed the line.
    text: Bytes
    rows_by_slot: Annotated[np.ndarray, np.int32]  # Stale, unless that window has the key's hash.
    place: Annotated[np.ndarray, _PLACE]


class ChargedBatch(NamedTuple):
    batch: Batch
    names: ParsedNames
    charges: np.ndarray

    def at(self, rows: np.ndarray) -> "ChargedBatch":
        """Pick some of the queries by index."""
        names = self.names._replace(rows=rows_at(self.names.rows, rows))
        return ChargedBatch(
            self.batch[rows], names, rows_at(self.charges.reshape(-1, 2), rows).ravel()
        )


class WindowResults(NamedTuple):
    """What some queries led to. It is valid only until the next step."""

    closed: Windows
    bursts: Windows


@inline
def _tick(place: np.void, time: int) -> None:
    if time >= place["window_end"]:
        place["window_end"], place["first_open"] = time - time % _WINDOW + _WINDOW, place["windows"]
    elif time < place["window_end"] - _WINDOW:  # It counts in the open window, so is not lost.
        place["late_queries"] += 1
    place["now"] = max(place["now"], time)


@inline
def _add(
    buffers: _Buffers,
    charge: np.void,
    kind: int,
    query: np.void,
    text: np.ndarray,
    name: np.void,
    client_tag: int,
) -> None:
    place, row = buffers.place[0], to_i64(buffers.rows_by_slot[charge["slot"]])
    is_opening = not (
        place["first_open"] <= row < place["windows"]
        and buffers.windows[row]["key_hash"] == charge["key_hash"]
    )
    if is_opening:
        row = buffers.rows_by_slot[charge["slot"]] = place["windows"]
        place["windows"] += 1
        buffers.windows[row] = buffers.bursts[len(buffers.bursts) - 1]  # That one stays blank.
    window, amount = buffers.windows[row], charge["bytes"]
    if is_opening:
        window["key_hash"], window["kind"] = charge["key_hash"], kind
        window["slot"], window["baseline_row"] = charge["slot"], charge["baseline_row"]
        window["client_tags"][0] = client_tag
        window["client_hi"], window["client_lo"] = query["client_hi"], query["client_lo"]
    if is_opening or (charge["burst"] and amount > buffers.costliest[row]):
        buffers.costliest[row], window["start"] = amount, place["text"]
        window["name_length"], window["key_length"] = query["name_length"], name["key_length"]
        append_bytes(
            text, query["start"], to_i64(query["name_length"]), buffers.text, place["text"]
        )
        place["text"] += query["name_length"]
    window["time"], features = place["now"], window["features"]
    features[BYTES] += amount
    if kind == DOMAIN and is_redundant_forward(query, charge):
        return
    features[QUERIES] += 1
    features[LENGTH] += max(to_i64(query["name_length"]) - 1, 0)
    features[ENTROPY] += name["entropy"]
    features[SPECIAL] += name["special"]
    add_to_top_clients(window, client_tag, query["client_hi"], query["client_lo"], amount)
    before = features[BURST]
    features[BURST] = max(before, charge["burst"])
    if before < charge["burst_threshold"] <= charge["burst"]:
        buffers.bursts[place["bursts"]] = window
        place["bursts"] += 1


@kernel
def _add_all(
    rows: Queries, text: Bytes, names: NameRows, charges: Charges, buffers: _Buffers
) -> int:
    """Add queries until the buffers are full, and return how many."""
    place = buffers.place[0]
    for index in range(len(rows)):
        if (
            place["windows"] + 2 > len(buffers.windows)
            or place["bursts"] + 3 > len(buffers.bursts)
            or place["text"] + 2 * MAX_NAME + BLOCK > len(buffers.text)
        ):
            return index
        if rows[index]["content"] == ANSWER:
            continue
        _tick(place, rows[index]["time"])
        if place["windows"] - place["first_open"] >= MAX_OPEN_WINDOWS:
            place["first_open"] = place["windows"]
        tag = tag_of(charges[2 * index + CLIENT]["key_hash"])
        for kind in range(DOMAIN, CLIENT + 1):
            if charges[2 * index + kind]["slot"]:
                _add(buffers, charges[2 * index + kind], kind, rows[index], text, names[index], tag)
    return len(rows)


@kernel
def _drop_closed(buffers: _Buffers, spare_text: Bytes) -> int:
    """Move the open windows to the front."""
    place, size = buffers.place[0], 0
    closed = place["first_open"]
    for row in range(place["windows"] - closed):
        buffers.windows[row] = buffers.windows[closed + row]
        buffers.costliest[row] = buffers.costliest[closed + row]
        window = buffers.windows[row]
        buffers.rows_by_slot[window["slot"]] = row
        length = to_i64(window["name_length"])
        append_bytes(buffers.text, window["start"], length, spare_text, size)
        window["start"], size = size, size + length
    copy_bytes(spare_text, 0, size, buffers.text, 0)
    place["windows"] -= closed
    place["first_open"], place["bursts"], place["text"] = 0, 0, size
    return 0


@kernel
def _look_up_baselines(windows: WindowRows, baselines: HashMap) -> int:
    for row in range(len(windows)):
        windows[row]["baseline_row"] = map_get(baselines, windows[row]["key_hash"])
    return 0


class Windower:
    def __init__(self, key_slots: int, *, is_late: bool = False) -> None:
        """A pipeline has one for current traffic, and one that `is_late` for backlogs."""
        prefix = "open_late" if is_late else "open"
        self._saved_rows, self._saved_names = f"{prefix}_windows", f"{prefix}_names"
        rows, text = MAX_OPEN_WINDOWS + 2**14, _OPEN_TEXT + 2**20
        self._spare_text = np.empty(text, np.uint8)
        self._buffers = _Buffers(
            aligned(rows, WINDOW),
            np.empty(rows),
            np.zeros(2**12, WINDOW),
            np.empty(text, np.uint8),
            np.zeros(key_slots, np.int32),
            np.zeros(1, _PLACE),
        )
        self._buffers.bursts["is_late"][-1] = is_late  # Each new window starts as this row.
        self._place = self._buffers.place[0]

    @property
    def late_queries(self) -> int:
        return int(self._place["late_queries"])

    @property
    def now(self) -> int:
        return int(self._place["now"])

    @property
    def window_start(self) -> int:
        return int(self._place["window_end"]) - _WINDOW

    def checkpoint(self) -> Checkpoint:
        """The open windows, between two batches."""
        buffers, count = self._buffers, self._place["windows"]
        rows = buffers.windows[:count].copy()
        names = Windows(rows, buffers.text).names()
        rows["start"] = np.cumsum(rows["name_length"], dtype=int) - rows["name_length"]
        return {self._saved_rows: rows, self._saved_names: np.frombuffer(b"".join(names), np.uint8)}

    def resume(self, checkpoint: Checkpoint) -> None:
        if (rows := checkpoint.get(self._saved_rows)) is not None and len(rows):
            buffers, text = self._buffers, checkpoint[self._saved_names]
            _tick(self._place, int(rows["time"].max()))
            buffers.windows[: len(rows)], buffers.costliest[: len(rows)] = rows, 0
            buffers.rows_by_slot[rows["slot"]] = np.arange(len(rows))
            buffers.text[: len(text)] = text
            self._place["windows"], self._place["text"] = len(rows), len(text)

    def rewind(self) -> None:
        """Once all is closed, so that the next query may be of any time."""
        self._place["now"] = self._place["window_end"] = 0

    def set_baselines(self, baselines: HashMap) -> None:
        _look_up_baselines(self._buffers.windows[: self._place["windows"]], baselines)

    def add(self, charged: ChargedBatch) -> Iterator[WindowResults]:
        (batch, names, charges), done = charged, 0
        while True:
            rest = batch.rows[done:], batch.text, names.rows[done:], charges[2 * done :]
            done += _add_all(*rest, self._buffers)
            if done == len(batch) and batch.watermark >= self._place["window_end"]:
                _tick(self._place, batch.watermark)
            yield from self._hand_over()
            if done == len(batch):
                return

    def close(self) -> Iterator[WindowResults]:
        """Close the open windows now, as at the end of the input."""
        self._place["first_open"] = self._place["windows"]
        yield from self._hand_over()

    def _hand_over(self) -> Iterator[WindowResults]:
        buffers, place = self._buffers, self._place
        closed, bursts = buffers.windows[: place["first_open"]], buffers.bursts[: place["bursts"]]
        if len(closed) or len(bursts) or place["text"] > _OPEN_TEXT:
            yield WindowResults(Windows(closed, buffers.text), Windows(bursts, buffers.text))
            _drop_closed(buffers, self._spare_text)
