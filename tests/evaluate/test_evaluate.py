import numpy as np
import pytest

from dnsguard.core.times import SECOND
from dnsguard.evaluate import other_detectors
from dnsguard.evaluate.attacks import Attack, Cover, Span, as_queries, check_payloads
from dnsguard.evaluate.comparison import _threshold
from dnsguard.evaluate.encodings import ENCODINGS
from dnsguard.evaluate.malware import SHAPES
from tests.helpers.support import ROOT, batch_of, json_lines, refusal, run
from tests.helpers.traffic import CLIENT, MIDNIGHT, address, name, query, tunnel

SPAN = Span(MIDNIGHT * SECOND, (MIDNIGHT + 21_600) * SECOND)


@pytest.mark.parametrize("encoding", ENCODINGS, ids=lambda encoding: encoding.name)
def test_each_attack_decodes_from_parsed_packets(encoding):
    cover = Cover("", address(CLIENT), (name("one.com"), name("two.com")), 0)
    attack = Attack(encoding, "even", cover, SPAN.times("even", 50))
    queries = as_queries([attack], batch_of([query(0, "example.com")]))
    check_payloads([attack], queries)
    assert max(symbol for symbol, _ in attack.payload()).bit_length() == encoding.bits
    with pytest.raises(AssertionError):
        check_payloads([attack], queries[::-1])


@pytest.mark.parametrize("pace", ["even", "burst", "edges", "ramp"])
def test_each_pace_stays_in_order_and_in_its_span(pace):
    times = SPAN.times(pace, 100).tolist()
    assert [SPAN.start, *times, SPAN.end] == sorted([SPAN.start, *times, SPAN.end])


def score(detector, packets):
    return detector(other_detectors.Traffic.from_batch(batch_of(packets))).tolist()


def test_other_detectors_by_hand():
    hosts = [(0, "ab.cd"), (1, "ab.cd"), (2, "AB.cd"), (119, "x"), (121, "yyyy"), (122, "")]
    packets = [query(seconds, f"{host}.example.com") for seconds, host in hosts]
    assert score(other_detectors.ibhh, packets) == [5 + 5 + 1]
    assert score(other_detectors.rita, packets) == [4]
    assert score(other_detectors.rita, [query(0, "1.2.3.4.in-addr.arpa")]) == [0]
    assert score(other_detectors.elastic, tunnel("example.com", 50, size=35)) == [2]
    assert score(other_detectors.elastic, tunnel("example.com", 50, size=30)) == [0]
    assert score(other_detectors.elastic, tunnel("example.com", 3, type=10)) == [1]
    assert 3000 < score(other_detectors.compression, tunnel("example.com", 100))[0] < 3600
    assert score(other_detectors.compression, packets[:1] * 1000)[0] < 60


def test_another_detectors_threshold_exempts_what_passed_it_while_learning():
    learning, test = np.array([900, 0, 0, 50]), np.array([1000, 300, 200, 100])
    assert _threshold(learning, test, 0) == (1000, 0, 0)
    assert _threshold(learning, test, 1) == (200, 1, 1)


def test_no_attacker_beats_the_bound_and_the_best_come_close(site_day, tmp_path):
    (result,) = json_lines("evaluate", site_day, "--plot", tmp_path / "plot.png")
    shares = [row["bytes_per_day"] / row["bound_bytes_per_day"] for row in result["attackers"]]
    assert 0.9 < max(shares) <= 1
    assert len({row["cover"] for row in result["attackers"]}) == 11
    assert (round(result["learning_hours"]), round(result["test_hours"])) == (18, 6)
    _, ours, *others = result["detectors"]
    assert len(others) == 6
    assert all(
        2 * ours["leak"]["bytes_per_day"] < other["leak"]["bytes_per_day"] for other in others
    )
    thefts = {(row["family"], row["activity"]): row for row in result["thefts"]}
    assert len(thefts) == len(SHAPES)
    for family in ("RogueRobin", "Saitama", "iodine", "dnscat2", "script"):
        key = thefts[family, "an SSH key"]
        assert key["charged_bytes"] > key["payload_bytes"] == 411
        assert key["untrained"]["incident_probability"] > 0.5
    assert thefts["RogueRobin", "a file"]["trained"]["incident_probability"] == 1
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_too_little_traffic_is_refused(tmp_path):
    assert "a day or more" in run("evaluate", ROOT / "pcaps", status=2, cwd=tmp_path).stderr
    assert "--plot" in refusal("evaluate", ROOT / "pcaps", "--plot", tmp_path / "no" / "plot.png")
