"""Live sources that a test feeds and polls in its own process."""

import itertools
import os
import shutil
import socket
import time
from datetime import UTC
from pathlib import Path

from dnsguard.core.batch import Batch
from dnsguard.ingest.live.dnstap_server import DnstapServer
from dnsguard.ingest.live.tail import TailedLog
from tests.helpers import log_writers
from tests.helpers.log_writers import Lookup
from tests.helpers.support import names


class Tap:
    def __init__(self, address):
        self.source, self.address, self.batches = DnstapServer(address), address, []

    def connect(self, data):
        is_tcp = isinstance(self.address, tuple)
        sender = socket.socket(socket.AF_INET if is_tcp else socket.AF_UNIX)
        sender.settimeout(10)
        sender.connect(self.address if is_tcp else str(self.address))
        self.send(sender, data)
        return sender

    def send(self, sender, data):
        sender.sendall(data)
        self.names()

    def names(self):
        self.batches += self.source.read()
        return names(Batch.join(self.batches))


class Site:
    """A program that writes a log, logrotate, and dnsguard following it."""

    def __init__(self, folder, writer=log_writers.unbound, name="dns.log"):
        self.path, self.writer, self.written, self.found = Path(folder, name), writer, [], []
        self.rotations, self.position = itertools.count(), {}
        self.path.touch()
        self.write()
        self.written.clear()  # It was there before the first start.
        self.start()

    def start(self):
        self.source = TailedLog(self.path, [53], UTC, self.position)

    def poll(self, turns=1):
        for _ in range(turns if self.source else 0):
            self.found += [text for batch in self.source.read() for text in names(batch)]

    def stop(self):
        if self.source:
            self.found += [text for batch in self.source.close() for text in names(batch)]
            self.position, self.source = self.source.position(), None

    def restart(self):
        self.stop()
        self.start()

    def add(self, text):
        with self.path.open("a") as file:
            if self.writer is log_writers.zeek_tsv and not file.tell():
                file.write(log_writers.ZEEK_HEADER)
            file.write(text)
        self.touch(self.path)

    def touch(self, path):
        os.utime(path, ns=(time.time_ns(),) * 2)  # The kernel's own times are coarser than a test.

    def line(self):
        self.written.append(f"{time.time_ns()}.com")
        return self.writer(Lookup(time.time(), "192.0.2.7", self.written[-1]))

    def write(self):
        self.add(self.line())

    def write_in_halves(self):
        line = self.line()
        self.add(line[:30])
        self.poll()
        self.add(line[30:])

    def rotated(self):
        return self.path.with_name(f"dns.log.{next(self.rotations)}")

    def rename(self):
        self.path.rename(self.rotated())
        self.path.touch()

    def copy_and_truncate(self):
        self.touch(shutil.copy(self.path, self.rotated()))
        self.path.write_bytes(b"")

    def finish(self):
        self.restart()
        self.poll(30)
        self.stop()
        assert self.found == self.written
