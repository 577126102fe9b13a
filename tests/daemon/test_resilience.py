"""The real daemon under faults. `benchmarks/kills.py` runs the first at length."""

import base64
import os
import random
import shutil
import signal
import sqlite3
import subprocess
import time
import zipfile
from contextlib import closing, contextmanager

import pytest

from dnsguard.core.keys import domain_key
from dnsguard.detect.draws import Draws
from dnsguard.store.store import Store
from tests.helpers import kills
from tests.helpers.lab import wait_for
from tests.helpers.support import json_lines, refusal, run
from tests.helpers.traffic import MIDNIGHT, name, query, tunnel

HEALTHY = "dnsguard_state_healthy"
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_kills_at_random_moments_lose_nothing_and_repeat_nothing(following, trained_state):
    trained_state.rename(following.state)
    assert kills.endure(following, 8, random.Random(1))["incidents"] >= 8


def test_a_second_daemon_is_refused_and_the_first_goes_on(following):
    following.start()
    assert "Another dnsguard" in refusal("run", "--config", following.config)
    following.send(tunnel("a.com", 80))
    assert following.opened() == ["a.com"]


def spoil_a_page(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 8192 * 4096 :: 4096] = b"\xff" * len(data[len(data) // 8192 * 4096 :: 4096])
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("part", "spoil"),
    [
        ("state.db", lambda path: path.write_bytes(b"damaged" * 1000)),
        ("state.db", spoil_a_page),
        ("state.db", lambda path: path.write_bytes(b"")),
        ("state.db", lambda path: path.unlink()),
        ("secret", lambda path: path.write_bytes(b"short")),
    ],
)
def test_a_damaged_state_is_left_as_it_is_and_its_model_still_detects(
    following, trained_state, part, spoil
):
    trained_state.rename(following.state)
    spoil(following.state / part)
    before = contents(following.state)
    following.start().send(tunnel("a.com", 80))
    assert following.metrics()[HEALTHY] == 0
    following.stop()
    assert following.events("incident-opened")[0]["dnsguard"]["model"]["generation"] == 1
    assert f"Cannot open the state {following.state}" in following.log()
    assert contents(following.state) == before


def test_a_damaged_model_and_checkpoint_are_kept_and_a_retrain_mends_them(following, trained_state):
    trained_state.rename(following.state)
    for part in ("models/000001.npz", "checkpoint.npz", "absences.npz"):
        (following.state / part).write_bytes(b"damaged")
    following.start().send(tunnel("a.com", 80))
    assert (following.opened(), following.metrics()[HEALTHY]) == (["a.com"], 0)
    assert "Model 0 is used instead" in following.log()
    following.reload(incidents_per_day=4)
    (event,) = wait_for(lambda: following.events("model-promoted")[1:], 120)
    assert (event["event"]["kind"], event["dnsguard"]["model"]["generation"]) == ("event", 2)
    wait_for(lambda: following.metrics()[HEALTHY])
    assert list(contents(following.state).values()).count(b"damaged") == 3


@contextmanager
def small_disk(folder):
    folder.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=120m,mode=700", "none", folder]
    ).returncode:
        pytest.skip("cannot mount")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@as_root
def test_a_full_disk_stops_no_event_and_the_incident_is_stored_afterwards(following):
    with small_disk(following.state):
        following.start()
        with pytest.raises(OSError, match="No space"), (following.state / "filler").open("wb") as f:
            while True:
                f.write(bytes(4096))
        following.send(tunnel("a.com", 80))
        assert (following.opened(), following.metrics()[HEALTHY]) == (["a.com"], 0)
        assert following.metrics()["dnsguard_disk_free_bytes"] == 0
        assert "disk is full" in following.log()
        (following.state / "filler").unlink()
        following.command("explain", "a.com")
        wait_for(lambda: following.metrics()[HEALTHY])
        assert [row["domain"] for row in following.json("incidents", "list")] == ["a.com"]


@as_root
def test_a_read_only_state_still_detects(following, trained_state):
    with small_disk(following.state):
        shutil.copytree(trained_state, following.state, dirs_exist_ok=True)
        subprocess.run(["mount", "-o", "remount,ro", following.state], check=True)
        following.start().send(tunnel("a.com", 80))
        assert following.events("incident-opened")[0]["dnsguard"]["model"]["generation"] == 1
        assert following.metrics()[HEALTHY] == 0
        assert "nothing is stored" in following.log()


def test_a_locked_database_stops_no_event(following):
    following.start()
    with closing(sqlite3.connect(following.state / "state.db")) as database:
        database.execute("BEGIN IMMEDIATE")
        following.write(tunnel("a.com", 80))
        assert wait_for(following.opened) == ["a.com"]
    wait_for(lambda: following.metrics()[HEALTHY])
    assert len(wait_for(lambda: following.json("incidents", "list"))) == 1


STEPPED_CLOCK = """
import os, pathlib, time
real = time.time_ns
time.time_ns = lambda: real() + int(pathlib.Path(os.environ["CLOCK"]).read_text()) * 10**9
time.time = lambda: time.time_ns() / 1e9
"""


def stepped(following, seconds):
    """The host's clock is not the test's to set, so only the daemon's view of it steps."""
    (draft := following.folder / "draft").write_text(str(seconds))
    clock = draft.replace(following.folder / "clock")
    (following.folder / "sitecustomize.py").write_text(STEPPED_CLOCK)
    path = os.pathsep.join([str(following.folder), os.environ.get("PYTHONPATH", "")])
    return os.environ | {"CLOCK": str(clock), "PYTHONPATH": path}


@pytest.mark.parametrize("steps", [[-3600], [5 * 365 * 86_400, 0]])
def test_clock_steps_both_ways_blind_nothing_and_lose_nothing(following, steps):
    following.start(env=stepped(following, 0)).send(tunnel("a.com", 80))
    for step in steps:
        stepped(following, step)
        time.sleep(1)
        following.send([query(0, "example.com")], ahead=step)
    assert "clock went back" in following.log()
    following.send(tunnel("b.com", 80, client="192.168.1.77"), ahead=steps[-1])
    opened = following.events("incident-opened")
    assert following.opened() == ["a.com", "b.com"]
    assert opened[1]["@timestamp"][:13] in {
        time.strftime("%Y-%m-%dT%H", time.gmtime(time.time() + steps[-1] - ago)) for ago in (0, 30)
    }
    following.stop()
    with Store(following.state) as store:
        assert len(store.incidents.all()) == 2


def test_a_start_with_the_clock_years_behind_loses_no_history(following, trained_state):
    trained_state.rename(following.state)
    following.start(env=stepped(following, -9 * 365 * 86_400))
    following.send(tunnel("a.com", 80), ahead=-9 * 365 * 86_400)
    following.stop()
    assert following.opened() == ["a.com"]
    with Store(following.state) as store:
        assert [first // 86_400 for first, _ in store.history.spans()] == [MIDNIGHT // 86_400] * 24


def test_what_came_during_a_suspend_is_read_after_it(following):
    following.start().process.send_signal(signal.SIGSTOP)
    following.write(tunnel("a.com", 80))
    time.sleep(3)
    following.process.send_signal(signal.SIGCONT)
    assert wait_for(following.opened) == ["a.com"]


def test_a_live_state_is_backed_up_and_restored_whole(following, trained_state, tmp_path):
    trained_state.rename(following.state)
    following.start().send([*tunnel("a.com", 80), *tunnel("b.com", 10)])
    following.command(
        "incidents", "close", following.json("incidents", "list")[0]["id"], "--as", "benign"
    )
    following.command("backup", file := tmp_path / "backup.zip")
    run("restore", file, "--state", other := tmp_path / "other")
    for command in (["incidents", "list"], ["model", "list"]):
        assert json_lines(*command, "--state", other) == following.json(*command)
    assert json_lines("explain", "b.com", "--state", other)[0]["queries"] == 10
    assert (other / "secret").read_bytes() == (following.state / "secret").read_bytes()
    assert [p for p in (file, other, *other.rglob("*")) if p.stat().st_mode & 0o077] == []
    assert "not empty" in refusal("restore", file, "--state", other)

    (tmp_path / "cut.zip").write_bytes(file.read_bytes()[:-1000])
    with zipfile.ZipFile(shutil.copy(file, tmp_path / "sly.zip"), "a") as archive:
        archive.writestr("models/../../escaped", "")
    for bad in ("cut.zip", "sly.zip"):
        assert "no whole backup" in refusal("restore", tmp_path / bad, "--state", tmp_path / "new")
        assert list((tmp_path / "new").iterdir()) == []


def test_a_newer_state_stops_the_daemon(following, trained_state):
    with closing(sqlite3.connect(trained_state / "state.db")) as database:
        database.execute("PRAGMA user_version = 99")
    assert "newer dnsguard" in refusal(
        "run", "--config", following.config, "--state", trained_state
    )


def test_no_secret_and_no_draw_is_told(following):
    following.start().send(tunnel("a.com", 80))
    (row,) = following.json("incidents", "list")
    told = [
        following.command(*c, "--json").stdout
        for c in (["explain", "a.com"], ["model", "show"], ["incidents", "show", row["id"]])
    ]
    text = "".join([*told, str(following.events()), str(following.metrics()), following.log()])
    secret, now = (following.state / "secret").read_bytes(), int(time.time())
    draw = Draws(secret).draw(domain_key(name("a.com")), (now - now % 86_400, 86_400))
    for spelling in (
        secret.hex()[:12],
        base64.b64encode(secret)[:12].decode(),
        f"{draw:.12f}"[:7],
        f"{draw:.6f}",
    ):
        assert spelling not in text
    assert [p for p in contents(following.state) if p.stat().st_mode & 0o077] == []
