import pytest

from tests.helpers.support import ROOT, json_lines, refusal, run


def test_regret_prints_a_line_for_each_run():
    (row,) = json_lines("paper", "regret", "--dims", 3, "--solver", "eda", "--runs", 1, "--seed", 7)
    assert (row["n"], row["solver"]) == (3, "eda")
    assert row["sampled_regret_percent"] <= row["regret_percent"] <= 1
    assert row["false_positive_rate"] == pytest.approx(0.05, abs=0.01)
    assert row["seconds"] > 0
    rows = json_lines("paper", "regret", "--dims", "1, 2", "--solver", "cfs", "--runs", 2)
    assert [row["regret_percent"] for row in rows] == pytest.approx([0] * 4, abs=0.01)


@pytest.fixture
def experiment(tmp_path):
    def experiment(*arguments):
        rows = json_lines("paper", *arguments, "--plot", tmp_path / "plot.png")
        assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
        return rows

    return experiment


def test_table_1_as_text(tmp_path):
    lines = run("paper", "table1", "--dims", 1, cwd=tmp_path).stdout.splitlines()
    (row,) = (line.split() for line in lines if line.startswith("1 "))
    assert (row[1], row[3], row[5]) == ("1000", "0.1", "3,241")
    assert (tmp_path / "table1.png").exists()


@pytest.mark.slow
def test_table_2(experiment):
    identity, additive = experiment("table2", "--dims", 10)
    assert [identity["eda"], additive["eda"]] == pytest.approx([5, 5], abs=1)
    assert (identity["lp"], additive["eda_paper"]) == (None, 5.09)


@pytest.mark.slow
def test_figure_2(experiment):
    (row,) = experiment("figure2", "--dims", 3)
    assert row["eda"] < 1 < row["lp"]
    assert row["additive_eda_against_lp"] < 0


@pytest.mark.slow
def test_table_3(experiment, site_day):
    rows = {row["detector"]: row for row in experiment("table3", site_day)}
    assert set(rows) == {"EDA", "PCA", "IF", "KNN", "CBLOF"}
    assert all(row["false_positive_percent"] < 6.5 for row in rows.values())
    # Not KNN: this site has so few distinct windows that it learns them by heart.
    assert min(rows[name]["times_eda"] for name in ("PCA", "IF", "CBLOF")) > 1.46


@pytest.mark.slow
def test_figures_1_and_3(experiment, site_day):
    here, paper = experiment("figure1", site_day)
    assert 0 < here["lowest"] <= here["highest"] != paper["highest"]
    first, *_, last = experiment("figure3", site_day, "--iterations", 100)
    assert first["multiplier"] == 1
    assert last["utility"] < first["utility"]


def test_poisoning(experiment):
    for row in experiment("poisoning", "--sizes", "5,50", "--runs", 3):
        assert 0 < row["norm_change"] < row["clean_norm"] < row["bound_paper"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["regret", "--dims", "3,x"], "--dims takes numbers"),
        (["regret", "--dims", "1,20", "--solver", "lp"], "fewer steps"),
        (["table3", ROOT / "pcaps" / "iodine.pcap"], "Give at least 400"),
        (["table1", "--plot", "plot.docx"], "png, svg or pdf"),
    ],
)
def test_bad_requests(arguments, cause):
    assert cause in refusal("paper", *arguments)
