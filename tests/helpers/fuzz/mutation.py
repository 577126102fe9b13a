"""Mutated inputs through a parser, and on through the whole pipeline. Any exception is a fault."""

import io
import random
from contextlib import suppress
from datetime import UTC

import numpy as np

from dnsguard.core.batch import QUERY, Batch
from dnsguard.core.names import MAX_LABEL, MAX_NAME, labels_of
from dnsguard.fleet import wire
from dnsguard.ingest.detect_format import reader_for
from dnsguard.ingest.order.dedup import Deduplicator
from dnsguard.ingest.order.time_outliers import TimeOutliers
from dnsguard.ingest.sink import port_table
from dnsguard.ingest.stats import ParseStats
from dnsguard.ingest.stream import CorruptInputError, Stream
from dnsguard.outputs.ecs import event_line, incident_event
from dnsguard.outputs.queries import query_lines
from tests.helpers.support import pipeline
from tests.helpers.traffic import MIDNIGHT

_PORTS = port_table([53])
_ODD = [
    *(bytes([value]) for value in b'\0\1\x3f\x40\x7f\x80\xc0\xff\\"[]{}:.,-#( \t\n09'),
    *(b"\xff" * 4, b"\x7f\xff\xff\xff", b"\xff" * 9 + b"\1", b"\xc0\x0c", b"\\u", b"\\x", b"::"),
    *(b"9" * 25, b"1e999", b"-1", b"0000-00-00", b"9999", b"Feb 29", b"\\ud800", bytes(8)),
]
_RECORDS_A_CALL = 50_000


def mutated(seeds):
    record = bytearray(random.choice(seeds))
    for _ in range(1 + int(random.expovariate(0.7))):
        at, kind = random.randint(0, len(record)), random.random()
        if kind < 0.4:
            record[at : at + 1] = random.randbytes(1)
        elif kind < 0.7:
            odd = random.choice(_ODD)
            record[at : at + len(odd) * (kind < 0.6)] = odd
        elif kind < 0.8:
            del record[at : at + random.choice((1, 2, 8, 999))]
        elif kind < 0.9:
            other = random.choice(seeds)
            record[at:] = other[random.randrange(len(other)) :]
        else:
            record[at:at] = record[at : at + random.randint(1, 12)] * random.choice((1, 3, 30))
    return bytes(record)


def parsed(name, content, stats):
    """The batches of one input. A refusal is no fault."""
    if name.startswith("fleet"):
        message = content if name == "fleet" else wire.build_message([content], wire.Flags.LIVE, 0)
        with suppress(ValueError):  # A sender can make any checksum fit.
            wire.header_of(message)
        try:
            batch, _ = wire.unpack(message, 1)
        except ValueError:
            return
        stats.counts[0] += len(batch)
        yield batch
        return
    with suppress(CorruptInputError):
        stream = Stream(io.BytesIO(content))
        if stream.need(1):
            yield from reader_for(stream, UTC, MIDNIGHT).batches(stats, _PORTS)


def check_names(batch):
    for name in batch[:200].names():
        labels = labels_of(name)
        assert sum(map(len, labels)) + len(labels) == len(name) <= MAX_NAME, name
        assert all(0 < len(label) <= MAX_LABEL for label in labels), name


def forwarded(batch):
    """A row that a detector refused would take its whole batch with it."""
    messages = [message for message, _ in wire.pack(batch, ParseStats(), wire.Flags.LIVE, 0)]
    assert all(map(wire.header_of, messages))
    found = Batch.join([wire.unpack(message, 0)[0] for message in messages])
    assert all(np.array_equal(found.rows[n], batch.rows[n]) for n in QUERY.names if n != "sensor")
    assert np.array_equal(found.text, batch.text)
    return found


def batches(name, form, count, stats):
    """From `count` mutated records, or whole inputs, joined so that a batch is worth a call."""
    step = _RECORDS_A_CALL if form.frame else 200
    for done in range(0, count, step):
        records = [mutated(form.seeds) for _ in range(min(step, count - done))]
        contents = [form.head + b"".join(map(form.frame, records))] if form.frame else records
        found = (Batch.join([one]) for content in contents for one in parsed(name, content, stats))
        yield forwarded(Batch.join(list(found)))


def fuzz(name, form, count, seed):
    """Return the tally, which shows that the inputs got somewhere."""
    random.seed(f"{name} {seed}")
    stats, run, copies = ParseStats(), pipeline(), Deduplicator()
    with np.errstate(all="ignore"):
        for batch in map(
            copies.deduplicate, TimeOutliers().corrected(batches(name, form, count, stats))
        ):
            check_names(batch)
            query_lines(batch)
            for alert in run.feed(*run.parse_names(batch)):
                event_line(incident_event(alert))
        for alert in run.close_windows() + run.close_incidents():
            event_line(incident_event(alert))
    return stats
