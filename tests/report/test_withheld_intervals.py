"""A quantity with no interval has none anywhere that it is shown."""

import json
from dataclasses import replace

import pytest

import postbayes as pb
from postbayes._cli import console, results

REASON = "the rows cannot tell"


@pytest.fixture(scope="module")
def both(comparison):
    whole = comparison.posteriors["Bayes"]
    part = replace(whole._result, info={**whole.info, "no_interval": {"Intercept": REASON}})
    return pb.Comparison({"whole": whole, "part": pb.Posterior(part)})


def bars(axes):
    return sum(len(set(each.get_xdata())) == 2 for each in axes.lines)


def test_plots_show_only_its_mean(both):
    slope, sigma = both.posteriors["part"].plot(names=["Intercept", "sigma"]).axes[:2]
    assert (bars(slope), len(slope.patches), bars(sigma), len(sigma.patches)) == (0, 0, 2, 1)
    assert [bars(axes) for axes in both.plot(names=["Intercept", "sigma"]).axes] == [2, 4]


def test_tables_and_the_report_say_why(both, tmp_path, monkeypatch):
    monkeypatch.setattr("postbayes._report.figures.image", lambda panel, size: b"")
    both.report(tmp_path / "both.html")
    page, part = (tmp_path / "both.html").read_text("utf-8"), both.posteriors["part"]

    assert both.table.loc["Intercept"].isna().tolist() == [False] * 5 + [True] * 3
    assert page.count("<small>no interval</small>") == 1
    for text in (page, repr(both), " ".join(results.comparison_text(both)), results.posterior_text(part)):
        assert f"since {REASON}" in text
        assert " nan" not in text.lower()


def test_json_has_nulls(both, capsys):
    console.show_json(results.posterior_json(both.posteriors["part"]))
    found = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert [found["summary"]["Intercept"][key] for key in ("sd", "lower", "upper")] == [None] * 3
    assert found["info"]["no_interval"] == {"Intercept": REASON}
