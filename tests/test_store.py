import os
import sqlite3
import subprocess
from contextlib import closing

import pytest

from dnsguard.bounds import bounds_of
from dnsguard.config import Config
from dnsguard.features.tables import Tables
from dnsguard.records import QUERIES, Health, domain_key
from dnsguard.retrain.learn import learn
from dnsguard.store import Store, recorder
from tests.support import ROOT, batch_of, json_lines, pipeline, refusal, run
from tests.traffic import name, query, tunnel

SAMPLE = ROOT / "pcaps" / "iodine.pcap"


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_only_its_owner_can_read_a_state(tmp_path):
    run("train", SAMPLE, "--state", tmp_path / "state")
    paths = [tmp_path / "state", *contents(tmp_path / "state")]
    assert len(paths) > 4
    assert [path for path in paths if path.stat().st_mode & 0o077] == []


@pytest.mark.parametrize("command", [["replay", SAMPLE], ["windows", SAMPLE], ["model", "show"]])
def test_readers_change_nothing(trained_state, command):
    before = contents(trained_state)
    run(*command, "--state", trained_state)
    assert contents(trained_state) == before


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_root_can_train_a_services_state(trained_state):
    for path in [trained_state, *contents(trained_state)]:
        os.chown(path, 61000, 61000)
    run("train", SAMPLE, "--state", trained_state)
    assert {path.stat().st_uid for path in contents(trained_state)} == {61000}


def test_one_writer_at_a_time_beside_readers(trained_state):
    with closing(Store(trained_state, access="write")) as store:
        store.health.add(2_000_000_000, Health(lost_packets=7))
        assert "Another dnsguard" in refusal("train", SAMPLE, "--state", trained_state)
        assert "DEGRADED: 7 packets" in run("model", "show", "--state", trained_state).stdout


@pytest.mark.parametrize(
    "archive", sorted(ROOT.glob("tests/states/*.tar.xz")), ids=lambda p: p.name
)
def test_a_released_state_opens_whole(archive, tmp_path):
    """Each was trained by its release on `site(hours=18)`, and holds one incident."""
    subprocess.run(["tar", "-xf", archive, "-C", tmp_path], check=True)
    (facts,) = json_lines("model", "show", "--state", tmp_path)
    assert (facts["generation"], facts["widest_covers"][0]["domain"]) == (1, "antivirus.net")
    assert "Incident kept" in run("incidents", "show", "kept", "--state", tmp_path).stdout
    with closing(Store(tmp_path, access="write")) as store:
        assert [record.id for record in store.incidents.listed()] == ["kept"]
        tables = Tables(store.secret)
        assert tables.resume(store.checkpoint(), 2**62)
        assert tables.totals("domain", 86400).rows["features"][:, QUERIES].max() > 1000
        assert bounds_of(learn(store, Config())).leak == pytest.approx(
            facts["leak_bound_bytes_per_day"], rel=0.2
        )


def test_a_newer_state_is_refused(trained_state):
    with closing(sqlite3.connect(trained_state / "state.db")) as database:
        database.execute("PRAGMA user_version = 99")
    assert "newer dnsguard" in refusal("train", SAMPLE, "--state", trained_state)


@pytest.mark.parametrize("part", ["state.db", "secret", "models/000001.npz", "checkpoint.npz"])
def test_a_damaged_part_is_named_and_left_alone(trained_state, part):
    (trained_state / part).write_bytes(b"damaged" * 1000)
    assert str(trained_state) in refusal("replay", SAMPLE, "--state", trained_state)
    assert (trained_state / part).read_bytes() == b"damaged" * 1000


def test_a_missing_state_is_not_taken_for_the_starter(tmp_path):
    assert "holds no dnsguard state" in refusal("replay", SAMPLE, "--state", tmp_path / "typo")
    assert "--state" in refusal("train", SAMPLE)


def test_a_flood_does_not_fill_the_history(monkeypatch):
    monkeypatch.setattr(recorder, "MOST_KEYS_AN_HOUR", 200)
    flood = [query(second, f"junk{second}.com") for second in range(0, 7200, 2)]
    batch = batch_of([*flood, *tunnel("large.com", 10, 3000)]).by_time()
    history = recorder.Recorder((chunks := []).append)
    list(pipeline(on_closed=history.add).run(batch.pieces(10)))
    history.flush()
    assert [100 < len(chunk.keys) < 130 for chunk in chunks] == [True, True]
    assert domain_key(name("large.com")) in chunks[0].keys
    assert history.skipped > 3000
