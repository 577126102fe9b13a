import socket
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dnsguard.core.batch import ANSWER
from dnsguard.errors import InputError
from dnsguard.ingest.live import dnstap_server
from dnsguard.ingest.live.dnstap_server import DnstapServer
from tests.helpers.frames import damaged
from tests.helpers.lab import wait_for
from tests.helpers.live_sources import Tap
from tests.helpers.log_writers import ACCEPT, FINISH, READY, START, STOP, Lookup, control, dnstap
from tests.helpers.support import counts, names, questions

ONE = Lookup(1000.25, "192.0.2.7", "K3.example.com", 16)
OTHER = Lookup(1001, "2001:db8::7", "b.example.org", 28)


@pytest.mark.parametrize("ending", [STOP, b"", STOP + START + control(9, b"")])
def test_client_and_auth_queries_count_and_nothing_else(parse, ending):
    others = b"".join(dnstap(ONE, kind) for kind in (3, 4, 7, 13))
    batch, stats = parse(START + others + dnstap(ONE) + dnstap(ONE, 6) + dnstap(OTHER, 1) + ending)
    assert questions(batch) == [ONE[:4], OTHER[:4]]
    assert counts(stats) == {"used": 2, "response": 2, "forwarded": 2, "not_a_query": 1}
    assert batch.rows[["content", "rcode", "answer_bytes"]].tolist()[1] == (ANSWER, 3, 32)


@pytest.mark.parametrize("kinds", [(6,), (3, 6), (4, 3), (7, 8), (8,)])
def test_the_best_of_the_rest_stands_in(parse, kinds):
    assert questions(parse(START + b"".join(dnstap(ONE, kind) for kind in kinds))[0]) == [ONE[:4]]


def test_frames_with_no_message_name_the_fix(parse):
    with pytest.raises(InputError, match="`full`"):
        parse(START + dnstap(ONE, has_message=False))


@given(frames=st.lists(damaged([dnstap(ONE)[4:], dnstap(ONE, 6)[4:]]).filter(len), max_size=20))
def test_damaged_frames_never_lose_their_batch(parse, frames):
    framed = b"".join(struct.pack(">I", len(frame)) + frame for frame in frames)
    batch, stats = parse(START + framed + dnstap(OTHER))
    assert OTHER.name in names(batch)
    assert stats.read > len(frames)


@pytest.fixture(params=["unix", "tcp"])
def tap(request, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname() if request.param == "tcp" else tmp_path / "s"
    tap = Tap(address)
    yield tap
    list(tap.source.close())


def test_senders_of_both_kinds_at_once_and_again(tap):
    for turn in range(1, 3):
        with tap.connect(READY) as two_way, tap.connect(START + dnstap(OTHER)[:9]) as one_way:
            assert two_way.recv(99) == ACCEPT
            for byte in START + dnstap(ONE) + STOP:
                tap.send(two_way, bytes([byte]))
            assert two_way.recv(99) == FINISH
            tap.send(one_way, dnstap(OTHER)[9:])
        assert tap.names() == [ONE.name, OTHER.name] * turn


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (START + b"\xff" * 8, "the limit is 262,144"),
        (bytes(4) + b"\xff" * 8, "the limit is 512"),
        (control(4, b"text/plain"), "content type"),
        (b"GET / HTTP/1.1\r\n", "does not start"),
        (b"", "no START"),
    ],
)
def test_a_bad_sender_loses_only_its_own_connection(tap, caplog, monkeypatch, data, cause):
    with tap.connect(START) as good, tap.connect(data) as bad:
        monkeypatch.setattr(dnstap_server, "HANDSHAKE_SECONDS", 0)
        tap.send(good, dnstap(ONE))
        assert bad.recv(99) == b""
    assert wait_for(tap.names) == [ONE.name]
    assert cause in caplog.text


def test_a_socket_is_taken_over_only_if_nobody_listens(tmp_path):
    with socket.socket(socket.AF_UNIX) as crashed:
        crashed.bind(str(tmp_path / "s"))
    source = DnstapServer(tmp_path / "s")
    assert (tmp_path / "s").stat().st_mode & 0o777 == 0o660
    (tmp_path / "file").write_text("kept")
    for taken in ("s", "file"):
        with pytest.raises(InputError, match="in use"):
            DnstapServer(tmp_path / taken)
    list(source.close())
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
