"""Input past a limit, bombs and floods, under a cap on memory and on processor time."""

import bz2
import gzip
import lzma
import resource
import struct
import zlib

import pytest

from dnsguard.core.keys import domain_key
from dnsguard.core.names import labels_of
from dnsguard.ingest.packets.reassembly import MAX_REASSEMBLED
from dnsguard.ingest.stream import MAX_RECORD, zstd
from tests.helpers import frames, log_writers
from tests.helpers.frames import GOOD, pcap
from tests.helpers.segments import DATAGRAM, framed, piece, segment
from tests.helpers.support import counts, pipeline, refusal, run
from tests.helpers.traffic import MIDNIGHT, name, tunnel

LOOKUP = log_writers.Lookup(MIDNIGHT, "192.0.2.7", "example.com")
LINE = log_writers.unbound(LOOKUP).encode()


@pytest.fixture
def capped(tmp_path):
    """`dnsguard queries` on some bytes. The kernel ends it if it passes a cap."""

    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))

    def capped(command, content, **options):
        (tmp_path / "input").write_bytes(content)
        return command("queries", tmp_path / "input", preexec_fn=limit, **options)

    return capped


@pytest.fixture(scope="module", autouse=True)
def _compiled_outside_the_caps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("warm")
    for writer in (log_writers.pcap, log_writers.unbound, log_writers.dnstap):
        log_writers.write(folder / writer.__name__, writer, [LOOKUP])
    run("queries", folder)


@pytest.mark.parametrize(
    ("pack", "head", "filler"),
    [
        *(
            (pack, b"", b"\0")
            for pack in (gzip.compress, bz2.compress, lzma.compress, zstd.compress)
        ),
        (zstd.compress, LINE, b"\n"),
        (zstd.compress, pcap([GOOD]), bytes(16)),
        (zstd.compress, frames.section(), frames.block(0xBAD, b"")),
        (zstd.compress, log_writers.START, log_writers.STOP),
    ],
    ids=["gzip", "bzip2", "xz", "zstd", "log", "pcap", "pcapng", "dnstap"],
)
def test_a_bomb_of_eight_gigabytes_is_refused(tmp_path, capped, pack, head, filler):
    content = pack(head) + pack(filler * (2**22 // len(filler))) * 2**11
    assert "expands more than the limit" in capped(run, content, status=2).stderr


def test_a_bomb_in_a_pipe_is_refused():
    assert "expands more" in refusal("queries", "-", stdin=zstd.compress(bytes(2**22)) * 2**11)


def test_a_huge_dictionary_or_window_is_refused(capped):
    xz = bytearray(lzma.compress(LINE))
    xz[16] = 37  # 1.5 GiB, in the first block's header, which ends with its checksum.
    xz[20:24] = struct.pack("<I", zlib.crc32(xz[12:20]))
    frame = b"\x28\xb5\x2f\xfd\0\xa8" + (len(LINE) << 3 | 1).to_bytes(3, "little") + LINE  # 2 GiB.
    for content in (xz, frame):
        assert "memory" in capped(refusal, content).lower()


def test_the_strongest_ordinary_levels_are_read(parse):
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 27})
    for content in (lzma.compress(LINE, preset=9), packer.compress(LINE) + packer.flush()):
        assert parse(content)[1].used == 1


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (pcap([]) + struct.pack("<4I", 1, 0, MAX_RECORD + 1, 0), "limit is 1,048,576"),
        (frames.section() + struct.pack("<3I", 6, 2**32 - 4, 0), "limit is 1,048,576"),
        (log_writers.START + struct.pack(">I", 2**18 + 1), "limit is 262,144"),
        (log_writers.START + struct.pack(">2I", 0, 513), "limit is 512"),
    ],
    ids=["pcap", "pcapng", "frame", "control frame"],
)
def test_a_packet_or_a_frame_past_its_limit_is_refused(capped, content, cause):
    assert cause in capped(run, content + bytes(2**21), status=2).stderr


def test_a_line_past_the_limit_and_the_deepest_nesting_cost_only_themselves(capped):
    deep = b'{"a":' + b'[{"b":' * 130_000 + b"1" + b"}]" * 130_000 + b","
    lines = [
        b"x" * 2**25 + b"\n",
        deep + log_writers.eve_3(LOOKUP).encode()[1:],
        deep[:700_000] + b"\n",
    ]
    told = capped(run, b"".join([LINE, *lines, LINE])).stderr
    assert "3 used, 2 skipped (1 malformed, 1 too long)" in told


def test_a_packet_that_is_all_headers_gives_its_query(capped):
    tagged = GOOD[:12] + b"\x81\0\0\1" * 250_000 + GOOD[12:]
    assert "20 used" in capped(run, pcap([tagged] * 20)).stderr


def test_datagrams_nested_past_the_limit_are_read_in_turn(parse):
    parts = [piece(0, 96), piece(96, len(DATAGRAM))]
    for depth in range(MAX_REASSEMBLED + 1):
        inner, parts = parts, []
        for number, packet in enumerate(frame[14:] for frame in inner):
            for span in ((0, 24), (24, len(packet))):
                parts.append(bytearray(piece(*span, depth << 12 | number + 2, packet)))
                parts[-1][23] = 4  # IP in IP.
    assert counts(parse(pcap(parts, gap=0))[1])["used"] == 1


def from_elsewhere(frame, number):
    return frame[:26] + struct.pack(">I", 10 << 24 | number) + frame[30:]


@pytest.mark.parametrize("way", ["fragments", "tcp", "udp"])
def test_a_tunnel_inside_a_flood_of_unfinished_pieces_is_caught(parse, way):
    unfinished, sent, place = (piece(0, 16), segment(0, framed("a.com")[:10])), [], 0
    for number, packet in enumerate(tunnel("example.com", 100)):
        message = framed(b".".join(labels_of(packet.question.name)).decode())
        datagram = struct.pack(">4H", 4000, 53, 6 + len(message), 0) + message[2:]
        parts = {
            "fragments": [piece(*span, number, datagram) for span in ((0, 32), (32, 999))],
            "tcp": [segment(place, message[:30]), segment(place + 30, message[30:])],
            "udp": [piece(0, 999, number, datagram)],
        }
        place += len(message)
        for part in parts[way]:
            sent += [part, *(from_elsewhere(unfinished[n % 2], len(sent) + n) for n in range(100))]
    batch, stats = parse(pcap(sent, gap=0.001))
    assert domain_key(name("example.com")) in {alert.key for alert in pipeline().run([batch])}
    assert stats.used == 100 and stats.read >= len(sent)
    assert stats.lost > 0.8 * len(sent)


def test_a_flood_of_unfinished_pieces_takes_a_fixed_memory(capped):
    unfinished = piece(0, 16), segment(0, framed("a.com")[:10])
    sent = [GOOD, *(from_elsewhere(unfinished[n % 2], n) for n in range(200_000))]
    assert "degraded" in capped(run, pcap(sent, gap=0)).stderr  # With a window each, 6 GB.
