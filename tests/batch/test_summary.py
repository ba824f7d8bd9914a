"""Reading results, and their statistics, against figures worked out by hand."""

import contextlib
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy import stats

from shardplan import InputError, read_history, read_results, report, summarize
from shardplan.report.tables import caveats

CSV = """\
input,method,seed,status,objective,bound,seconds,family
a,greedy,0,feasible,8,1,1,x
b,greedy,0,feasible,3,1,1,x
c,greedy,0,feasible,5,1,1,y
d,greedy,0,feasible,5,1,1,y
e,greedy,0,unknown,,1,1,y
a,mine,0,optimal,1,1,2,x
b,mine,0,feasible,6,1,2,x
c,mine,0,feasible,5,1,2,y
d,mine,0,crash,,,,y
e,mine,0,feasible,9,1,2,y
"""
STORED = Path(__file__).parent / "results_v1"


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "results.csv").write_text(text, encoding="utf-8")
        return read_results(tmp_path / "results.csv")

    return read


def test_summary(read):
    mine = summarize(read(CSV)).set_index("method").loc["mine"]
    logs = np.log([1 / 8, 2, 1])
    interval = np.exp(stats.ttest_1samp(logs, 0).confidence_interval())
    assert mine["ratio"] == pytest.approx(0.25 ** (1 / 3))
    assert [mine["ratio_low"], mine["ratio_high"]] == pytest.approx(interval)
    # It wins on a and, by having a plan, on e. It loses on b and, by its crash, on d.
    assert list(mine[["compared", "wins", "ties", "losses"]]) == [3, 2, 1, 2]
    assert list(mine[["runs", "plans", "optimal", "failed"]]) == [5, 4, 1, 1]


def test_more_seeds_do_not_narrow_the_interval(read):
    again = CSV.partition("\n")[2].replace(",0,", ",1,")
    figures = ["ratio", "ratio_low", "wins"]
    assert summarize(read(CSV + again))[figures].equals(summarize(read(CSV))[figures])


def test_groups_and_another_baseline(read):
    summary = summarize(read(CSV), baseline="mine", by="family").set_index(["family", "method"])
    assert summary.at[("x", "greedy"), "ratio"] == pytest.approx(2)
    assert summary.at[("y", "greedy"), "ratio"] == 1
    with pytest.raises(InputError, match="did you mean 'family'"):
        summarize(read(CSV), by="famly")


def test_costs_of_zero(read):
    text = CSV.replace("8,1,1", "0,0,1").replace("1,1,2", "0,0,2").replace("6,1,2", "0,0,2")
    mine = summarize(read(text)).iloc[1]
    assert list(mine[["ratio", "compared", "wins", "ties"]]) == [1, 2, 2, 2]


def test_a_disproved_bound_is_pointed_out(read):
    assert caveats(read(CSV)) == []
    assert "bound on a:" in caveats(read(CSV.replace("8,1,1", "8,2,1")))[0]
    assert "bound on e:" in caveats(read(CSV.replace("unknown,,1", "infeasible,,")))[0]


def test_the_profile_counts_failures(read):
    greedy, mine = report.plot_profile(read(CSV)).lines
    assert list(mine.get_xdata()[:2]) == [1, 2] and list(mine.get_ydata()) == [0.6, 0.8, 0.8]
    assert list(greedy.get_xdata()[:2]) == [1, 8] and greedy.get_ydata()[-1] == 0.8


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CSV.replace("\n", "\r\n"),
        CSV.replace(",", ";") + ";;;;;;;\n",
        "\n" + CSV.replace(",", " , ").replace("input", "Input").replace("crash", "Crash"),
    ],
)
def test_results_as_spreadsheets_save_them(read, text):
    assert read(text).equals(read(CSV))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("My results\n" + CSV, "the first line must name the column 'input'"),
        (CSV.replace(",", ";").replace(";8;", ";8,5;"), "row 1: objective must be a number"),
        (CSV.replace(",8,", ",nan,"), "row 1: objective must be a number"),
        (CSV.replace(",8,", ",,"), "row 1: its objective does not fit the status 'feasible'"),
        (CSV + "a,mine,0,feasible,1,1,1,x", "row 11 repeats"),
    ],
)
def test_unclear_results_are_refused(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(at=st.integers(0, len(CSV)), cut=st.integers(0, 3), put=st.text(',;"\n-0e.x', max_size=3))
def test_any_results_are_summarised_or_refused(read, at, cut, put):
    with contextlib.suppress(InputError):
        results = read(CSV[:at] + put + CSV[at + cut :])
        assert summarize(results)["runs"].sum() == len(results)


def test_a_stored_folder_of_version_1_opens():
    results, history = read_results(STORED), read_history(STORED)
    assert list(results["method"]) == ["greedy", "cpsat"] * 2
    assert list(read_results(STORED / "results.csv")["objective"]) == pytest.approx(
        list(results["objective"])
    )
    greedy, _, cpsat, proof = report.plot_convergence(results, history).lines
    assert greedy.get_ydata()[0] == 0
    assert [cpsat.get_ydata()[-1], proof.get_ydata()[-1]] == pytest.approx([1, 1], rel=1e-5)
    tight, loose = report.plot_capacity(results).lines[1].get_ydata()
    assert math.isclose(tight, results["objective"][1] / results["objective"][3]) and loose == 1
