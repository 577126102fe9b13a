"""A real NATS server on loopback. It needs no root."""

import asyncio
import socket
import subprocess

import nats

from dnsguard.fleet.connection import STREAM, SUBJECT
from tests.helpers.following import free_port
from tests.helpers.lab import wait_for


class Server:
    def __init__(self, folder):
        self.folder, self.port, self.process = folder, free_port(), None
        self.url = f"nats://127.0.0.1:{self.port}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self, settings="", has_jetstream=True, limits=""):
        jetstream = f'jetstream {{store_dir: "{self.folder}/nats"\n{limits}\n}}\n' * has_jetstream
        (path := self.folder / "nats.conf").write_text(
            f"listen: 127.0.0.1:{self.port}\n{jetstream}{settings}\n"
        )
        self.process = subprocess.Popen(["nats-server", "-c", path], stderr=subprocess.DEVNULL)
        wait_for(self._is_listening)
        return self

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def _ask(self, request):
        async def ask():
            async with await nats.connect(self.url) as client:
                return await request(client.jetstream())

        return asyncio.run(ask())

    def publish(self, sensor, content):
        self._ask(lambda jetstream: jetstream.publish(SUBJECT + sensor, content))

    def purge(self):
        self._ask(lambda jetstream: jetstream.purge_stream(STREAM))

    def make_stream(self, **settings):
        settings |= {"name": STREAM, "subjects": [f"{SUBJECT}>"]}
        self._ask(lambda jetstream: jetstream.add_stream(**settings))

    def add_consumer(self, name):
        self._ask(lambda jetstream: jetstream.add_consumer(STREAM, durable_name=name))

    def first_number(self):
        return self._ask(lambda jetstream: jetstream.stream_info(STREAM)).state.first_seq

    def delete_stream(self):
        self._ask(lambda jetstream: jetstream.delete_stream(STREAM))
