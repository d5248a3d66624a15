"""Bad input ends in a message and exit code 2."""

from pathlib import Path

import pytest

import postbayes as pb

FIT = ("fit", "phones.csv", "calls ~ year")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["fits"], "fit"),
        (["fit", "phones.csv"], "FORMULA"),
        (["fit", "--sed", "calls ~ year"], "no option --sed"),
        (["fit", "absent.csv", "calls ~ year"], "no such file"),
        (["fit", "phones.csv", "calls ~ yaer"], 'Did you mean "year"'),
        (["fit", "phones.csv", "calls ~ open(year)"], "open"),
        ([*FIT, "--updat", "robust"], "--update"),
        ([*FIT, "--update", "robus"], "robust"),
        ([*FIT, "--draws", "many"], "--draws"),
        ([*FIT, "--draws", "0"], "draws must be"),
        ([*FIT, "--seed", "-1"], "seed must be"),
        ([*FIT, "--family", "poison"], 'Did you mean "poisson"'),
        ([*FIT, "--link", "logit"], 'no link "logit"'),
        ([*FIT, "--cluster", "town"], '--cluster names "town"'),
        ([*FIT, "--time", "yaer"], 'Did you mean "year"'),
        ([*FIT, "--weights", "calls"], '--weights names "calls", which is the response'),
        ([*FIT, "--cluster", "a", "--cluster", "b", "--cluster", "c"], "--cluster takes one column or two"),
        (
            [*FIT, "--cluster", "a", "--cluster", "b", "--time", "year"],
            "With --time, give --cluster one column",
        ),
        ([*FIT, "--strata", "a", "--time", "year"], "--strata does not go with --time."),
        ([*FIT, "--weights", "year", "--update", "bayes"], "cannot honour --weights."),
        ([*FIT, "--dates", "dym"], "--dates"),
        ([*FIT, "--sheet", "2"], "--sheet"),
        ([*FIT, "--rate", "0.5"], "--rate applies only with --update power, gibbs,"),
        ([*FIT, "--update", "robust", "--loss", "beta"], "--loss applies only with --update gibbs"),
        ([*FIT, "--update", "robust", "--power", "0.5"], "--power applies only with --loss beta or gamma"),
        ([*FIT, "--update", "gibbs", "--loss", "log", "--unit", "1"], "--unit applies only"),
        ([*FIT, "--update", "gibbs", "--loss", "beta", "--level", "0.5"], "--level applies only"),
        ([*FIT, "--update", "gibbs", "--loss", "beta", "--power", "high"], "power"),
        ([*FIT, "--update", "gibbs", "--loss", "quantile"], "needs --level"),
        ([*FIT, "--update", "gibbs"], "needs --loss"),
        ([*FIT, "--update", "power"], "needs --rate"),
        ([*FIT, "--update", "power", "--rate", "-1"], "above 0"),
        ([*FIT, "--update", "power", "--rate", "nan"], "above 0"),
        ([*FIT, "--update", "power", "--rate", "safebays"], 'Did you mean "safebayes"'),
        ([*FIT, "--update", "power", "--rate", "1", "--alpha", "5"], "--alpha applies only"),
        ([*FIT, "--bags", "5"], "--bags applies only with --update bagged"),
        ([*FIT, "--update", "variational", "--divergence", "renyi"], "needs --order"),
        ([*FIT, "--update", "variational", "--order", "2"], "--order applies only"),
        ([*FIT, "--kernel", "rbf", "--family", "poisson"], "--family does not apply with --kernel"),
        ([*FIT, "--save-data"], "only with --save"),
        ([*FIT, "--save", "phones.csv"], "would replace a file that is being read"),
        ([*FIT, "--save", "a", "--report", "./a"], "would replace the file of --save"),
        ([*FIT, "--report", "absent/a.html"], "there is no folder"),
        ([*FIT, "--report", "."], "it is a folder"),
        (["compare", *FIT[1:], "--rate", "0.5"], "--rate applies only"),
        (["compare", *FIT[1:], "--update", "bayes", "--update", "bayes"], "twice"),
        (["compare", *FIT[1:], "--save", "a.nc"], "--save"),
    ],
)
def test_bad_input_is_named(run, words, message):
    result = run(*words)
    assert (result.code, result.out) == (2, "")
    assert result.err.startswith("Error: ")
    assert message in result.err


def test_an_error_about_a_row_says_how_to_find_it(run):
    Path("gap.csv").write_text("y,x\n1,2\n3,\n4,5\n")
    result = run("fit", "gap.csv", "y ~ x")
    assert "row 1" in result.err
    assert "row 0 is line 2 of gap.csv" in result.err
    assert "--dropna" in result.err


def test_a_fit_that_cannot_be_computed_has_its_own_code(run):
    Path("three.csv").write_text(pb.datasets.load("phones").head(3).to_csv(index=False))
    result = run("fit", "three.csv", "calls ~ year", "--update", "power", "--rate", "sandwich")
    assert (result.code, result.out) == (1, "")
    assert "does not apply" in result.err
