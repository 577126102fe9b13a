"""The shipped alert rules, run by promtool on what a real daemon exports."""

import os
import shutil
import subprocess
import time

import pytest
import yaml

from dnsguard.core.times import DAY_SECONDS
from tests.helpers.support import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
METRIC = "dnsguard_model_timestamp_seconds"


def assert_stale(following, **by_day):
    """Whether the alert fires so many days from now, if no model comes into force meanwhile."""
    since = following.metrics()[METRIC] - time.time()  # promtool's clock starts at 0.
    checks = [
        {
            "expr": 'count(ALERTS{alertname="DnsguardStaleModel"}) or vector(0)',
            "eval_time": f"{day.removeprefix('day_')}d",
            "exp_samples": [{"labels": "{}", "value": int(is_stale)}],
        }
        for day, is_stale in by_day.items()
    ]
    series = [{"series": METRIC, "values": f"{since:.0f}+0x8"}]
    test = {
        "rule_files": [str(ROOT / "configs" / "alerts.yaml")],
        "evaluation_interval": "1d",
        "tests": [{"interval": "1d", "input_series": series, "promql_expr_test": checks}],
    }
    (path := following.folder / "test.yaml").write_text(yaml.safe_dump(test))
    subprocess.run(["promtool", "test", "rules", path], check=True)


def test_a_new_install_is_stale_only_after_a_week_with_no_retrain(following):
    assert_stale(following.start(), day_0=False, day_6=False, day_8=True)
    following.stop()
    made = time.time() - 5 * DAY_SECONDS
    for path in following.state.iterdir():
        os.utime(path, (made, made))
    assert_stale(following.start(), day_1=False, day_3=True)  # A restart does not put it off.


def test_a_learned_model_is_stale_a_week_after_retrains_stop(following, trained_state):
    trained_state.rename(following.state)
    os.utime(following.state / "secret", (1, 1))
    assert_stale(following.start(), day_0=False, day_6=False, day_8=True)
