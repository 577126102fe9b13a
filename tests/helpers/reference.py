"""Slow, obvious twins of the kernels. They share no code with them."""

import math
import re
import string
from collections import Counter, defaultdict

import dnslib
from publicsuffixlist import PublicSuffixList
from scapy.layers.inet import IP, UDP, UDPerror
from scapy.layers.inet6 import IPv6
from scapy.utils import PcapReader
from xopen import xopen

_SUFFIXES = PublicSuffixList(only_icann=True)


def questions(path):
    """(seconds, client, labels, type) for each UDP query to port 53, by scapy and dnslib."""
    with xopen(path, "rb", threads=0) as file:
        for packet in PcapReader(file):
            if UDP not in packet or UDPerror in packet or packet[UDP].dport != 53:
                continue
            buffer = dnslib.DNSBuffer(bytes(packet[UDP])[8:])
            if dnslib.DNSHeader.parse(buffer).qr:
                continue
            labels = []  # dnslib's own reader refuses labels that are not UTF-8.
            while size := buffer.unpack("!B")[0]:
                labels.append(bytes(buffer.get(size)))
            client = packet[IP if IP in packet else IPv6].src
            yield float(packet.time), client, tuple(labels), buffer.unpack("!H")[0]


def key_labels(labels):
    labels = tuple(label.lower() for label in labels)
    for zone, most, part in (
        (b"in-addr", 3, _is_octet),
        (b"ip6", 12, re.compile(b"[0-9a-f]").fullmatch),
    ):
        if labels[-2:] == (zone, b"arpa"):
            count = 2
            while count < min(len(labels), 2 + most) and part(labels[-1 - count]):
                count += 1
            return labels[-count:]
    return (labels and _SUFFIXES.privatesuffix(labels)) or labels


def _is_octet(label):
    return label in {b"%d" % number for number in range(256)}


def length(labels):
    return len(b".".join(labels))


def entropy(labels):
    text = b".".join(labels).lower()
    return -sum(n / len(text) * math.log2(n / len(text)) for n in Counter(text).values())


def special_symbols(labels):
    return len(re.findall(rb"[^A-Za-z0-9.]", b".".join(labels)))


def paper_windows(path):
    """The paper's features, by the window's start and its domain's labels."""
    windows = defaultdict(lambda: [0, 0, 0])
    for seconds, _, labels, _ in questions(path):
        window = windows[int(seconds) // 20 * 20, key_labels(labels)]
        for index, feature in enumerate((length, entropy, special_symbols)):
            window[index] += feature(labels)
    return windows


def name_text(labels):
    def escape(match):
        return b"\\%03d" % match[0][0]

    text = b".".join(re.sub(rb"""[^!-~]|[.\\"'`<>&;()]""", escape, label) for label in labels)
    return re.sub(rb"^[=+@$-]", escape, text).decode()


class Choice:
    def __init__(self):
        self.counts = Counter()

    def choose(self, outcome):
        """Its probability, or the escape's, and whether it was an escape."""
        count, visits, distinct = self.counts[outcome], self.counts.total(), len(self.counts)
        self.counts[outcome] += 1
        return (count - 0.5 if count else 1 + distinct / 2) / (visits + 1), not count


class Flag:
    def __init__(self):
        self.seen = []

    def choose(self, value):
        self.seen.append(value)
        return (self.seen.count(value) - 0.5) / len(self.seen)


class Speller:
    COMMON = (string.ascii_lowercase + string.digits + "-_").encode()

    def __init__(self):
        self.counts, self.last = Counter(), {}
        self.weights = defaultdict(lambda: (0.0, 0.0))

    def bits(self, label, depth):
        symbols = [byte if byte in self.COMMON else "odd" for byte in label] + ["end"]
        last, self.last[min(depth, 3)] = self.last.get(min(depth, 3), []), symbols[:32]
        bits, matches = symbols.count("odd") * math.log2(192), (True, True)
        for place, symbol in enumerate(symbols):
            chance, by_match = (self.counts[symbol] + 32 / 40) / (self.counts.total() + 32), 0
            if place < len(last):
                hits, misses = self.weights[matches]
                trust = (hits + 0.5) / (hits + misses + 1.5)
                chance = trust * (last[place] == symbol) + (1 - trust) * chance
                by_match = trust * (last[place] == symbol) / chance
                self.weights[matches] = 0.995 * hits + by_match, 0.995 * misses + 1 - by_match
                matches = matches[1], last[place] == symbol
            self.counts[symbol] += by_match < 0.5
            bits -= math.log2(chance)
        return bits


class Meter:
    """One domain's meter, with no limit on memory, for histories too short to halve a count."""

    TYPE_PRIORS = ((1, 1.0), (28, 0.5), (65, 0.25), ("other", 0.25))

    def __init__(self):
        self.last_name, self.last_type = None, 1
        self.flags, self.choices = defaultdict(Flag), defaultdict(Choice)
        self.types, self.speller = defaultdict(Counter), Speller()

    def charge(self, labels, query_type):
        """In bits."""
        below = [label.lower() for label in labels[: len(labels) - len(key_labels(labels))]][::-1]
        is_repeat, self.last_name = below == self.last_name, below
        chances, bits = [255 / 256, self.flags["repeat", self.last_type].choose(is_repeat)], 0
        for depth, label in enumerate([] if is_repeat else [*below, None]):
            chance, is_new = self.choices["tree", *below[:depth]].choose(label)
            chances += [chance, 0.75 if (label is None) == (depth > 0) else 0.25][: 1 + is_new]
            if is_new and label is not None:
                chance, is_unspelled = self.choices["pool"].choose(label)
                chances.append(chance)
                bits += self.speller.bits(label, depth) if is_unspelled else 0

        priors, counts = dict(self.TYPE_PRIORS), self.types[self.last_type, is_repeat]
        kind = self.last_type = query_type if query_type in priors else "other"
        chances.append((counts[kind] + priors[kind]) / (counts.total() + 2))
        counts[kind] += 1
        if kind == "other":
            chance, is_new = self.choices["types"].choose(query_type)
            chances.append(chance)
            bits += is_new * (7 if query_type < 64 else 17)

        text = b"".join(labels)
        chances.append(self.flags["capitals"].choose(text != text.lower()))
        if text != text.lower():
            chance, is_new = self.choices["case", *below].choose(labels)
            chances.append(chance)
            bits += is_new * len(re.findall(b"[a-zA-Z]", text))
        return max(bits - sum(map(math.log2, chances)), 1)


def without_copies(packets):
    """(name, whether it is forwarded) for each packet that is no mirror's copy. Ids are equal."""
    originals, asked, kept = {}, {}, []
    for time, client, server, question, *_ in packets:
        first, copies = originals.get((client, server, question), (-math.inf, 0))
        if time - first <= 10**7 and copies < 7:
            originals[client, server, question] = first, copies + 1
            continue
        originals[client, server, question] = time, 0
        lowered = question.name.lower()
        first, forwards = asked.get((client, lowered), (-math.inf, 0))
        is_forwarded = time - first <= 2 * 10**9 and forwards < 4
        kept.append((question.name, is_forwarded))
        if is_forwarded:
            del asked[client, lowered]
        asked[server, lowered] = (first, forwards + 1) if is_forwarded else (time, 0)
    return kept


def evictions(charges, size):
    """The keys left in one set of the table. A charge is (day, key, bytes, the key to spare)."""
    ways = []
    for day, key, amount, spared in charges:
        for way in ways:
            way[1:] = day, way[2] * (way[1] == day)
        if key not in [way[0] for way in ways]:
            if len(ways) < size:
                ways.append([key, day, 0])
            else:
                min((way for way in ways if way[0] != spared), key=lambda w: w[2])[::2] = key, 0
        next(way for way in ways if way[0] == key)[2] += amount
    return {way[0] for way in ways}


def new_bytes(new_names):
    """The `new_bytes` of the domain and of the client after each new name, or 0 if it adds none.

    A new name is (seconds, domain, client, bytes, whether the domain counts for its client).
    """
    asked, runs, found = defaultdict(list), {}, []

    def decayed(amounts, now):
        return sum(amount * math.exp((then - now) / 3600) for then, amount in amounts)

    for now, domain, client, amount, counts_for_client in new_names:
        asked[domain, client].append((now, amount))
        if decayed([(then, 1) for then, _ in asked[domain, client]], now) < 2.5:
            found.append((0, 0))
            continue
        runs[domain, client] = now, decayed(asked[domain, client], now), counts_for_client
        of_domain = [(then, size) for (d, _), (then, size, _) in runs.items() if d == domain]
        of_client = [
            (then, min(size, 250))
            for (_, c), (then, size, counts) in runs.items()
            if c == client and counts
        ]
        found.append((decayed(of_domain, now), decayed(of_client, now) * counts_for_client))
    return found
