"""The feature `new_bytes`, as the pipeline reports it."""

import itertools
import random

import numpy as np
import pytest

from dnsguard.core.keys import DOMAIN, client_key, domain_key
from dnsguard.core.times import SECOND
from dnsguard.core.windows import CLIENT_NEW_BYTES_A_DOMAIN, FEATURES
from dnsguard.features import tables
from dnsguard.model.model import Model, Rule
from dnsguard.store.store import Store
from tests.helpers import reference
from tests.helpers.support import VIEWS, batch_of, pipeline, total, windows_of
from tests.helpers.traffic import CLIENT, LISTED, address, name, query, tunnel

UNLISTED = ["example.com", "example.net", "example.org"]
KNOWN = "example.edu"
CLIENTS = [CLIENT, "192.168.1.11", "2001:db8::7"]
EXAMPLE, THE_CLIENT = domain_key(name("example.com")), client_key(address(CLIENT))
# It flags nothing here, and gives one unlisted domain a baseline.
MODEL = Model(
    (Rule(VIEWS["domain-24h"], 1e9, 1e9),),
    keys=[domain_key(name(KNOWN))],
    baselines=np.ones((1, 1, len(FEATURES)), np.float32),
)


def new_names(seed, count=400):
    """Return (packet, domain) for new names that each have a window to themselves."""
    source, seconds, found = random.Random(seed), 0, []
    for step in range(count):
        seconds += source.choices([20, 47, 400, 5000], [70, 20, 8, 2])[0]
        domain, client = source.choice([*UNLISTED, KNOWN, LISTED]), source.choice(CLIENTS)
        size = source.randrange(5, 39)
        found.append((*tunnel(domain, 1, seconds, size=size, seed=step, client=client), domain))
    return found


class Watched:
    """A pipeline, with the `new_bytes` of each window that it has closed."""

    def __init__(self):
        self.found = []
        self.pipeline = pipeline(MODEL, on_closed=self._keep)

    def _keep(self, closed):
        values = closed.rows["features"][:, FEATURES.index("new_bytes")].tolist()
        self.found += zip(closed.seconds().tolist(), closed.keys(), values, strict=True)

    def run(self, batch, checkpoint=None):
        list(self.pipeline.run([batch], checkpoint))
        return self

    def last(self, key):
        return [value for _, found, value in self.found if found == key][-1]


@pytest.mark.parametrize("seed", range(3))
def test_new_bytes_agree_with_the_reference(seed):
    asked = new_names(seed)
    batch = batch_of(packet for packet, _ in asked)
    windows = {(start, key): f for start, key, f, _ in windows_of([batch], model=MODEL)}
    names, found = [], []
    for packet, domain in asked:
        seconds = packet.time // SECOND
        of_domain, of_client = (
            windows.get((seconds // 20 * 20, key), {"new_bytes": 0})
            for key in (domain_key(name(domain)), client_key(packet.client))
        )
        names.append((seconds, domain, packet.client, of_domain["bytes"], domain in UNLISTED))
        found.append((of_domain["new_bytes"], of_client["new_bytes"]))
    expected = np.array(reference.new_bytes(names))
    assert np.array(found) == pytest.approx(expected, rel=1e-4)
    assert 30 < np.count_nonzero(expected[:, 1]) < np.count_nonzero(expected[:, 0]) < len(asked)


def test_a_clients_names_count_from_the_third_on_and_then_all_do():
    three = list(tunnel("example.com", 3, gap=0))
    assert total(three[:2], EXAMPLE, "new_bytes") == 0
    assert total(three, EXAMPLE, "new_bytes") == pytest.approx(total(three, EXAMPLE))
    crowd = [p for n in range(50) for p in tunnel("example.com", 2, seed=n, client=f"10.0.0.{n}")]
    assert total(crowd, EXAMPLE, "new_bytes") == 0


def test_repeats_add_nothing():
    three = list(tunnel("example.com", 3, gap=0))
    again = [query(1 + n / 10, "")._replace(question=three[n % 3].question) for n in range(100)]
    assert total([*three, *again], EXAMPLE, "new_bytes") == total(three, EXAMPLE, "new_bytes")


@pytest.mark.parametrize("count", [1, 3])
def test_each_domain_adds_only_so_much_to_its_client(count):
    packets = [p for domain in UNLISTED[:count] for p in tunnel(domain, 50, gap=0)]
    assert total(packets, THE_CLIENT, "new_bytes") == pytest.approx(
        count * CLIENT_NEW_BYTES_A_DOMAIN
    )


@pytest.mark.parametrize("seed", range(3))
def test_batches_may_be_cut_anywhere(seed):
    packets = [packet for packet, _ in new_names(seed)]
    batch = batch_of([*packets, *tunnel("example.com", 200, 30, 0.7)]).sorted_by_time()
    cuts = [0, *sorted(random.Random(seed).sample(range(1, len(batch)), 60)), len(batch)]
    parts = [batch[first:end] for first, end in itertools.pairwise(cuts)]
    assert windows_of(parts, model=MODEL) == windows_of([batch], model=MODEL)


@pytest.mark.parametrize("cut", [2, 150, 333])
def test_a_restart_from_a_stored_checkpoint_changes_nothing(cut, tmp_path):
    batch = batch_of(packet for packet, _ in new_names(0))
    before = Watched().run(batch[:cut])
    with Store(tmp_path, access="write") as store:
        store.save_checkpoint(before.pipeline.checkpoint())
        after = Watched().run(batch[cut:], store.checkpoint())
    assert before.found + after.found == Watched().run(batch).found
    assert after.found != Watched().run(batch[cut:]).found


def test_a_checkpoint_of_changes_holds_the_latest_new_bytes(tmp_path):
    others = [query(0, f"www.other{n}.com") for n in range(100)]
    batch = batch_of([*others, *tunnel("example.com", 10, 100, 20)])
    before = Watched()
    with Store(tmp_path, access="write") as store:
        for part in (batch[:104], batch[104:109]):
            store.save_checkpoint(before.run(part).pipeline.checkpoint(only_changes=True))
        assert (tmp_path / "changes.npz").exists()
        after = Watched().run(batch[109:], store.checkpoint())
    # The label tree is older than the rest, so the last name may cost a little more or less.
    assert after.last(EXAMPLE) == pytest.approx(Watched().run(batch).last(EXAMPLE), rel=0.02)


@pytest.mark.parametrize("judged", [EXAMPLE, THE_CLIENT], ids=["domain", "client"])
def test_a_verdict_resets_its_key_and_no_other(judged):
    batch = batch_of(tunnel("example.com", 6, gap=20))
    whole, watched = Watched().run(batch), Watched().run(batch[:5])
    watched.pipeline.apply_verdict(judged, "an id")
    watched.run(batch[5:])
    charged = [f["bytes"] for _, key, f, _ in windows_of([batch]) if key[0] == DOMAIN]
    (other,) = {EXAMPLE, THE_CLIENT} - {judged}
    assert watched.last(judged) == pytest.approx(charged[-1], rel=1e-4)
    assert watched.last(other) == whole.last(other) > 5 * 30


def test_a_flood_of_new_domains_does_not_evict_a_theft_under_way(monkeypatch):
    monkeypatch.setattr(tables, "NEW_NAME_ENTRIES", 256)
    theft = list(tunnel("example.com", 12, gap=20))
    flood = [query(70 + n / 100, f"junk{n}.com", "10.0.0.1") for n in range(10_000)]
    flooded = Watched().run(batch_of([*theft, *flood]).sorted_by_time())
    assert flooded.last(EXAMPLE) == Watched().run(batch_of(theft)).last(EXAMPLE) > 12 * 30
