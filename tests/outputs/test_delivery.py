"""Events arrive, or their loss is told."""

import json
import socket
import threading
import time

import pytest

from dnsguard.config import Config, Outputs, parse_config
from dnsguard.core.times import DAY_SECONDS
from dnsguard.daemon.retention import enforce_retention
from dnsguard.errors import InputError
from dnsguard.outputs.delivery import Delivery, OutputWorker
from dnsguard.outputs.destinations import Destination, destinations
from dnsguard.store.store import Store
from tests.helpers.following import free_port
from tests.helpers.lab import wait_for
from tests.helpers.receivers import RSYSLOGD, SYSLOG_NG, rsyslog, syslog_ng, webhook
from tests.helpers.support import ROOT, run

needs_rsyslog = pytest.mark.skipif(not RSYSLOGD, reason="needs rsyslog")
needs_syslog_ng = pytest.mark.skipif(not SYSLOG_NG, reason="needs `scripts/setup lab`")


def alert(number=0):
    event = {"kind": "alert", "action": "incident-opened", "id": number}
    return json.dumps({"@timestamp": "2027-01-04T16:00:00.000Z", "event": event, "dnsguard": {}})


def rows_from(received, count=100, **outputs):
    """What the receiver makes of a backlog."""
    (syslog,) = destinations(Outputs(stdout=False, **outputs))
    for number in range(count):
        syslog.send(f"{alert(number)}\n")
    return wait_for(lambda: len(received()) >= count and received(), 10)


BACKLOG = [["dnsguard", "daemon.warning", alert(number)] for number in range(100)]


@needs_syslog_ng
@pytest.mark.parametrize(
    ("source", "scheme", "settings"),
    [
        ("syslog({})", "tcp", {}),
        ("syslog({} transport(udp))", "udp", {}),
        ("network({} flags(syslog-protocol))", "tcp", {"syslog_framing": "newline"}),
    ],
)
def test_syslog_ng_gets_each_event_with_its_header(tmp_path, source, scheme, settings):
    port = free_port()
    with syslog_ng(tmp_path, source.format(f"ip(127.0.0.1) port({port})")) as received:
        assert rows_from(received, syslog=f"{scheme}://127.0.0.1:{port}", **settings) == BACKLOG


@needs_syslog_ng
@pytest.mark.parametrize("flags", ["", "flags(syslog-protocol)"])
def test_a_receiver_of_lines_gets_each_event_under_the_default_framing_too(tmp_path, flags):
    port = free_port()
    with syslog_ng(tmp_path, f"network(ip(127.0.0.1) port({port}) {flags})") as received:
        rows = rows_from(received, syslog=f"tcp://127.0.0.1:{port}")
    assert [row[2].partition(" - - - ")[2] for row in rows] == [row[2] for row in BACKLOG]


@needs_rsyslog
@pytest.mark.parametrize("framing", ["octet-counting", "newline"])
def test_rsyslog_takes_either_framing(tmp_path, framing):
    with rsyslog(tmp_path, port := free_port()) as received:
        rows = rows_from(received, syslog=f"tcp://127.0.0.1:{port}", syslog_framing=framing)
    assert rows == BACKLOG


@needs_syslog_ng
def test_check_is_ok_only_if_syslog_ng_took_the_event(following):
    port = free_port()
    outputs = {"stdout": False, "syslog": f"tcp://127.0.0.1:{port}"}
    arguments = "check", ROOT / "pcaps" / "ordinary.pcap", "--config", following.config
    with syslog_ng(following.folder, f"syslog(ip(127.0.0.1) port({port}))") as received:
        following.configure(outputs=outputs)
        run(*arguments)
        assert json.loads(wait_for(received, 5)[0][2])["tags"] == ["test"]
        following.configure(outputs=outputs | {"syslog_framing": "newline"})
        assert "syslog_framing" in run(*arguments, status=1).stdout
        assert len(received()) == 1


def test_a_receiver_that_closes_with_the_event_unread_did_not_get_it():
    def turn_away():
        with server.accept()[0] as connection:
            connection.recv(1, socket.MSG_PEEK)
            time.sleep(0.1)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=turn_away).start()
        address = f"tcp://127.0.0.1:{server.getsockname()[1]}"
        with pytest.raises(ConnectionResetError):
            destinations(Outputs(stdout=False, syslog=address))[0].send(alert())


@needs_rsyslog
@pytest.mark.parametrize("scheme", ["tcp", "udp"])
def test_each_address_of_a_host_is_tried(tmp_path, monkeypatch, scheme):
    def both(_, *rest, real=socket.getaddrinfo, **options):
        return real("::1", *rest, **options) + real("127.0.0.1", *rest, **options)

    with rsyslog(tmp_path, port := free_port()) as received:
        monkeypatch.setattr(socket, "getaddrinfo", both)
        assert rows_from(received, 1, syslog=f"{scheme}://localhost:{port}") == BACKLOG[:1]


BAD_HOSTS = "127.0.0..1", ".example.com", "127.0.1", "127.0.0.256", "a b", "a,b", "x" * 64, "[::g]"


@pytest.mark.parametrize(
    ("part", "key", "value"),
    [
        *(("outputs", "syslog", f"udp://{host}:5514") for host in BAD_HOSTS),
        *(("outputs", "webhook", f"https://{host}/in") for host in BAD_HOSTS),
        *(("fleet", "server", f"nats://{host}:4222") for host in BAD_HOSTS),
        ("outputs", "syslog", "/run/" + "x" * 103),
        ("outputs", "syslog", "/dev/\0log"),
        ("outputs", "webhook", "https://localhost/a b"),
        ("outputs", "webhook", "https://localhost/?to=café"),
        ("outputs", "webhook", "https://:password@localhost/"),
        ("outputs", "webhook_headers", {"Authorization": "Bearer x\n"}),
        ("outputs", "webhook_headers", {"Authorization": "“x”"}),
        ("outputs", "webhook_headers", {"Authorization: Bearer": "x"}),
        ("outputs", "file", "~no-such-user/events"),
        ("outputs", "file", "a\0b"),
    ],
)
def test_an_address_that_can_never_work_is_refused_when_it_is_read(part, key, value):
    with pytest.raises(InputError, match=f"{key} must"):
        parse_config(json.dumps({part: {key: value}}), "config")


@pytest.mark.parametrize(
    "host",
    ["siem", "SIEM-1.example.com.", "log_relay", "10.0.0.1", "[fe80::1%eth0]", "bücher.test"],
)
def test_every_form_of_host_is_taken(host):
    outputs = Outputs(syslog=f"tcp://{host}", webhook=f"https://{host}:8443/a%20b?c=d")
    assert [one.kind for one in destinations(outputs)] == ["stdout", "syslog", "webhook"]


@pytest.mark.parametrize("kind", [UnicodeError, KeyError, MemoryError, SystemExit])
def test_no_exception_ends_an_outputs_thread(caplog, kind):
    errors, sent = [kind("t0ken")], []

    def send(line):
        if errors:
            raise errors.pop()
        sent.append(line)

    worker = OutputWorker(Destination("webhook", send), 0)
    worker.take([(1, "first"), (2, "second")])
    wait_for(lambda: worker.delivered == 2, 5)
    worker.stop()
    assert (sent, worker.failures) == (["first", "second"], 1)
    assert kind.__name__ in caplog.text
    assert "t0ken" not in caplog.text


def test_events_that_expire_undelivered_count_as_dropped(tmp_path, caplog):
    now, port = int(time.time()), free_port()
    outputs = Outputs(stdout=False, file=str(tmp_path / "file"), webhook=f"http://127.0.0.1:{port}")
    with Store(tmp_path / "state", access="write") as store:
        delivery = Delivery(store.outbox, outputs)
        file, hook = delivery.workers.values()
        for number in range(300):  # More than an output holds in memory.
            store.outbox.add(now - 31 * DAY_SECONDS, f"{alert(number)}\n")
        store.outbox.add(now, f"{alert(300)}\n")
        wait_for(lambda: delivery.pump() or (not file.waiting and hook.failures))
        for _ in range(2):
            enforce_retention(store, Config(), now)
            delivery.pump()
        assert (file.dropped, hook.dropped) == (0, 300)
        wait_for(lambda: delivery.pump() or hook.waiting == 1)
        assert not hook.is_up
        with webhook(port) as accepted:
            wait_for(lambda: delivery.pump() or not hook.waiting)
        delivery.reconfigure(Outputs(stdout=False))
    assert [event["event"]["id"] for *_, event in accepted] == [300]
    assert "300 events expired before the webhook" in caplog.text
