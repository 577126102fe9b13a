import json
import os
import sqlite3
import subprocess
from contextlib import closing

import pytest

from dnsguard.core.health import Health
from dnsguard.core.keys import domain_key
from dnsguard.errors import InputError
from dnsguard.model.model import STARTER_PATH
from dnsguard.store import recorder
from dnsguard.store.store import Store
from tests.helpers.support import ROOT, batch_of, pipeline, refusal, run
from tests.helpers.traffic import MIDNIGHT, name, query, tunnel

SAMPLE = ROOT / "pcaps" / "iodine.pcap"
SERVICE = 61000  # A user id.
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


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


@as_root
def test_root_can_train_a_services_state(trained_state):
    for path in [trained_state, *contents(trained_state)]:
        os.chown(path, SERVICE, SERVICE)
    run("train", SAMPLE, "--state", trained_state)
    assert {path.stat().st_uid for path in contents(trained_state)} == {SERVICE}


@pytest.fixture
def services_folder(tmp_path):
    (folder := tmp_path / "service").mkdir(0o700)
    os.chown(folder, SERVICE, SERVICE)
    return folder


@as_root
@pytest.mark.parametrize("command", [["train", SAMPLE], ["model", "import", STARTER_PATH]])
def test_a_state_that_root_makes_in_a_services_folder_is_the_services(services_folder, command):
    run(*command, "--state", services_folder)
    assert {path.stat().st_uid for path in contents(services_folder)} == {SERVICE}


@as_root
@pytest.mark.parametrize("part", ["state.db", "models", "models/000001.npz", "secret"])
def test_check_fails_a_state_that_its_owner_cannot_use(trained_state, part):
    for path in [trained_state, *contents(trained_state)]:
        os.chown(path, SERVICE, SERVICE)
    os.chown(trained_state / part, 0, 0)
    command = "check", SAMPLE, "--state", trained_state, "--json"
    findings = map(json.loads, run(*command, status=1).stdout.splitlines())
    (message,) = (finding["message"] for finding in findings if finding.get("check") == "state")
    assert f"cannot use {trained_state / part}." in message
    subprocess.run(message.partition("Run: ")[2], shell=True, check=True)
    assert "is whole" in run(*command).stdout


@as_root
@pytest.mark.parametrize("command", [["backup"], ["model", "export"]])
def test_what_root_writes_outside_the_state_stays_roots(trained_state, services_folder, command):
    (planted := services_folder / "copy.draft").touch(0o644)
    os.chown(planted, SERVICE, SERVICE)
    run(*command, copy := services_folder / "copy", "--state", trained_state)
    assert (copy.stat().st_uid, copy.stat().st_mode & 0o077) == (0, 0)
    assert list(services_folder.iterdir()) == [copy]


@as_root
def test_the_event_file_that_roots_check_makes_is_the_states_owners(services_folder, tmp_path):
    (logs := tmp_path / "logs").mkdir()
    os.chown(logs, SERVICE + 1, SERVICE + 1)
    (config := tmp_path / "config").write_text(f"outputs: {{file: {logs / 'events'}}}")
    run("check", SAMPLE, "--state", services_folder, "--config", config)
    assert (logs / "events").stat().st_uid == SERVICE


def test_a_reader_of_a_state_at_rest_follows_a_writer_that_starts_meanwhile(trained_state):
    with Store(trained_state) as reader:
        assert len(reader.history.spans()) == 24
        with Store(trained_state, access="edit") as writer:
            writer.history.delete_between(0, MIDNIGHT + 12 * 3600)
            writer.purge()
        assert len(reader.history.spans()) == 12
        assert sum(len(chunk.windows) for chunk in reader.history.chunks(0, 2**33)) > 1000


def test_a_reader_that_cannot_lock_fails_if_the_state_changes(trained_state, monkeypatch):
    with monkeypatch.context() as read_only:
        read_only.setattr(os, "access", lambda *_: False)
        reader = Store(trained_state)
    assert len(reader.history.spans()) == 24
    with Store(trained_state, access="edit") as writer:
        writer.history.delete_between(0, MIDNIGHT + 12 * 3600)
    with pytest.raises(InputError, match="changed while"):
        reader.close()


def test_one_writer_at_a_time_beside_readers(trained_state):
    with closing(Store(trained_state, access="write")) as store:
        store.health.add(2_000_000_000, Health(lost_packets=7))
        assert "Another dnsguard" in refusal("train", SAMPLE, "--state", trained_state)
        assert "DEGRADED: 7 packets" in run("model", "show", "--state", trained_state).stdout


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
    monkeypatch.setattr(recorder, "MAX_KEYS_AN_HOUR", 200)
    flood = [query(second, f"junk{second}.com") for second in range(0, 7200, 2)]
    batch = batch_of([*flood, *tunnel("large.com", 10, 3000)]).sorted_by_time()
    history = recorder.HistoryRecorder((chunks := []).append)
    list(pipeline(on_closed=history.add).run(batch.slices(10)))
    history.flush()
    assert [100 < len(chunk.keys) < 130 for chunk in chunks] == [True, True]
    assert domain_key(name("large.com")) in chunks[0].keys
    assert history.skipped > 3000
