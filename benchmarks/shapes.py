"""Captures of shapes that nothing was tuned to, made quickly from a template packet."""

import struct

import numpy as np

from dnsguard.evaluate.pcap_writer import write_capture
from tests.helpers.traffic import MIDNIGHT, query

_LETTERS = np.frombuffer(b"abcdefghijklmnopqrstuvwxyz234567", np.uint8)
_FILE_HEADER, _IP = 24, 16 + 14
CLIENT, _UDP = _IP + 12, _IP + 20
_DNS = _UDP + 8


def records(path, text, count, random, client="10.0.0.1", server="10.0.0.53"):
    """A pcap's header, and a record a row. Each X of the name is random, and each Y one of 100."""
    write_capture(path, [query(0, text, client, server)])
    header, record = np.split(np.fromfile(path, np.uint8), [_FILE_HEADER])
    rows, dns = np.tile(record, (count, 1)), _DNS + 20 * (":" in client)
    kinds = random.integers(100, size=count)
    for place in range(dns + 12, len(record)):
        if record[place] == ord("X"):
            rows[:, place] = random.choice(_LETTERS, count)
        elif record[place] == ord("Y"):
            rows[:, place] = random.choice(_LETTERS, 100)[kinds]
    rows[:, dns : dns + 2] = random.integers(256, size=(count, 2), dtype=np.uint8)
    return header, rows


def _put(rows, at, values, form):
    values = np.broadcast_to(values, len(rows)).astype(form)
    rows[:, at : at + values.itemsize] = values.view(np.uint8).reshape(len(rows), -1)


def _sized(rows):
    for at in (8, 12):
        _put(rows, at, rows.shape[1] - 16, "<u4")
    _put(rows, _IP + 2, rows.shape[1] - _IP, ">u2")
    return rows


def _over_tcp(rows):
    """A hundred connections, each of which sends one query a segment."""
    size, number = rows.shape[1] - _DNS, np.arange(len(rows))
    tcp = struct.pack(">HHIIBBHHHH", 0, 53, 0, 1, 5 << 4, 0x18, 65535, 0, 0, size)
    headers = np.tile(np.frombuffer(tcp, np.uint8), (len(rows), 1))
    rows = _sized(np.hstack([rows[:, :_UDP], headers, rows[:, _DNS:]]))
    rows[:, _IP + 9] = 6
    _put(rows, _UDP, 2000 + number % 100, ">u2")
    _put(rows, _UDP + 4, number // 100 * (size + 2), ">u4")
    return rows


def _with_responses(rows):
    answers = rows.copy()
    for at, size in ((CLIENT, 4), (_UDP, 2)):
        answers[:, at : at + 2 * size] = np.roll(rows[:, at : at + 2 * size], size, axis=1)
    answers[:, _DNS + 2] |= 0x80
    return np.stack([rows, answers], axis=1).reshape(-1, rows.shape[1])


def _mirrored(rows):
    return np.repeat(rows, 2, axis=0)


def _forwarded(rows):
    """The resolver passes each query on."""
    rows = _mirrored(rows)
    rows[1::2, CLIENT : CLIENT + 8] = 10, 0, 0, 53, 192, 0, 2, 1
    return rows


def _mostly_other(rows):
    rows[np.arange(len(rows)) % 20 > 0, _UDP + 2 : _UDP + 4] = 1, 187
    return rows


_USUAL = "YYYYYYYY.cdn.YYYYYYYY.com"
SHAPES = {
    "long names": {"text": ".".join(["X" * 55] * 4) + ".YYYYYY.com"},
    "IPv6": {"text": _USUAL, "client": "fd00::1", "server": "fd00::53"},
    "TCP": {"text": _USUAL, "change": _over_tcp},
    "with responses": {"text": _USUAL, "change": _with_responses},
    "mirrored": {"text": _USUAL, "change": _mirrored},
    "forwarded": {"text": _USUAL, "change": _forwarded},
    "mostly not DNS": {"text": _USUAL, "change": _mostly_other},
    "one huge domain": {"text": "XXXXXXXXXXXXXXXX.example.com"},
    "all-new domains": {"text": "www.XXXXXXXXXXXXXXXX.com"},
}


def write_shape(path, size, change=lambda rows: rows, **template):
    """About `size` bytes, over six hours."""
    random = np.random.default_rng(1)
    one = change(records(path, count=1, random=random, **template)[1])
    header, rows = records(path, count=size // one.size, random=random, **template)
    rows = change(rows)
    microseconds = np.linspace(0, 6 * 3600e6, len(rows), endpoint=False).astype(np.int64)
    _put(rows, 0, MIDNIGHT + microseconds // 10**6, "<u4")
    _put(rows, 4, microseconds % 10**6, "<u4")
    with path.open("wb") as file:
        file.writelines([header, rows])
    return path
