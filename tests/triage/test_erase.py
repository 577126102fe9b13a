"""`forget` beside other commands, and on names that are easy to miss."""

import ipaddress
import subprocess
import sys
from contextlib import contextmanager

import pytest

from dnsguard.config import Config
from dnsguard.errors import InputError
from dnsguard.store.store import Store
from dnsguard.triage.verdicts import give_verdict
from tests.helpers.lab import DNSGUARD, wait_for
from tests.helpers.support import refusal
from tests.helpers.traffic import ANTIVIRUS, name, query, tunnel

SYMBOLS = bytes.maketrans(b"abcdefghijklmnopqrstuvwxyz0123456789-", bytes(range(1, 38)))

# A command that stops just before it first writes a file of this name, until it gets a line.
PAUSING = """
import sys
from dnsguard.__main__ import main

waits_at = [sys.argv.pop(1)]

def pause(event, arguments):
    if event == "open" and waits_at and f"{waits_at[0]}.draft" in str(arguments[0]):
        waits_at.clear()
        print("paused", flush=True)
        input()

sys.addaudithook(pause)
main()
"""


def traces(state, *names):
    """The files that hold one of the names: as text, in wire form, in hex, or as the meter does."""
    needles = [
        form
        for n in names
        for form in (n.encode(), name(n), name(n).hex().encode(), n.encode().translate(SYMBOLS))
    ]
    files = (path for path in state.rglob("*") if path.is_file())
    return {
        p.name for p in files for data in [p.read_bytes().lower()] for n in needles if n in data
    }


@contextmanager
def paused(file, *arguments):
    command = [sys.executable, "-c", PAUSING, file, *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"paused\n"
        yield
        process.communicate(b"\n")
    assert process.returncode == 0


def started(*arguments):
    """It has ended, or says that it waits."""
    process = subprocess.Popen([*DNSGUARD, *map(str, arguments)], stderr=subprocess.PIPE)
    if not any(line.startswith(b"Waiting") for line in process.stderr):
        process.wait()
    return process


def finish(process):
    _, said = process.communicate(timeout=120)
    assert process.returncode == 0, said


@pytest.mark.parametrize(
    ("file", "other"),
    [
        ("absences.npz", ["model", "exclude", "x.com"]),
        ("000001.npz", ["forget", "site1.com"]),
        ("absences.npz", ["forget", "site1.com"]),
    ],
)
def test_no_other_command_writes_back_what_is_forgotten(trained_state, file, other):
    assert traces(trained_state, ANTIVIRUS)
    with paused(file, *other, "--state", trained_state):
        forgetting = started("forget", ANTIVIRUS, "--state", trained_state)
    finish(forgetting)
    assert traces(trained_state, ANTIVIRUS) == set()
    assert bool(traces(trained_state, "site1.com")) == ("site1.com" not in other)


def test_a_writer_that_starts_meanwhile_waits_for_forget(trained_state, site_day):
    with paused("checkpoint.npz", "forget", ANTIVIRUS, "--state", trained_state):
        training = started("train", site_day, "--state", trained_state)
        assert training.poll() is None
    finish(training)


def test_a_verdict_that_forget_overtakes_stores_nothing(following):
    following.start().send(tunnel("example.com", 80))
    following.stop()
    with Store(following.state, access="edit") as store:
        (record,) = store.incidents.all()
        following.command("forget", "example.com")
        with pytest.raises(InputError, match="No incident"):
            give_verdict(store, Config(), record, "malicious", "", 0)
        assert store.feedback.exclusions() == []


@pytest.mark.parametrize(
    ("client", "is_running", "pseudonyms"),
    # A private reverse zone is not charged, and so leaves nothing to forget.
    [("11.168.7.23", True, False), ("2001:db9::23", False, False), ("11.168.7.23", True, True)],
)
def test_a_clients_reverse_name_goes_with_it(following, client, is_running, pseudonyms):
    reverse = ipaddress.ip_address(client).reverse_pointer
    following.configure(pseudonyms=pseudonyms)
    neighbour = reverse.replace("3", "4", 1)
    following.start().send([query(0, reverse), *tunnel(neighbour, 80), *tunnel(reverse, 5)])
    (incident,) = following.json("incidents", "list")
    following.command("incidents", "show", incident["id"])
    if not is_running:
        following.stop()
    assert traces(following.state, reverse)
    following.command("forget", client)
    if is_running:
        following.stop()
    assert traces(following.state, reverse) == set()
    assert neighbour in following.command("incidents", "show", incident["id"], "--json").stdout


@pytest.mark.parametrize("is_running", [True, False])
def test_a_bare_host_name_is_forgotten_with_all_below_it(following, is_running):
    asked = ["laptop-7", "wpad", "client", *(f"alices-secret{n}.printer.wpad" for n in range(9))]
    following.start().send([*(query(0, text) for text in asked), *tunnel("kept.com", 80)])
    following.command("explain", "kept.com")
    if not is_running:
        following.stop()
    for host, gone in (("laptop-7", ["laptop-7"]), ("wpad", ["wpad", "alices-secret"])):
        assert all(traces(following.state, text) for text in gone)
        following.command("forget", host)
        assert traces(following.state, *gone) == set()
    following.command("forget", "client")  # Every incident's event has this word.
    with Store(following.state) as store:
        assert any("kept.com" in line for _, line in store.outbox.after(0, 10))


@pytest.mark.parametrize("suffix", [".", "com", "co.uk", "anything.ck"])
def test_a_public_suffix_is_refused(trained_state, suffix):
    assert "spans many" in refusal("forget", suffix, "--state", trained_state)


def test_a_running_daemon_drops_a_forgotten_baseline(following, trained_state):
    trained_state.rename(following.state)
    following.start().command("forget", ANTIVIRUS)
    wait_for(lambda: following.log().count("Model 1 is active") > 1)
    following.send(tunnel(ANTIVIRUS, 80))
    assert following.events("incident-opened")[0]["dnsguard"]["baseline"]["bytes"] == 0
