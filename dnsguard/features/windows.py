"""Aggregates charged queries into 20-second windows, one for each domain and each client."""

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
    NEW_BYTES,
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
from dnsguard.jit.primitives import BLOCK, copy_bytes, copy_padded, to_i64
from dnsguard.jit.set_associative import tag_of

# Past this many, the open windows close early, and their keys start new windows.
MAX_OPEN_WINDOWS = 2**17
_WINDOW = WINDOW_SECONDS * SECOND
_OPEN_TEXT = MAX_OPEN_WINDOWS * 2**8

_STATE = np.dtype(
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
    windows: WindowRows  # The closed windows that are not yet yielded, then the open windows.
    name_costs: Floats  # For each window, the bytes charged for the name that the window keeps.
    bursts: WindowRows  # Copies of windows, taken as their bursts crossed the threshold.
    text: Bytes
    # The window of each key slot. An entry is stale unless its window is open with the key's hash.
    rows_by_slot: Annotated[np.ndarray, np.int32]
    state: Annotated[np.ndarray, _STATE]


class ChargedBatch(NamedTuple):
    """A batch with its parsed names and two charges a query: the domain's, then the client's."""

    batch: Batch
    names: ParsedNames
    charges: np.ndarray

    def at(self, rows: np.ndarray) -> "ChargedBatch":
        """Return the queries at the given indexes."""
        names = self.names._replace(rows=rows_at(self.names.rows, rows))
        return ChargedBatch(
            self.batch[rows], names, rows_at(self.charges.reshape(-1, 2), rows).ravel()
        )


class WindowResults(NamedTuple):
    """The windows that just closed, and copies of windows whose burst just crossed its threshold.

    The arrays are valid only until the iterator that yielded them is advanced.
    """

    closed: Windows
    bursts: Windows


@inline
def _advance_clock(state: np.void, time: int) -> None:
    """Advance the clock to `time`, and close the open windows if their 20 seconds have ended."""
    if time >= state["window_end"]:
        state["window_end"], state["first_open"] = time - time % _WINDOW + _WINDOW, state["windows"]
    elif time < state["window_end"] - _WINDOW:  # A late query counts in the open window.
        state["late_queries"] += 1
    state["now"] = max(state["now"], time)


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
    """Add one query's charge and features to its key's window, opening the window if needed."""
    state, row = buffers.state[0], to_i64(buffers.rows_by_slot[charge["slot"]])
    is_opening = not (
        state["first_open"] <= row < state["windows"]
        and buffers.windows[row]["key_hash"] == charge["key_hash"]
    )
    if is_opening:
        row = buffers.rows_by_slot[charge["slot"]] = state["windows"]
        state["windows"] += 1
        buffers.windows[row] = buffers.bursts[len(buffers.bursts) - 1]  # The last row stays blank.
    window, amount = buffers.windows[row], charge["bytes"]
    if is_opening:
        window["key_hash"], window["kind"] = charge["key_hash"], kind
        window["slot"], window["baseline_row"] = charge["slot"], charge["baseline_row"]
        window["client_tags"][0], window["tier"] = client_tag, name["tier"] * (kind == DOMAIN)
        window["client_hi"], window["client_lo"] = query["client_hi"], query["client_lo"]
    if is_opening or (charge["burst"] and amount > buffers.name_costs[row]):
        buffers.name_costs[row], window["start"] = amount, state["text"]
        window["name_length"], window["key_length"] = query["name_length"], name["key_length"]
        copy_padded(text, query["start"], to_i64(query["name_length"]), buffers.text, state["text"])
        state["text"] += query["name_length"]
    window["time"], features = state["now"], window["features"]
    features[BYTES] += amount
    if kind == DOMAIN and is_redundant_forward(query, charge):
        return
    features[QUERIES] += 1
    features[LENGTH] += max(to_i64(query["name_length"]) - 1, 0)
    features[ENTROPY] += name["entropy"]
    features[SPECIAL] += name["special"]
    add_to_top_clients(window, client_tag, query["client_hi"], query["client_lo"], amount)
    features[NEW_BYTES] = max(features[NEW_BYTES], charge["new_bytes"])
    before = features[BURST]
    features[BURST] = max(before, charge["burst"])
    if before < charge["burst_threshold"] <= charge["burst"]:
        buffers.bursts[state["bursts"]] = window
        state["bursts"] += 1


@kernel
def _add_all(
    rows: Queries, text: Bytes, names: NameRows, charges: Charges, buffers: _Buffers
) -> int:
    """Add queries to their windows until the buffers are full, and return the number added."""
    state = buffers.state[0]
    for index in range(len(rows)):
        if (
            state["windows"] + 2 > len(buffers.windows)
            or state["bursts"] + 3 > len(buffers.bursts)
            or state["text"] + 2 * MAX_NAME + BLOCK > len(buffers.text)
        ):
            return index
        if rows[index]["content"] == ANSWER:
            continue
        _advance_clock(state, rows[index]["time"])
        if state["windows"] - state["first_open"] >= MAX_OPEN_WINDOWS:
            state["first_open"] = state["windows"]
        tag = tag_of(charges[2 * index + CLIENT]["key_hash"])
        for kind in range(DOMAIN, CLIENT + 1):
            if charges[2 * index + kind]["slot"]:
                _add(buffers, charges[2 * index + kind], kind, rows[index], text, names[index], tag)
    return len(rows)


@kernel
def _drop_closed(buffers: _Buffers, spare_text: Bytes) -> int:
    """Discard the closed windows and the bursts, and move the open windows to the front."""
    state, size = buffers.state[0], 0
    closed = state["first_open"]
    for row in range(state["windows"] - closed):
        buffers.windows[row] = buffers.windows[closed + row]
        buffers.name_costs[row] = buffers.name_costs[closed + row]
        window = buffers.windows[row]
        buffers.rows_by_slot[window["slot"]] = row
        length = to_i64(window["name_length"])
        copy_padded(buffers.text, window["start"], length, spare_text, size)
        window["start"], size = size, size + length
    copy_bytes(spare_text, 0, size, buffers.text, 0)
    state["windows"] -= closed
    state["first_open"], state["bursts"], state["text"] = 0, 0, size
    return 0


@kernel
def _look_up_baselines(windows: WindowRows, baselines: HashMap) -> int:
    for row in range(len(windows)):
        found = map_get(baselines, windows[row]["key_hash"])
        windows[row]["baseline_row"] = found if found >= 0 else -1 - to_i64(windows[row]["tier"])
    return 0


class Windower:
    def __init__(self, key_slots: int, *, is_late: bool = False) -> None:
        """A pipeline has a windower for current traffic, and one with `is_late` for backlogs."""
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
            np.zeros(1, _STATE),
        )
        self._buffers.bursts["is_late"][-1] = is_late  # Each new window starts as this row.
        self._state = self._buffers.state[0]

    @property
    def late_queries(self) -> int:
        return int(self._state["late_queries"])

    @property
    def now(self) -> int:
        return int(self._state["now"])

    @property
    def window_start(self) -> int:
        return int(self._state["window_end"]) - _WINDOW

    def checkpoint(self) -> Checkpoint:
        """Return the open windows as a checkpoint. Call this only between two batches."""
        buffers, count = self._buffers, self._state["windows"]
        rows = buffers.windows[:count].copy()
        names = Windows(rows, buffers.text).names()
        rows["start"] = np.cumsum(rows["name_length"], dtype=int) - rows["name_length"]
        return {self._saved_rows: rows, self._saved_names: np.frombuffer(b"".join(names), np.uint8)}

    def resume(self, checkpoint: Checkpoint) -> None:
        if (rows := checkpoint.get(self._saved_rows)) is not None and len(rows):
            buffers, text = self._buffers, checkpoint[self._saved_names]
            _advance_clock(self._state, int(rows["time"].max()))
            buffers.windows[: len(rows)], buffers.name_costs[: len(rows)] = rows, 0
            buffers.rows_by_slot[rows["slot"]] = np.arange(len(rows))
            buffers.text[: len(text)] = text
            self._state["windows"], self._state["text"] = len(rows), len(text)

    def rewind(self) -> None:
        """Reset the clock, so that the next query may have any time. Close the windows first."""
        self._state["now"] = self._state["window_end"] = 0

    def set_baselines(self, baselines: HashMap) -> None:
        """Point each open window at its key's row in a new model's baselines."""
        _look_up_baselines(self._buffers.windows[: self._state["windows"]], baselines)

    def add(self, charged: ChargedBatch) -> Iterator[WindowResults]:
        """Add a batch, and yield the windows that close or whose burst crosses its threshold."""
        (batch, names, charges), done = charged, 0
        while True:
            rest = batch.rows[done:], batch.text, names.rows[done:], charges[2 * done :]
            done += _add_all(*rest, self._buffers)
            if done == len(batch) and batch.watermark >= self._state["window_end"]:
                _advance_clock(self._state, batch.watermark)
            yield from self._drain()
            if done == len(batch):
                return

    def close(self) -> Iterator[WindowResults]:
        """Close the open windows now, as at the end of the input."""
        self._state["first_open"] = self._state["windows"]
        yield from self._drain()

    def _drain(self) -> Iterator[WindowResults]:
        """Yield the closed windows and the bursts, and then free their space in the buffers."""
        buffers, state = self._buffers, self._state
        closed, bursts = buffers.windows[: state["first_open"]], buffers.bursts[: state["bursts"]]
        if len(closed) or len(bursts) or state["text"] > _OPEN_TEXT:
            yield WindowResults(Windows(closed, buffers.text), Windows(bursts, buffers.text))
            _drop_closed(buffers, self._spare_text)
