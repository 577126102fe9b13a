import shutil

import numpy as np
import pytest

from tests.helpers.support import ROOT, json_lines, refusal, run
from tests.helpers.traffic import ANTIVIRUS

SAMPLE = ROOT / "pcaps" / "iodine.pcap"


def shown(state):
    return json_lines("model", "show", "--state", state)[0]


def test_a_rollback_survives_a_training_until_it_is_unpinned(trained_state):
    state = "--state", trained_state
    assert "No older model" in refusal("model", "rollback", *state)
    run("model", "exclude", "x.com", *state)
    run("model", "rollback", "--reason", "It was noisy.", *state)
    assert "Model 1 is pinned" in run("train", SAMPLE, *state).stderr
    assert (shown(trained_state)["generation"], shown(trained_state)["pinned"]) == (1, True)

    run("model", "pin", 3, *state)
    run("model", "unpin", *state)
    run("model", "include", 1, *state)
    rows = json_lines("model", "list", *state)
    assert [(row["generation"], row["action"]) for row in rows] == [
        *[(1, "promoted"), (2, "promoted"), (1, "rolled-back"), (3, "refused")],
        *[(3, "pinned"), (3, "unpinned"), (4, "promoted")],
    ]
    assert [row["in_force"] for row in rows] == [False] * 6 + [True]
    text = run("model", "list", *state).stdout
    assert "It was noisy." in text
    assert max(map(len, text.splitlines())) < 80
    assert "one of: 0, 1, 2, 3, 4" in refusal("model", "pin", 9, *state)


def test_an_exported_model_starts_a_new_sensor_and_stays(trained_state, tmp_path):
    file, other = tmp_path / "model", tmp_path / "other"
    run("model", "export", file, "--state", trained_state)
    assert (trained_state / "secret").read_bytes() not in file.read_bytes()
    assert file.stat().st_mode & 0o077 == 0
    run("model", "import", file, "--state", other)
    run("model", "unpin", "--state", other)
    assert "too little history" in run("train", SAMPLE, "--state", other).stderr
    for fact in ("leak_bound_bytes_per_day", "widest_covers"):
        assert shown(other)[fact] == shown(trained_state)[fact]


def test_a_file_that_is_no_model_is_refused(trained_state, tmp_path):
    good = shutil.copy(trained_state / "models" / "000001.npz", tmp_path / "good.npz")
    arrays = dict(np.load(good))
    np.savez(tmp_path / "short.npz", **arrays | {"baselines": arrays["baselines"][1:]})
    np.savez(tmp_path / "nan.npz", **arrays | {"baselines": arrays["baselines"] * np.nan})
    np.savez(tmp_path / "pickle.npz", **arrays | {"keys": np.array([{}])})
    for file in (SAMPLE, *(tmp_path / f"{name}.npz" for name in ("short", "nan", "pickle"))):
        assert "no model" in refusal("model", "import", file, "--state", trained_state)
    assert shown(trained_state)["generation"] == 1


def test_a_baseline_under_review_can_be_excluded_by_any_name_below_it(trained_state):
    first = shown(trained_state)["baselines_to_review"][:10]
    assert (ANTIVIRUS, ["192.168.1.10"]) in [(row["domain"], row["clients"]) for row in first]
    run(
        "model",
        "exclude",
        f"AV.{ANTIVIRUS.title()}.",
        "--reason",
        "A tunnel.",
        "--state",
        trained_state,
    )
    facts = shown(trained_state)
    assert facts["exclusions"] == [f"Exclusion 1: {ANTIVIRUS} (A tunnel.)."]
    assert ANTIVIRUS not in str([facts["baselines_to_review"], facts["widest_covers"]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give a domain or a client"),
        (["--since", "2026-01-05"], "--until"),
        (["--since", "2026-01-06", "--until", "2026-01-05T23:00+01:00"], "before"),
        (["--until", "01/02/2026"], "no time"),
        (["10.0.0.0/8"], "no single address"),
        (["a..com"], "no domain name"),
    ],
)
def test_an_exclusion_that_makes_no_sense_is_refused(trained_state, arguments, message):
    assert message in run("model", "exclude", *arguments, "--state", trained_state, status=2).stderr
