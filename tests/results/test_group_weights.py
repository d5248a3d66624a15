"""`Robust()` with group terms, from the fit to its printout, file, plot and report."""

import io

import numpy as np
import pandas as pd
import pytest
from mixed_models import grouped
from oracles import quiet_fit

import postbayes as pb
from postbayes._report import page

FORMULA, RAISED = "y ~ x + w + (1|g)", "<b>$3$"


@pytest.fixture(scope="module")
def clean():
    table = grouped()
    return table.assign(g=table["g"].astype(str).replace("3", RAISED))


@pytest.fixture(scope="module")
def table(clean):
    """One group is raised by 20 sds, and so is row 77."""
    return clean.assign(y=clean["y"] + 20 * (clean["g"] == RAISED) + 20 * (clean.index == 77))


@pytest.fixture(scope="module")
def robust(table):
    return quiet_fit(FORMULA, table, pb.Robust())


def test_the_outliers_are_named(robust):
    weights = robust.group_weights
    assert (weights.index.name, len(weights)) == ("g", 20)
    assert weights[RAISED] < 0.01
    assert (weights.drop(RAISED) == 1).all()
    assert robust.weights[robust.weights < 1].index.tolist() == [77]
    assert f"Discounted 1 of 20 groups of g (weight below 0.1): {RAISED}" in repr(robust)
    assert RAISED not in robust._repr_html_()


def test_the_fit_is_that_of_a_model_with_a_dummy_for_the_outlying_group(robust):
    # lme4 1.1-31: lmer(y ~ x + w + I(g == RAISED) + (1|g)), without row 77.
    summary = robust.summary()
    for name, estimate in {"Intercept": 0.3748, "x": 0.5366, "w": 0.2030, "sigma": 1.0185}.items():
        assert abs(summary.loc[name, "mean"] - estimate) < 0.25 * summary.loc[name, "sd"]
    assert summary.loc[f"Intercept|g[{RAISED}]", "mean"] == pytest.approx(21.34, abs=0.1)
    assert np.median(robust.draws["sd(Intercept|g)"]) == pytest.approx(1.2239, rel=0.08)


def test_clean_data_get_the_calibrated_posterior(clean):
    ours, plain = (quiet_fit(FORMULA, clean, update) for update in (pb.Robust(), pb.Calibrated()))
    pd.testing.assert_frame_equal(ours.summary(), plain.summary())
    assert (plain.group_weights == 1).all()
    assert "No group was discounted." in repr(ours)
    assert "group was discounted" not in repr(plain)


def test_several_factors_are_indexed_by_factor_and_level(table):
    posterior = quiet_fit(
        f"{FORMULA} + (0 + x|g) + (1|h)", table.assign(h=table.index % 5), pb.Robust(), draws=400
    )
    weights = posterior.group_weights
    assert (weights.index.names, len(weights)) == (["factor", "level"], 25)
    assert weights[weights < 1].index.tolist() == [("g", RAISED)]
    section = "".join(page._discounted_groups({"Robust()": posterior._result}))
    assert (section.count("<table"), section.count("x|g")) == (1, 1)


def test_a_loaded_fit_has_the_weights(robust, table, path):
    robust.save(path)
    pd.testing.assert_series_equal(pb.load(path).group_weights, robust.group_weights)
    pd.testing.assert_series_equal(pb.load(path, data=table).weights, robust.weights)


def test_the_plot_ranks_the_groups_and_marks_the_discounted(robust):
    pytest.importorskip("matplotlib")
    figure, draws = robust.plot("groups"), robust.draws["Intercept|g"]
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    lines, _, crosses = figure.axes[0].collections
    order = np.argsort(draws.mean(axis=0))
    ends = np.array(lines.get_segments())[:, :, 1]
    np.testing.assert_allclose(ends.T, np.percentile(draws[:, order[:-1]], [2.5, 97.5], axis=0))
    np.testing.assert_allclose(crosses.get_offsets(), [[20, draws.mean(axis=0).max()]])


def test_the_report_lists_the_groups_as_text(robust):
    section = "".join(page._discounted_groups({"Robust()": robust._result}))
    assert "discounted 1 of 20 groups of g" in section
    assert "&lt;b&gt;$3$" in section


def test_a_model_without_groups_says_so(clean):
    posterior = quiet_fit("y ~ x", clean, draws=400)
    with pytest.raises(pb.ModelError, match="needs a formula with group terms"):
        posterior.group_weights  # noqa: B018
    pytest.importorskip("matplotlib")
    with pytest.raises(pb.ModelError, match="needs a formula with group terms"):
        posterior.plot("groups")
