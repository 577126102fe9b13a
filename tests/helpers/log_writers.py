"""One look-up as each program would log it, with all the lines that it usually writes."""

import json
import struct
from datetime import UTC, datetime
from ipaddress import ip_address
from typing import NamedTuple

from dnslib import QTYPE

from dnsguard.core.addresses import address_from_words, address_words
from dnsguard.core.names import wire_name
from dnsguard.evaluate.pcap_writer import Packet, Question, write_capture

SERVER = "192.168.1.53"


class Lookup(NamedTuple):
    seconds: float
    client: str
    name: str
    type: int = 1
    port: int = 40001
    id: int = 7

    def stamp(self, layout):
        return datetime.fromtimestamp(self.seconds, UTC).strftime(layout)

    @property
    def mnemonic(self):
        return QTYPE[self.type]

    @property
    def wire(self):
        return wire_name([label.encode("latin-1") for label in self.name.split(".") if label])

    def message(self, flags=0x0100):
        question = self.wire + struct.pack(">BHH", 0, self.type, 1)
        return struct.pack(">6H", self.id, flags, 1, 0, 0, 0) + question


def compact(record):
    return json.dumps(record, separators=(",", ":")) + "\n"


def zeek_record(q):
    return {
        **{"ts": float(q.seconds), "uid": "CqKst53mF3det3eDV9", "id.orig_h": q.client},
        **{"id.orig_p": q.port, "id.resp_h": SERVER, "id.resp_p": 53, "proto": "udp"},
        **{"trans_id": q.id, "rtt": 0.00087, "query": q.name, "qclass": 1},
        **{"qclass_name": "C_INTERNET", "qtype": q.type, "qtype_name": q.mnemonic, "rcode": 3},
        **{"rcode_name": "NXDOMAIN", "AA": False, "TC": False, "RD": True, "RA": True, "Z": 0},
        **{"answers": ["192.0.2.1"], "TTLs": [60.0], "rejected": False},
    }


def zeek_json(q):
    return compact(zeek_record(q))


def zeek_tsv(q):
    return (
        f"{q.seconds:.6f}\tCqKst53mF3det3eDV9\t{q.client}\t{q.port}\t{SERVER}\t53\tudp\t{q.id}\t"
        f"0.000870\t{q.name}\t1\tC_INTERNET\t{q.type}\t{q.mnemonic}\t3\tNXDOMAIN\tF\tF\tT\tT\t0\t"
        "192.0.2.1\t60.000000\tF\n"
    )


ZEEK_HEADER = "#separator \\x09\n#fields\t{}\n".format("\t".join(zeek_record(Lookup(0, "", ""))))


def eve(q, dns, is_reversed=False, event_type="dns"):
    ends = [(q.client, q.port), (SERVER, 53)][:: -1 if is_reversed else 1]
    return compact(
        {"timestamp": q.stamp("%Y-%m-%dT%H:%M:%S.%f+0000"), "flow_id": 1234567890123456}
        | {"event_type": event_type, "src_ip": ends[0][0], "src_port": ends[0][1]}
        | {"dest_ip": ends[1][0], "dest_port": ends[1][1], "proto": "UDP", "dns": dns}
    )


def eve_2(q):
    dns = {"type": "query", "id": q.id, "rrname": q.name, "rrtype": q.mnemonic, "tx_id": 0}
    return eve(q, dns | {"opcode": 0})


def eve_3(q):
    dns = {"version": 3, "type": "request", "tx_id": 0, "id": q.id, "flags": "100", "rd": True}
    question = {"rrname": q.name, "rrtype": q.mnemonic}
    return eve(q, dns | {"opcode": 0, "rcode": "NOERROR", "queries": [question]})


def bind_message(q):
    return (
        f"client @0x7f00aa10 {q.client}#{q.port} ({q.name}): "
        f"query: {q.name} IN {q.mnemonic} +E(0)K ({SERVER})"
    )


def unbound_message(q):
    return f"[812:0] info: {q.client} {q.name}. {q.mnemonic} IN"


def dnsmasq_message(q):
    return f"query[{q.mnemonic}] {q.name} from {q.client}"


def coredns_message(q):
    client = f"[{q.client}]" if ":" in q.client else q.client
    return (
        f'[INFO] {client}:{q.port} - {q.id} "{q.mnemonic} IN {q.name}. udp 45 false 512" '
        "NXDOMAIN qr,rd,ra 90 0.004s"
    )


def bind(q):
    return f"{q.stamp('%d-%b-%Y %H:%M:%S.%f')[:-3]} queries: info: {bind_message(q)}\n"


def unbound(q):
    return f"[{int(q.seconds)}] unbound{unbound_message(q)}\n"


def dnsmasq(q):
    messages = dnsmasq_message(q), f"forwarded {q.name} to 192.0.2.9", f"reply {q.name} is NODATA"
    prefix = f"{q.stamp('%b %e %H:%M:%S')} dnsmasq[640]: "
    return "".join(f"{prefix}{message}\n" for message in messages)


def coredns(q):
    return f"{q.stamp('%Y-%m-%dT%H:%M:%S.%f000Z')} stdout F {coredns_message(q)}\n"


def journal(q):
    microseconds = str(round(q.seconds * 1e6))
    return compact({"__REALTIME_TIMESTAMP": microseconds, "MESSAGE": unbound_message(q)})


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def dnstap(q, kind=5, has_message=True):
    first = 8 if kind % 2 else 12
    fields = field(1, kind) + field(4, ip_address(q.client).packed) + field(6, q.port)
    fields += field(5, ip_address(SERVER).packed) + field(first, int(q.seconds))
    fields += struct.pack("<BI", first + 1 << 3 | 5, round(q.seconds % 1 * 1e6) * 1000)
    if has_message:
        fields += field(first + 2, q.message(0x0100 if kind % 2 else 0x8183))
    frame = field(1, b"resolver") + field(14, fields) + field(15, 1)
    return struct.pack(">I", len(frame)) + frame


def control(kind, content_type=b"protobuf:dnstap.Dnstap"):
    fields = struct.pack(">2I", 1, len(content_type)) + content_type if content_type else b""
    return struct.pack(">3I", 0, 4 + len(fields), kind) + fields


ACCEPT, START, STOP = control(1), control(2), control(3, b"")
READY, FINISH = control(4), control(5, b"")
LOGS = (zeek_tsv, zeek_json, eve_2, eve_3, bind, unbound, dnsmasq, coredns, journal)


def pcap(q):
    client, server = (address_from_words(*address_words(text)) for text in (q.client, SERVER))
    return Packet(round(q.seconds * 1e6) * 1000, client, server, Question(q.wire, q.type), q.port)


def write(path, writer, lookups):
    if writer is pcap:
        write_capture(path, map(pcap, lookups))
        return path
    with path.open("wb") as file:
        file.write({zeek_tsv: ZEEK_HEADER.encode(), dnstap: START}.get(writer, b""))
        records = map(writer, lookups)
        file.writelines(records if writer is dnstap else map(str.encode, records))
    return path


NOON = datetime(2026, 1, 5, 12, tzinfo=UTC).timestamp()
ONE = Lookup(NOON, "192.0.2.7", "K3.example.com", 16)
LOOKUPS = [ONE, Lookup(NOON + 1, "2001:db8::", "b.example.org", 65)]
