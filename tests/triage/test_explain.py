"""`explain`, where a client's own total or a learned baseline would mislead."""

import re
import shutil
import time

import pytest

from dnsguard.evaluate.pcap_writer import write_capture
from tests.helpers.stored import watch
from tests.helpers.support import json_lines, run
from tests.helpers.traffic import CLIENT, MIDNIGHT, query, site, tunnel

DAY, OTHER, BYSTANDER = 86_400, "192.168.1.77", "192.168.1.88"


def explained(state, key, *at):
    return json_lines("explain", key, *at, "--state", state)[0]


@pytest.mark.parametrize("verdict", [None, "malicious"])
def test_a_client_is_told_with_all_its_incidents_and_what_it_sent_in_each(trained_state, verdict):
    """The domains have baselines, so the client's own total has almost none of it."""
    packets = [
        *tunnel("t.site1.com", 500, 2 * DAY),
        *tunnel("t.site1.com", 900, 2 * DAY, seed=1, client=OTHER),
        *tunnel("t.site2.com", 200, 2 * DAY + 100),
        query(2 * DAY + 30, "www.site1.com", BYSTANDER),
    ]
    ids = watch(trained_state, packets, verdict)
    at = "--at", "2026-01-07T00:30"
    facts = explained(trained_state, CLIENT, *at)
    assert (facts["answer"], facts["incident"]) == ("incident", ids[0])
    assert [(part["id"], part["domain"], part["queries"]) for part in facts["incidents"]] == [
        (ids[0], "site1.com", 500),
        (ids[1], "site2.com", 200),
    ]
    assert all(30 < part["bytes_charged"] / part["queries"] < 36 for part in facts["incidents"])
    text = " ".join(
        (printed := run("explain", CLIENT, *at, "--state", trained_state).stdout).split()
    )
    assert re.search(rf"{ids[0]}, with 1\d\.\d kB under site1.com; and of incident {ids[1]}", text)
    assert max(map(len, printed.splitlines())) < 80

    bystander = explained(trained_state, BYSTANDER, *at)
    assert bystander["answer"] == "below the line"
    assert [(part["id"], part["queries"]) for part in bystander["incidents"]] == [(ids[0], 1)]
    assert explained(trained_state, CLIENT, "--at", "2026-01-06T12:00")["incidents"] == []


def test_a_client_that_the_evidence_has_no_room_for_is_still_part_of_the_incident(tmp_path):
    crowd = [p for n in range(200) for p in tunnel("a.com", 60, n, seed=n, client=f"10.0.0.{n}")]
    (incident,) = watch(state := tmp_path / "state", [*crowd, *tunnel("a.com", 20, 1000, seed=-1)])
    facts = explained(state, CLIENT)
    assert (facts["answer"], facts["incident"]) == ("incident", incident)
    assert facts["domains"][0]["bytes_charged"] > 20 * 30


@pytest.fixture(scope="module")
def poisoned(tmp_path_factory):
    """A state that was trained on a loud tunnel and on a slow one, and what `train` said."""
    folder = tmp_path_factory.mktemp("poisoned")
    packets = [
        *site(30),
        *tunnel("t.loud.com", 700, 10 * 3600, client=OTHER),
        *tunnel("t.slow.com", 700, 10 * 3600, gap=30),
    ]
    write_capture(folder / "capture", sorted(packets))
    return folder / "state", run("train", folder / "capture", "--state", folder / "state").stderr


def test_a_baseline_does_not_excuse_the_tunnel_that_it_was_learned_from(poisoned):
    (state, said), at = poisoned, ("--at", "2026-01-05T23:00")
    assert "opened incidents on loud.com." in said
    loud, client, slow = (explained(state, key, *at) for key in ("loud.com", OTHER, "slow.com"))
    assert (loud["answer"], loud["views"][0]["baseline_bytes"]) == ("not watched", 0)
    assert "model exclude" in loud["message"]
    assert (client["answer"], client["domains"][0]["domain"]) == ("not watched", "loud.com")
    assert client["domains"][0]["bytes_charged"] > 700 * 30
    assert slow["answer"] == "below the line"
    assert "learned from its own traffic" in slow["message"]
    assert "model exclude" not in explained(state, "site300.com", *at)["message"]


def test_a_later_day_still_points_to_the_tunnel_that_was_learned(poisoned, tmp_path):
    state = shutil.copytree(poisoned[0], tmp_path / "state")
    (at,) = re.findall(r"--at (\S+Z)", explained(state, "loud.com")["message"])
    assert explained(state, "loud.com", "--at", at)["answer"] == "not watched"

    after_training = time.time() - MIDNIGHT + 60
    assert watch(state, tunnel("t.loud.com", 700, after_training, seed=1, client=OTHER)) == []
    facts = explained(state, "loud.com")
    assert facts["answer"] == "below the line"
    assert "which is over the starter's line" in facts["message"]
