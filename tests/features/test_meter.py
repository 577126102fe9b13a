import copy
import itertools
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dnsguard.core.addresses import network_rows
from dnsguard.core.keys import DOMAIN
from dnsguard.core.names import labels_of
from dnsguard.core.times import SECOND
from dnsguard.evaluate.attacks import Attack, Cover, Span
from dnsguard.evaluate.encodings import EDNS, ENCODINGS
from dnsguard.features.allowances import USAGE_ROW
from dnsguard.features.meter import label_tree
from dnsguard.features.meter.char_model import CHAR_MODEL, literal_cost
from dnsguard.features.meter.charge import ChargeConfig, charge
from dnsguard.features.meter.cost import END_PROBABILITY
from dnsguard.features.qname import NameParser
from dnsguard.features.tables import FeatureTables
from dnsguard.jit.hashmap import HashMap
from dnsguard.model.model import Model
from dnsguard.model.thresholds import constant_thresholds
from tests.helpers import reference
from tests.helpers.support import SECRET, batch_of
from tests.helpers.traffic import CLIENT, MIDNIGHT, RESOLVER, address, name, query


class Bench:
    """The compiled meter, with tables of any size."""

    def __init__(self, node_slots=2**14):
        self.tables = FeatureTables(SECRET, 16, node_slots)
        self.reader = NameParser(self.tables.meter.hash_key)
        nothing = np.zeros(0, np.int64)
        self.site = ChargeConfig(
            network_rows([]),
            HashMap(nothing, nothing),
            constant_thresholds(Model(()), np.inf),
            np.zeros(0, np.uint8),
            0,
            0,
            np.zeros(0, USAGE_ROW),
        )

    def bits(self, batch):
        names = self.reader.parse_names(batch)
        charges = charge(
            batch, names, np.zeros(0, "i2"), self.tables.meter, self.site, self.tables.clock
        )
        return 8 * charges["bytes"][DOMAIN::2].sum()

    def bits_of_each_alone(self, batch):
        """What each would cost if it came next."""
        saved, costs = copy.deepcopy(self.tables.checkpoint()), []
        for one in batch.slices(1):
            costs.append(self.bits(one))
            self.tables.resume(saved, 2**62)
        return np.array(costs)


LABELS = st.sampled_from(["a", "b", "A", "www", "img-1", "img-2", "\xe9", "x" * 40]) | st.text(
    "ab1_+", min_size=1, max_size=6
)


@given(
    st.lists(
        st.tuples(
            st.lists(LABELS, max_size=5),
            st.sampled_from(["one.com", "One.com", "two.org"]),
            st.sampled_from([1, 1, 28, 65, 16, 999]),
        ),
        min_size=1,
        max_size=30,
    )
)
def test_the_meter_agrees_with_its_twin(history):
    batch = batch_of(
        query(0, ".".join([*labels, domain]), type=kind) for labels, domain, kind in history
    )
    twins, bench = defaultdict(reference.Meter), Bench()
    for one, (_, domain, kind) in zip(batch.slices(1), history, strict=True):
        expected = twins[domain.lower()].charge(tuple(labels_of(one.names()[0])), kind)
        assert bench.bits(one) == pytest.approx(expected, rel=1e-5)


HOSTS = ["", "a", "b", "A", "a.a", "b.a", "a.b", "a.b.a"]
QUESTIONS = list(itertools.product(HOSTS, [1, 28, 16, 999]))


@settings(max_examples=60)
@given(
    history=st.lists(
        st.tuples(st.sampled_from(QUESTIONS), st.sampled_from([1, 1, 30])), min_size=1, max_size=20
    ),
    node_slots=st.sampled_from([4, 8, 16, 1024]),
)
def test_the_probabilities_of_all_next_queries_sum_to_at_most_1(history, node_slots):
    def batch(questions):
        return batch_of(query(0, f"{host}.example.com", type=kind) for host, kind in questions)

    bench = Bench(node_slots)
    bench.bits(batch(question for question, times in history for _ in range(times)))
    assert np.sum(2 ** -bench.bits_of_each_alone(batch(QUESTIONS))) + END_PROBABILITY <= 1


def test_those_queries_hold_most_of_the_probability():
    """So the test above can fail."""
    bench, packets = (
        Bench(),
        [query(0, f"{host}.example.com", type=kind) for host, kind in QUESTIONS],
    )
    bench.bits(
        batch_of(np.random.default_rng(0).choice(np.array([*packets, None], object)[:-1], 2000))
    )
    assert np.sum(2 ** -bench.bits_of_each_alone(batch_of(packets))) > 0.7


@given(
    walks=st.lists(
        st.tuples(st.lists(st.integers(1, 3), max_size=3), st.sampled_from([1, 9])), max_size=30
    ),
    size=st.sampled_from([4, 8]),
    evicted=st.integers(0, 7),
)
def test_no_node_gives_out_more_than_1_under_eviction(walks, size, evicted):
    def walk(table, symbols):
        place, path = label_tree.find_root(table, 1 << 32), 1
        for symbol in symbols:
            path = 4 * path + symbol
            place, probability, is_escape = label_tree.visit_child(table, place, path << 32)
            yield probability, is_escape
        yield label_tree.visit_end(table, place)

    table = label_tree.LabelTree.empty(size)
    for symbols, times in walks:
        for _ in range(times):
            list(walk(table, symbols))
        table.nodes[evicted % size] = 0  # In a real table, a parent can go before its children.
        for depth in range(len(symbols) + 1):
            steps = ([*symbols[:depth], *more] for more in ([], [1], [2], [3]))
            outcomes = [list(walk(copy.deepcopy(table), step))[depth] for step in steps]
            escape = max(
                (probability for probability, is_escape in outcomes if is_escape), default=0
            )
            assert escape + sum(p for p, is_escape in outcomes if not is_escape) <= 1 + 1e-12


@settings(max_examples=10)
@given(st.lists(st.sampled_from([b"", b"", b"a", b"b", b"\xff", b"ab"]), max_size=30))
def test_spellings_sum_to_at_most_1(history):
    def bits(speller, label):
        return literal_cost(speller[0], np.frombuffer(label, np.uint8), 0, len(label), 0)

    speller = np.zeros(1, CHAR_MODEL)
    for label in history:
        bits(speller, label)
    labels = {b"", b"ab", b"aa", *(bytes([value]).lower() for value in range(256))}
    assert sum(2 ** -bits(speller.copy(), label) for label in labels) <= 1


@pytest.mark.parametrize("node_slots", [16, 2**16])
@pytest.mark.parametrize("encoding", [e for e in ENCODINGS if e is not EDNS], ids=lambda e: e.name)
def test_every_encoding_is_charged_its_payload_and_not_much_more(encoding, node_slots):
    span = Span(MIDNIGHT * SECOND, (MIDNIGHT + 3600) * SECOND)
    cover = Cover("", address(CLIENT), (name("example.com"),), 0)
    attack = Attack(encoding, "even", cover, span.times("even", 2000))
    ratio = Bench(node_slots).bits(batch_of(attack.packets(address(RESOLVER), 0))) / (
        2000 * encoding.bits
    )
    assert ratio >= 1
    assert ratio <= 1.7 or node_slots == 16


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(1, 60)), min_size=60, max_size=200))
def test_the_smallest_total_of_the_day_is_evicted_as_by_the_twin(steps):
    bench = Bench()
    batch = batch_of(query(n * 1500, f"{'x' * size}.d{d}.com") for n, (d, size) in enumerate(steps))
    arguments = np.zeros(0, "i2"), bench.tables.meter, bench.site, bench.tables.clock
    pairs = charge(batch, bench.reader.parse_names(batch), *arguments).reshape(-1, 2)
    days, charges = (batch.rows["time"] // (86_400 * SECOND)).tolist(), []
    for day, (domain, client) in zip(days, pairs, strict=True):
        charges.append((day, client["key_hash"], client["bytes"], None))
        charges.append((day, domain["key_hash"], domain["bytes"], client["key_hash"]))
    assert set(bench.tables.meter.keys.rows["hash"]) - {0} == reference.evictions(charges, 16)
