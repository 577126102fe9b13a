import copy
from dataclasses import replace

import numpy as np
import pytest

from dnsguard.config import Config
from dnsguard.core.batch import Batch
from dnsguard.core.keys import domain_key
from dnsguard.core.times import SECOND
from dnsguard.core.windows import BURST, BYTES, FEATURES
from dnsguard.detect.draws import Draws
from dnsguard.model.model import Model, Rule
from dnsguard.outputs.ecs import incident_event
from dnsguard.pipeline import Pipeline
from dnsguard.store.store import Store
from tests.helpers.support import SECRET, VIEWS, batch_of, pipeline, windows_of
from tests.helpers.traffic import MIDNIGHT, name, query, site, tunnel

SHORT, SIX_HOURS, DAY = (VIEWS[f"domain-{span}"] for span in ("20s", "6h", "24h"))
TIGHT = Model(
    (Rule(SHORT, 100, 1000), Rule(SIX_HOURS, 100, 1000), Rule(VIEWS["client-6h"], 300, 300))
)
EXAMPLE = domain_key(name("example.com"))


def told(alerts):
    return list(map(incident_event, alerts))


@pytest.fixture(scope="module")
def mixed():
    return batch_of(
        [*site(hours=2, start_hour=23), *tunnel("example.com", 900, 86_380, gap=0.05)]
    ).sorted_by_time()


@pytest.mark.parametrize("draw", ["day", "window"])
@pytest.mark.parametrize("size", [1, 7, 500])
def test_other_batches_change_nothing(mixed, draw, size):
    model = replace(TIGHT, draw=draw)
    alerts = list(pipeline(model).run([mixed]))
    assert len({m.trigger.view for alert in alerts for m in alert.incident.members}) > 1
    assert told(pipeline(model).run(mixed.slices(size))) == told(alerts)
    assert windows_of(mixed.slices(size)) == windows_of([mixed])


def test_swapping_the_model_between_batches_changes_nothing(mixed):
    run, alerts = pipeline(TIGHT), []
    for batch in mixed.slices(50):
        alerts += run.feed(*run.parse_names(batch))
        run.reconfigure(run.config, TIGHT)
    assert told(alerts + run.close_windows()) == told(pipeline(TIGHT).run([mixed]))


def test_a_view_that_comes_into_force_has_its_totals():
    run, batch = pipeline(Model(())), batch_of(tunnel("example.com", 31, gap=60))
    assert run.feed(*run.parse_names(batch[:30])) == []
    run.reconfigure(run.config, Model((Rule(SIX_HOURS, 100, 100),)))
    (alert,) = run.run([batch[30:]])
    assert alert.incident.trigger.features["bytes"] > 30 * 30


def test_a_quiet_link_closes_its_window():
    run, batch = pipeline(TIGHT), batch_of(tunnel("example.com", 30))

    def domains_flagged_by(seconds, rows):
        ticked = Batch(rows.rows, rows.text, (MIDNIGHT + seconds) * SECOND)
        return [alert.key for alert in run.feed(*run.parse_names(ticked)) if alert.key == EXAMPLE]

    assert domains_flagged_by(19, batch) == []
    assert domains_flagged_by(20, batch[:0]) == [EXAMPLE]


def test_a_burst_alerts_before_its_window_closes():
    run = pipeline()
    (alert,) = run.feed(*run.parse_names(batch_of(tunnel("example.com", 60))))
    assert (alert.incident.trigger.probability, alert.opens) == (1, True)
    assert 1500 <= alert.incident.trigger.features["burst"] < 1550


def test_only_the_excess_over_a_baseline_counts():
    baselines = np.zeros((1, 1, len(FEATURES)), np.float32)
    baselines[..., [BYTES, BURST]] = 1000
    model = Model((Rule(SHORT, 1e6, 1e6),), "day", 3, [EXAMPLE], baselines)
    assert list(pipeline(model).run([batch_of(tunnel("example.com", 120))])) == []
    (alert,) = pipeline(model).run([batch_of(tunnel("example.com", 160))])
    assert 4500 <= alert.incident.trigger.features["burst"] < 4550
    assert alert.incident.trigger.baseline["burst"] == 1000


def test_keys_are_flagged_at_their_probability_with_one_draw_for_all_looks():
    domains = [f"domain{number}.com" for number in range(1000)]
    own = (tunnel(d, 10, gap=100, client=f"10.0.{n >> 8}.{n & 255}") for n, d in enumerate(domains))
    batch = batch_of(packet for packets in own for packet in packets).sorted_by_time()
    model = Model((Rule(SIX_HOURS, 200, 200), Rule(DAY, 200, 200)))
    run = pipeline(model)
    flagged = [alert.key for alert in run.run([batch])]
    assert len(set(flagged)) == len(flagged) == pytest.approx(run.stats().expected_alerts, abs=50)
    assert 350 < run.stats().expected_alerts < 500  # Each is charged some 350 B.
    assert {alert.key for alert in pipeline(model, secret=b"other").run([batch])} != set(flagged)


def test_draws_are_uniform_and_differ_by_day():
    draws = np.array(
        [
            [Draws(SECRET).draw(b"%d" % key, (day, 86400)) for key in range(4000)]
            for day in (0, 86400)
        ]
    )
    assert np.histogram(draws, 4, (0, 1))[0].tolist() == pytest.approx([2000] * 4, rel=0.08)
    assert abs(np.corrcoef(draws)[0, 1]) < 0.05


def test_an_incident_spans_midnight_and_ends_after_a_quiet_day():
    packets = [p for day in (0, 1, 3) for p in tunnel("example.com", 200, day * 86400, 1, seed=day)]
    alerts = pipeline().run([batch_of(packets)])
    first, second, third = (alert for alert in alerts if alert.action != "escalated")
    assert [alert.action for alert in (first, second, third)] == ["opened", "closed", "opened"]
    assert first.incident.id == second.incident.id != third.incident.id
    assert second.seconds == MIDNIGHT + 3 * 86400
    assert len({first.id, second.id, third.id}) == 3


def test_a_restart_keeps_the_totals_and_does_not_reopen():
    model, batch = Model((Rule(DAY, 1e9, 1e9),)), batch_of(tunnel("example.com", 60, gap=60))
    before = pipeline(model)
    list(before.run([batch[:30]]))
    checkpoint, whole = copy.deepcopy(before.checkpoint()), pipeline(model)
    list(whole.run([batch[:31]]))

    after = pipeline(Model((Rule(DAY, 100, 100),)))
    (alert,) = after.run([batch[30:31]], checkpoint)
    assert (
        alert.incident.trigger.features["bytes"]
        == whole.checkpoint()["totals-domain-86400"]["features"][:, BYTES].max()
    )
    again = Pipeline(Config(), after.model, SECRET, incidents=[alert.incident])
    assert list(again.run([batch[31:]], checkpoint)) == []


def test_traffic_from_before_a_checkpoint_is_metered_afresh():
    batch = batch_of([*tunnel("example.com", 60), query(3600, "example.org")])
    first = pipeline()
    alerts = list(first.run([batch]))
    assert list(pipeline().run([batch], first.checkpoint())) == alerts != []


@pytest.mark.parametrize("cut", [1500, 2000, 2400])
def test_a_crash_after_saved_changes_loses_no_query(mixed, cut, tmp_path):
    """Only the meter's tree is older, so the bytes may differ."""

    def queries(run):
        rows = run.checkpoint()["totals-domain-86400"]
        return sorted(zip(rows["key_hash"].tolist(), rows["features"][:, 0].tolist(), strict=True))

    before, whole, after = (pipeline(TIGHT) for _ in range(3))
    with Store(tmp_path, access="write") as store:
        for part in (mixed[: cut - 60], mixed[cut - 60 : cut - 30], mixed[cut - 30 : cut]):
            before.feed(*before.parse_names(part))
            store.save_checkpoint(before.checkpoint(only_changes=True))
        assert (tmp_path / "changes.npz").stat().st_size < 300_000
        list(after.run([mixed[cut:]], store.checkpoint()))
    list(whole.run([mixed]))
    assert queries(after) == queries(whole)
