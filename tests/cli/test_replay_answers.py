"""What `replay` tells: its totals, its seed, and what it did and did not read."""

import csv
import gzip
import html
import itertools
import json
import os
import re

import numpy as np
import pytest

from dnsguard.core.addresses import address_text
from dnsguard.core.batch import Batch
from dnsguard.core.times import SECOND
from dnsguard.detect import seeding
from dnsguard.detect.draws import secret_from_seed
from dnsguard.evaluate.pcap_writer import write_capture
from dnsguard.features.pseudonyms import pseudonym
from dnsguard.model.bounds import bounds_of
from dnsguard.model.model import STARTER_PATH, Model
from tests.helpers.following import HEADER, zeek_line
from tests.helpers.support import ROOT, batch_of, run
from tests.helpers.traffic import LISTED, address, query, tunnel

IODINE = ROOT / "pcaps" / "iodine.pcap"


def seed_in(text):
    (seed,) = re.findall(r"seed (\d+)", text)
    return int(seed)


def page_text(path):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", path.read_text())).split())


def test_the_table_shows_each_incidents_total(tmp_path):
    packets = sorted([*tunnel("large.com", 6000), *tunnel("small.com", 60, client="10.0.0.1")])
    write_capture(capture := tmp_path / "capture", packets)
    rows = {row.split()[2]: row for row in run("replay", capture).stdout.splitlines()[2:]}
    for domain, carried in (("large.com", 180), ("small.com", 1.8)):
        assert carried < float(re.search(r"([\d.]+) kB +100%", rows[domain])[1]) < 1.2 * carried


def test_a_total_that_is_not_counted_to_the_end_says_so(tmp_path):
    """Only the first 1,000 open incidents gather evidence."""
    packets = [
        packet
        for n in range(1002)
        for packet in tunnel(f"d{n}.com", 50, n, 0.01, 39, client=f"10.0.{n // 250}.{n % 250}")
    ]
    write_capture(capture := tmp_path / "capture", packets)
    rows = run("replay", capture).stdout.splitlines()
    assert [row.split()[2] for row in rows if "or more" in row] == ["d1000.com", "d1001.com"]


@pytest.fixture(scope="module")
def leaks():
    """Ten slow leaks, each with about an even chance of an incident under the starter.

    Other queries come between theirs, so that the input fills several batches.
    """
    count = int(2 * bounds_of(Model.load(STARTER_PATH)).leak / 32)
    slow = (tunnel(f"leak{n}.com", count, n, 600, client=f"10.0.0.{n}") for n in range(10))
    return sorted(itertools.chain(*slow, (query(n / 2, LISTED) for n in range(80_000))))


def test_the_same_input_gives_the_same_findings_however_it_comes(leaks, tmp_path):
    whole, packed, parts = tmp_path / "whole", tmp_path / "packed", tmp_path / "parts"
    lines = [zeek_line(packet, packet.time / SECOND) for packet in leaks]
    whole.write_text(HEADER + "".join(lines))
    packed.write_bytes(gzip.compress(whole.read_bytes(), 1))
    parts.mkdir()
    for start in range(0, len(lines), 17_000):
        (parts / f"{start:06}").write_text(HEADER + "".join(lines[start : start + 17_000]))

    first = run("replay", whole, "--json", "--report", tmp_path / "page.html")
    events = [json.loads(line)["dnsguard"] for line in first.stdout.splitlines()]
    assert {event["decision"] for event in events} == {"drawn"}
    seed = seed_in(first.stderr)
    assert seed_in(page_text(tmp_path / "page.html")) == seed
    for again in (
        run("replay", "-", "--json", stdin=whole.read_bytes()),
        run("replay", packed, "--json"),
        run("replay", parts, "--json"),
        run("replay", whole, "--json", "--seed", seed),
    ):
        assert (again.stdout, seed_in(again.stderr)) == (first.stdout, seed)

    windows = run("windows", whole, "--view", "domain-24h")
    rows = csv.DictReader(windows.stdout.splitlines(), delimiter="\t")
    flagged = {row["domain"] for row in rows if row["flagged"] == "1"}
    assert seed_in(windows.stderr) == seed
    assert flagged == set(re.findall(r"leak\d\.com", first.stdout))


def secret_of(batch, size=2**15):
    secret, batches = seeding.secret_from_input(batch.slices(size))
    assert np.array_equal(np.concatenate([part.rows for part in batches]), batch.rows)
    return secret


def flood(count, seconds):
    """So many queries that the attacker wrote, with times in whole seconds, as some logs give."""
    batch = batch_of([query(0, "flood.com")])[np.zeros(count, int)]
    batch.rows["time"] += np.arange(count) * seconds // count * SECOND
    return batch


@pytest.mark.parametrize(("count", "seconds"), [(500_000, 30), (50_000, 7200)])
def test_the_attacker_cannot_keep_other_hosts_out_of_the_seed(count, seconds):
    """Neither by flooding the start of the input, nor by being alone in it for hours."""
    theirs = [query(seconds, "a.com"), query(seconds, "b.com"), query(seconds + 1e-6, "a.com")]
    first = flood(count, seconds)
    assert len({secret_of(Batch.join([first, batch_of([other])])) for other in theirs}) == 3


@pytest.mark.parametrize(("count", "seconds"), [(70_000, 7200), (100_000, 80), (1_100_000, 10)])
def test_other_batches_give_the_same_seed(count, seconds):
    batch = flood(count, seconds)
    assert len({secret_of(batch, size) for size in (999, 2**15, count)}) == 1


def test_an_endless_flood_is_not_held_in_memory():
    piece, given = flood(2**15, 1), itertools.count()
    seeding.secret_from_input(piece for _ in given)
    assert next(given) * len(piece) <= seeding.MAX_ROWS + len(piece)


def test_the_printed_seed_unlocks_no_pseudonym(tmp_path):
    (tmp_path / "config").write_text("pseudonyms: true")
    arguments = "replay", IODINE, "--config", tmp_path / "config"
    seed = seed_in((done := run(*arguments)).stderr)
    assert "fd6e:" in done.stdout
    assert address_text(pseudonym(secret_from_seed(seed), address("10.53.0.1"))) not in done.stdout
    assert run(*arguments, "--seed", seed).stdout == done.stdout


def test_a_states_secret_gives_no_seed_to_print(trained_state, tmp_path):
    done = run("replay", IODINE, "--state", trained_state, "--report", tmp_path / "page.html")
    for text in (done.stderr, page_text(tmp_path / "page.html")):
        assert "draws come from the state's secret" in text
        assert "seed" not in text.replace(str(tmp_path), "")


@pytest.mark.parametrize("copies", [1, 8])
def test_the_report_names_its_input_and_what_was_left_unread(tmp_path, copies):
    (folder := tmp_path / "in").mkdir()
    for number in range(copies):
        (folder / f"good-{number}.pcap").write_bytes(IODINE.read_bytes())
        (folder / f"notes-{number}.txt").write_text("Not DNS.\n")
    (folder / os.fsdecode(b"<script>\xff\x1b.pcap")).write_bytes(IODINE.read_bytes()[:-9])
    run("replay", folder, "--report", page := tmp_path / "page.html")
    read, unread = page_text(page).split(f"{copies + 1} files were not read in full")
    for number in range(copies):
        assert f"good-{number}.pcap" in read
        assert f"notes-{number}.txt" in unread
    assert r"<script>\udcff\x1b.pcap: It is cut in mid-packet" in unread
    assert "<script" not in page.read_text()

    run("replay", "-", "--report", page, stdin=IODINE.read_bytes())
    assert "Input: standard input" in page_text(page)
    assert "not read" not in page_text(page)
