"""What the figures hold is compared with the truth behind the data, or with NumPy."""

import io
import sys
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import postbayes as pb
from postbayes._report import effects, panels

matplotlib = pytest.importorskip("matplotlib")


def drawn(figure):
    """The axes, once the figure has been rendered."""
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    return figure.axes


def titles(figure):
    return [axes.get_title("left").replace(r"\$", "$") for axes in figure.axes]


def labelled(axes, label):
    (artist,) = (each for each in axes.get_children() if each.get_label() == label)
    return artist


def with_draws(posterior, draws):
    return pb.Posterior(replace(posterior._result, draws=draws))


def test_marginals_show_each_parameters_interval(robust):
    figure = robust.plot()
    assert titles(figure) == list(robust.draws)
    for axes, values in zip(drawn(figure), robust.draws.values(), strict=True):
        np.testing.assert_allclose(axes.lines[0].get_xdata(), np.percentile(values, [2.5, 97.5]))


def test_traces_show_each_chain(robust):
    (axes,) = drawn(robust.plot("traces", names="sigma"))
    starts = [line.get_ydata()[0] for line in axes.lines]
    np.testing.assert_array_equal(starts, robust.draws["sigma"][::1000])


def test_the_forest_gives_each_parameter_its_own_scale(comparison):
    figure = comparison.plot(names=["sigma", "Intercept"])
    for axes, name in zip(drawn(figure), titles(figure), strict=True):
        means = [line.get_xdata()[0] for line in axes.lines if line.get_marker() == "o"]
        np.testing.assert_allclose(
            means, [each.draws[name].mean() for each in comparison.posteriors.values()]
        )
        assert [label.get_text() for label in axes.get_yticklabels()] == ["Bayes", "Robust"]
    assert figure.axes[0].get_xlim() != figure.axes[1].get_xlim()


def test_the_fit_marks_the_rows_that_were_raised(robust, table):
    (axes,) = drawn(robust.plot("fit"))
    fitted, observed = labelled(axes, "discounted").get_offsets().T
    np.testing.assert_array_equal(observed, table["y"].iloc[[3, 40]])
    np.testing.assert_allclose(observed - fitted, 30, atol=3.5)
    assert {text.get_text() for text in axes.texts} == {"<b>3", "<b>40"}


def test_against_one_predictor_the_others_are_taken_out(robust, hostile):
    (axes,) = drawn(robust.plot("fit", x=hostile))
    x, curve = axes.lines[0].get_data()
    assert np.polyfit(x, curve, 1)[0] == pytest.approx(2, abs=0.15)
    # Left in, the groups would give the residuals an sd of 2.5.
    (rows,) = (each.get_offsets() for each in axes.collections if len(each.get_offsets()) == 118)
    assert np.std(rows[:, 1] - np.interp(rows[:, 0], x, curve)) == pytest.approx(1, abs=0.2)
    band = labelled(axes, "95% prediction").get_paths()[0].vertices
    assert np.ptp(band[band[:, 0] == x[60], 1]) == pytest.approx(2 * 1.96, rel=0.2)


def test_a_categorical_predictor_has_a_place_for_each_level(robust):
    (axes,) = drawn(robust.plot("fit", x="group"))
    levels = [label.get_text() for label in axes.get_xticklabels()]
    (lines,) = (each for each in axes.collections if hasattr(each, "get_segments"))
    heights = dict(zip(levels, [segment[0, 1] for segment in lines.get_segments()], strict=True))
    assert heights[r"\$b\$"] - heights["_a"] == pytest.approx(5, abs=0.8)


@pytest.mark.parametrize(
    ("formula", "family", "truth"),
    [
        ("yes ~ x", "bernoulli", lambda x: 1 / (1 + np.exp(-x))),
        ("hits | trials(n) ~ x", "binomial", lambda x: 1 / (1 + np.exp(-x))),
        ("label ~ x", "categorical", lambda x: 1 / (1 + np.exp(x))),
        ("count ~ x", "poisson", np.exp),
    ],
)
def test_each_family_is_drawn_on_the_scale_of_its_response(formula, family, truth):
    rng, x = np.random.default_rng(2), np.linspace(-2, 2, 1000)
    chance, n = 1 / (1 + np.exp(-x)), rng.integers(1, 20, len(x))
    yes = rng.random(len(x)) < chance
    data = {"x": x, "yes": yes, "label": np.where(yes, "b", "a"), "n": n, "hits": rng.binomial(n, chance)}
    data["count"] = rng.poisson(np.exp(x))
    posterior = pb.fit(pb.Regression(formula, family=family), data, seed=1)
    grid, curve = drawn(posterior.plot("fit"))[0].lines[0].get_data()
    np.testing.assert_allclose(curve, truth(grid), rtol=0.1, atol=0.05)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("support", "y", "fitted", "target", "expected"),
    [((-np.inf, np.inf), 3, 2, 5, 6), ((0, np.inf), 3, 2, 6, 9), ((0, 1), 0.75, 0.5, 0.8, 12 / 13)],
)
def test_a_moved_row_keeps_its_difference_ratio_or_odds_ratio(support, y, fitted, target, expected):
    assert effects._move(y, fitted, target, support) == pytest.approx(expected)


def test_a_numpyro_fit_is_drawn_against_any_of_its_data(numpyro_fit, line_data):
    (axes,) = drawn(numpyro_fit.plot("fit", x="x"))
    np.testing.assert_array_equal(labelled(axes, "discounted").get_offsets(), [[line_data["x"][7], 90.5]])
    np.testing.assert_allclose(labelled(axes, "fit").get_ydata(), 2 * line_data["x"], rtol=0.04)


def test_influence_levels_off_only_for_the_robust_fit(comparison):
    ends = {}
    for name, posterior in comparison.posteriors.items():
        curve = np.abs(drawn(posterior.plot("influence", names="Intercept"))[0].lines[1].get_ydata())
        ends[name] = max(curve[0], curve[-1]) / curve.max()
    assert ends["Bayes"] == 1
    assert ends["Robust"] < 0.5


def test_the_rate_plot_shows_the_search_and_its_choice(table, hostile):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pb.FitWarning)
        posterior = pb.fit(f"y ~ `{hostile}` + group", table, pb.Power(pb.rates.Coarsened()), seed=1)
    curve, chosen = drawn(posterior.plot("rate"))[0].lines
    search = posterior.info["rate_search"]
    assert sorted(zip(*curve.get_data(), strict=True)) == sorted(zip(search["x"], search["y"], strict=True))
    assert chosen.get_xdata()[0] == search["chosen"]


def test_names_are_never_read_as_mathematics(robust):
    figure = with_draws(robust, {r"$\nonsense{$": robust.draws["sigma"], "fixed": np.full(4000, 1e9)}).plot()
    assert len(drawn(figure)) == 2


def test_hundreds_of_parameters_give_a_small_figure_that_says_so(robust):
    many = with_draws(
        robust, {"b": np.random.default_rng(0).normal(size=(100, 500)), "tau": np.arange(100.0)}
    )
    figure = many.plot()
    assert titles(figure)[:2] == ["tau", "b[0]"]
    assert max(figure.get_size_inches()) < 12
    assert "12 of 501 parameters" in " ".join(figure.get_supxlabel().split())
    assert titles(many.plot(names=["b[499]"])) == ["b[499]"]


@pytest.mark.quick
def test_thinning_keeps_the_discounted_rows_and_the_farthest():
    rows = pd.DataFrame(
        {"observed": np.random.default_rng(0).normal(size=100_000), "fitted": 0.0, "weight": 1.0}
    )
    rows.loc[[5, 77_777], "weight"] = 0.0
    shown, sentence = panels.thin_points(rows.assign(row=rows.index), rows.index)
    assert len(shown) < 3000
    assert {5, 77_777, rows["observed"].abs().idxmax()} <= set(shown.index)
    assert "99,998" in sentence


def test_a_figure_shows_in_a_notebook_and_changes_no_setting(robust):
    settings, had_pyplot = matplotlib.rcParams.copy(), "matplotlib.pyplot" in sys.modules
    assert robust.plot(names="sigma")._repr_png_().startswith(b"\x89PNG")
    assert dict.items(matplotlib.rcParams) == dict.items(settings)
    assert ("matplotlib.pyplot" in sys.modules) == had_pyplot


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kind": "trace"}, 'Did you mean "traces"'),
        ({"names": "sigm"}, 'Did you mean "sigma"'),
        ({"names": []}, "empty"),
        ({"x": "group"}, 'only to "fit"'),
        ({"kind": "fit", "x": "grup"}, 'Did you mean "group"'),
        ({"kind": "rate"}, "searched for no rate"),
    ],
)
def test_a_plot_that_cannot_be_made_says_why(robust, arguments, message):
    with pytest.raises(pb.Error, match=message):
        robust.plot(**arguments)


def test_without_matplotlib_the_error_says_what_to_install(robust, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"postbayes\[plot\]"):
        robust.plot()


def test_a_wild_row_is_drawn_at_the_edge_and_said_to_be(table, hostile):
    wild = table.assign(y=table["y"].where(table.index != "<b>3", 1e6))
    (axes,) = drawn(pb.fit(f"y ~ `{hostile}` + group", wild, pb.Robust(), seed=1).plot("fit"))
    assert axes.get_ylim()[1] < 100
    assert len(labelled(axes, "off the scale").get_offsets()) >= 1
