"""The result that every update returns."""

import copy
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, NoReturn, get_args

import numpy as np
import pandas as pd

from postbayes._data.rows import Rows
from postbayes._engines.runtime.compiling import float64
from postbayes._errors import FitWarning, ModelError
from postbayes._models.prediction import Groups, Predictor
from postbayes._results import display
from postbayes._results.groups import group_weights
from postbayes._results.result import Result
from postbayes._results.survival import regression_with_curves, survival_table
from postbayes._validation import checked_seed, choice, number
from postbayes.losses._base import Loss

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure


_CURVES = ("density", "cdf", "quantile")


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """Draws from a posterior, with all that is needed to summarise them and to predict.

    It is made by `fit`, cannot be changed, and holds NumPy arrays.
    """

    _result: Result

    @property
    def draws(self) -> dict[str, np.ndarray]:
        """Each parameter's draws by name, with draws along the first axis."""
        return dict(self._result.draws)

    @property
    def weights(self) -> pd.Series:
        """How far each row was believed: 1 in full, and near 0 not at all. Below 0.1 it is *discounted*.

        These are not the sampling weights that `fit` takes. Rows whose sampling weight is 0 are not listed.
        A fit to a file in batches or to a Dask DataFrame lists only the discounted rows. A fit that was
        saved without its rows has weights only after `load(path, data=rows)`.
        """
        return self._result.rows.weights().copy()

    @property
    def group_weights(self) -> pd.Series:
        """How far each group of a formula's group terms was believed: 1 in full. Below 0.1 it is *discounted*.

        Only `Robust()` discounts groups. One with a small weight is fitted by its own rows, and has next to no say in
        the group sds or in the coefficients of what is constant within groups. One of weight 0 had all its rows set
        aside. The index holds the groups' labels as text or, if there are several factors, (factor, level).

        Raises:
            ModelError: If the model has no group terms.
        """
        return group_weights(self._result.regression, self._result.info)

    @property
    def rate(self) -> float:
        """The scalar learning rate that was used."""
        return self._result.rate

    @property
    def info(self) -> dict[str, Any]:
        """Every choice that was made for the user, and every note and warning."""
        return copy.deepcopy(dict(self._result.info))

    def summary(self, prob: float = 0.95) -> pd.DataFrame:
        """Each scalar's mean, sd and central interval, with its convergence measures where they mean something.

        A point estimate, such as a Gaussian process's length scale, has a `mean` and nothing else. A quantity
        for which no right interval can be had has no `sd`, `lower` or `upper`; `info["no_interval"]` says why.

        Args:
            prob: The interval's probability.
        """
        return self._result.summary(number("summary", "prob", prob, 0, 1))

    def predict(
        self,
        new: Any,
        prob: float = 0.95,
        *,
        mean: bool = False,
        groups: Groups = "own",
        conformal: bool | None = None,
        seed: int | None = None,
    ) -> pd.DataFrame:
        """Predict a new response for each row, on the scale of the formula's left side.

        A calibrated or robust fit uses the family's noise if the fitted rows agree with it. If they do not, it
        learns the noise's shape, and where it is wide or narrow, from their residuals. A robust fit predicts an
        uncontaminated row. A Bernoulli fit gives the probability instead, and a loss with no distribution the
        quantity that it fitted.

        Args:
            new: Rows in any form that `fit` takes. They need not hold the response.
            prob: The interval's probability.
            mean: Describe the mean response, without the noise of a single row.
            groups: For a formula with group terms, whose effects the rows get. `own`: those of each row's group,
                fitted or new; a factor whose column is absent is averaged over, with a warning. `new`: those of
                new groups, whatever their labels. `population`: the average over all groups, so that a mean is
                the population's and a response is that of a row from an unknown group. `typical`: effects of 0,
                as with lme4's `re.form=NA`. The last three need no column of groups.
            conformal: False always uses the family's noise. True takes the interval from the order statistics
                of all the fitted rows' leave-one-out residuals. It then covers new rows, outliers included:
                on average over rows that are exchangeable with the fitted ones, and approximately, as the
                jackknife does.
            seed: By default that of the fit.

        Returns:
            `mean`, `sd`, `lower` and `upper`, with the index of `new`. A categorical fit gives a column
            of probabilities for each category.
        """
        prob, seed = number("predict", "prob", prob, 0, 1), self._seed(seed)
        predictor = self._predictor(groups)
        if conformal and not predictor.has_conformal_intervals:
            raise ModelError(
                f"Conformal intervals are not offered for this fit of {self._result.info['model']}."
            )
        with float64():
            if conformal:
                return predictor.conformal_intervals(new, prob, mean=mean, seed=seed)
            if conformal is not None:
                predictor = predictor.with_family_noise()
            return predictor.predict(new, prob, mean=mean, seed=seed)

    def sample_predictive(self, new: Any, *, groups: Groups = "own", seed: int | None = None) -> np.ndarray:
        """One new response for each draw and each row, shaped (draws, rows), with the noise that `predict` uses.

        Categories are numbered in the order of `predict`'s columns. The columns here follow the rows of
        `predict`, except that one site with a vector a row keeps that shape.

        `groups` is as for `predict`. The rows of a new group share its effects, and under `population` each row has
        a group of its own.
        """
        with float64():
            return self._predictor(groups).sample_predictive(new, seed=self._seed(seed))

    def log_score(self, data: Any, *, groups: Groups = "own") -> pd.Series:
        """The family's log predictive density of each row, on the scale of the formula's left side.

        `groups` is as for `predict`. Each row is scored by itself, so `new` and `population` agree.
        """
        with float64():
            return self._predictor(groups).log_score(data)

    def survival(
        self, new: Any, times: Any = None, prob: float = 0.95, *, groups: Groups = "own"
    ) -> pd.DataFrame:
        """The probability P(T > t) that each row's response lies beyond each time, under the fitted family.

        Args:
            new: Rows in any form that `fit` takes. They need not hold the response.
            times: A number or a list of them. By default about ten round ones, which span the fitted rows.
            prob: The interval's probability.
            groups: As for `predict`. Under `population` the curve is the average over all groups.

        Returns:
            `mean`, `sd`, `lower` and `upper` of the probability, indexed by the row's label and the time.
        """
        prob = number("survival", "prob", prob, 0, 1)
        regression = regression_with_curves(self._result, "survival")
        self._predictor(groups)  # It refuses a choice of groups that does not apply.
        with float64():
            table, messages = survival_table(
                self._result, replace(regression, groups=groups), new, times, prob, self._seed(None)
            )
        for message in messages:
            warnings.warn(message, FitWarning, stacklevel=2)
        return table

    def curve(
        self, kind: Literal["density", "cdf", "quantile"], at: Any = None, *, given: Any = None
    ) -> pd.DataFrame:
        """Draws of the data's unknown distribution, for a martingale posterior.

        Args:
            kind: Its `density`, its `cdf` or its `quantile` function.
            at: The points, or for quantiles the levels. By default an even grid.
            given: For a regression, one new row of predictors.

        Returns:
            A row for each draw and a column for each point.
        """
        choice("curve", kind, _CURVES)
        with float64():
            return self._result.predictor.curve(kind, at, given)

    def minimiser(self, loss: Loss) -> dict[str, np.ndarray]:
        """Draws of what minimises a loss under the data's unknown distribution, for a martingale posterior."""
        with float64():
            return self._result.predictor.minimiser(loss)

    def update(
        self,
        more_data: Any,
        *,
        frequency: Any = None,
        cluster: Any = None,
        time: Any = None,
        weights: Any = None,
        strata: Any = None,
        seed: int | None = None,
    ) -> "Posterior":
        """The posterior of these rows together with the fitted ones.

        It is a fit to all the rows, with this fit's priors, unit and formula state (centres, knots and
        levels) frozen. A calibrated rate is found again. New levels of a group term get effects of their own.
        With `s()` nothing is frozen, so that the curve can bend where only the new rows lie.

        Args:
            more_data: For a formula, a table. For a NumPyro or PyMC model, a dict of the arrays that have a
                value for each row; they are joined to the fitted ones along the first axis.
            frequency: The new rows' frequencies, if those of the fit were given as an array.
            cluster: Their clusters, likewise. A label that the fit had joins that cluster.
            time: Their times, likewise.
            weights: Their sampling weights, likewise, on the scale of the fitted rows' weights.
            strata: Their strata, likewise.
            seed: By default that of this fit.
        """
        from postbayes._fit import fit_with_more_rows

        more = Rows.of(
            more_data, frequency=frequency, cluster=cluster, time=time, weights=weights, strata=strata
        )
        result = fit_with_more_rows(self._result, more, self._seed(seed))
        for message in result.info["warnings"]:
            warnings.warn(message, FitWarning, stacklevel=2)
        return Posterior(result)

    def plot(
        self,
        kind: Literal["marginals", "fit", "survival", "rootogram", "groups", "rate", "influence", "traces"]
        | None = None,
        *,
        names: str | Sequence[str] | None = None,
        x: str | None = None,
        values: Any = None,
    ) -> "Figure":
        """A matplotlib figure, which shows in a notebook and has `.savefig(path)`. It needs the extra `plot`.

        Args:
            kind: `marginals`; the `fit` with its band and its discounted rows; `survival` curves beside
                Kaplan and Meier's; a `rootogram` of counts; the effects of a formula's
                `groups`; the search that chose the `rate` or the power; the `influence` of one row; or the
                sampler's `traces`. By default the marginals, or the fit where that is a curve.
            names: The parameters to show, by default the first twelve. An array's name gives its elements.
            x: For `fit`, the predictor to plot against. By default the only one, or else the fitted values.
                For `survival`, the one whose levels, or thirds, each get a curve.
            values: For `influence`, the values that the row takes.
        """
        from postbayes._report import plots

        if kind is None:
            is_curve = self._result.predictor.plot not in ("rows", None)
            kind = "fit" if is_curve and names is None else "marginals"
        return plots.of_posterior(self, kind, names=names, x=x, values=values)

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML file, with the checks, estimates, plots, discounted rows and choices."""
        from postbayes._report import page

        page.write(self, path)

    def to_arviz(self, *, log_likelihood: bool | None = None) -> "xr.DataTree":
        """The fit as an ArviZ DataTree.

        Its groups are `posterior`, `observed_data`, `log_prior`, `constant_data` (the rate, and each row's
        weight, scale, frequency, censoring and place in the design), `log_likelihood` and `loss`. A fit that was loaded
        without its rows has only the first. `log_likelihood` holds the model's plain log densities, and is
        absent for a loss with no distribution. `loss` holds the losses where they are anything but minus those
        densities.

        ArviZ's `loo`, and its power-scaling of the likelihood, assume ordinary Bayes on independent rows that
        each count once. For a tempered, calibrated, weighted, clustered or loss-based fit they are wrong, and
        `attrs["caveat"]` says so. ArviZ also gives intervals where this fit gives none, as
        `attrs["no_interval"]` warns.

        A name that a DataTree cannot hold changes: `I(a/b)` becomes `I(a÷b)`, and `chain` becomes `chain_`.
        Each variable's `attrs["name"]` is the name in `draws`.

        Args:
            log_likelihood: Whether to compute `log_likelihood` and `loss`, which have a value for each draw
                and row. By default they are left out, with a warning, if they would take over 500 MB.
        """
        from postbayes._results import export  # It imports xarray, which is slow.

        return export.to_datatree(self._result, log_likelihood)

    def save(self, path: str | os.PathLike[str], *, data: bool = False) -> None:
        """Write the fit to one netCDF file, which `load` and ArviZ open.

        A file that is there already is replaced in one step, so a failed save leaves it whole.

        Args:
            path: The file, usually ending in `.nc`.
            data: Store the columns that were fitted, with each row's label and weight. Without them the file
                holds nothing about single rows. It still predicts, but `weights`, `check` and whatever else
                looks at the rows then need `load(path, data=rows)`.

        Raises:
            DataError: Without `data`, if the fit is made of its rows, as a Gaussian process is.
        """
        from postbayes._results.storage import saving  # It imports xarray, which is slow.

        saving.save(self._result, path, data=data)

    def __copy__(self) -> "Posterior":
        return self

    def __deepcopy__(self, memo: object) -> "Posterior":
        return self

    def __reduce__(self) -> NoReturn:
        raise ModelError(
            "A Posterior cannot be pickled. Use .save(path) and load(path), or pass on its .draws."
        )

    def __repr__(self) -> str:
        result = self._result
        return display.text(
            result.summary(effects=False), result.rows.discounted(), result.info, result.effect_names
        )

    def _repr_html_(self) -> str:
        result = self._result
        return display.markup(
            result.summary(effects=False), result.rows.discounted(), result.info, result.effect_names
        )

    def _predictor(self, groups: Groups) -> Predictor:
        choice("groups", groups, get_args(Groups))
        return self._result.predictor.with_groups(groups)

    def _seed(self, seed: int | None) -> int:
        """The user's seed, or by default that of the fit."""
        return self._result.info["seed"] if seed is None else checked_seed(seed)
