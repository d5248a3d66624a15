"""The result that every update returns."""

import copy
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from postbayes._data.formulas import FittedFormula
from postbayes._engines.runtime.compiling import float64
from postbayes._errors import DataError, FitWarning, ModelError, listing
from postbayes._models.noise.learning import Noise, lacking
from postbayes._models.noise.spread import Variables
from postbayes._models.problem import Forecast, Predictor
from postbayes._models.simulator.prediction import SimulatorPredictor
from postbayes._models.standalone import Standalone
from postbayes._objective.values import flattened
from postbayes._results import coverage, display, noise, prediction
from postbayes._results.conformal import Residuals
from postbayes._results.discounting import Discounted
from postbayes._results.source import Source
from postbayes._updates.base import Fitted, Outcome
from postbayes._validation import checked_seed, choice, number
from postbayes.losses._base import Loss

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure

    from postbayes._results.storage.rebuilding import Saved

_CURVES = ("density", "cdf", "quantile")


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """Draws from a posterior, with all that is needed to summarise them and to predict.

    It is made by `fit`, cannot be changed, and holds NumPy arrays.
    """

    _outcome: Outcome
    _labels: Mapping[str, tuple[tuple[str, ...], ...]]
    _predictor: Predictor | None
    _info: Mapping[str, Any]
    _source: Source | None = None
    _saved: "Saved | None" = None

    def __post_init__(self) -> None:
        for array in self._outcome.draws.values():
            array.flags.writeable = False

    @property
    def draws(self) -> dict[str, np.ndarray]:
        """Each parameter's draws by name, with draws along the first axis."""
        return dict(self._outcome.draws)

    @property
    def weights(self) -> pd.Series:
        """How far each row was believed: 1 in full, and near 0 not at all. Below 0.1 it is *discounted*.

        A fit to a file in batches or to a Dask DataFrame lists only the discounted rows. A fit that was
        saved without its rows has weights only after `load(path, data=rows)`.
        """
        return (self._outcome.weights if self._saved is None else self._saved.weights()).copy()

    @property
    def rate(self) -> float:
        """The scalar learning rate that was used."""
        return self._outcome.rate

    @property
    def info(self) -> dict[str, Any]:
        """Every choice that was made for the user, and every note and warning."""
        return copy.deepcopy(dict(self._info))

    def summary(self, prob: float = 0.95) -> pd.DataFrame:
        """Each scalar's mean, sd and central interval, with its convergence measures where they mean something.

        A point estimate, such as a Gaussian process's length scale, has a `mean` and nothing else. A quantity
        for which no right interval can be had has no `sd`, `lower` or `upper`; `info["no_interval"]` says why.

        Args:
            prob: The interval's probability.
        """
        prob = number("summary", "prob", prob, 0, 1)
        names, values = flattened(self._readable, self._labels)
        lower, upper = np.quantile(values, [(1 - prob) / 2, (1 + prob) / 2], axis=0)
        # A sum of values such as 1e12 + noise loses the noise.
        origin = np.where(np.isfinite(lower), lower, 0)
        sd = (values - origin).std(axis=0, ddof=int(len(values) > 1))
        columns = {"mean": origin + (values - origin).mean(axis=0), "sd": sd, "lower": lower, "upper": upper}
        columns |= {name: column.to_numpy() for name, column in self._outcome.diagnostics.items()}
        table = pd.DataFrame(columns, index=pd.Index(names))
        table.loc[table.index.isin(list(self._info.get("no_interval", ()))), ["sd", "lower", "upper"]] = (
            np.nan
        )
        points = self._alone.point_estimates() if self._alone else {}
        return pd.concat([pd.Series(points, name="mean").to_frame(), table]) if points else table

    def predict(
        self,
        new: Any,
        prob: float = 0.95,
        *,
        mean: bool = False,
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
        if alone := self._alone:
            if conformal:
                raise ModelError(
                    f"Conformal intervals are not offered for this fit of {self._info['model']}."
                )
            if conformal is not None:
                alone = alone.with_family_noise()
            with float64():
                return alone.predict(new, prob, mean=mean, seed=seed)
        if (mean or conformal) and isinstance(self._predictor, SimulatorPredictor):
            raise ModelError(
                "A Simulator gives only new rows, so it has no mean response or conformal intervals."
            )
        forecast = self._forecast(new, seed, response=False)
        kind, quantity = prediction.response_kind(forecast), self._outcome.predicts
        if conformal:
            if mean or kind != "number" or quantity == "decision":
                raise ModelError(
                    "Conformal intervals are for a new numeric response, not for a mean or a class."
                )
            if forecast.doubts:
                raise DataError(
                    f"Conformal intervals hold only for groups that were fitted. {forecast.doubts[0]}"
                )
            predictors = noise.new_predictors(self._predictor, forecast, new)
            if absent := lacking(self._residuals.spread, predictors):
                raise DataError(f"The noise varies with {listing(absent)}, which the new rows lack.")
            table, doubt = self._residuals.intervals(forecast, predictors, prob)
            if doubt:
                warnings.warn(doubt, FitWarning, stacklevel=2)
            return table
        if kind == "category":
            return prediction.probability_table(forecast)
        if quantity == "response" and (mean or kind == "binary"):
            quantity = "centre"
        if quantity != "response" or conformal is not None:
            return prediction.interval_table(forecast, quantity, prob, seed)
        if self._misses and (doubt := coverage.doubt(self._misses, prob)):
            warnings.warn(doubt, FitWarning, stacklevel=2)
        return self._response_table(forecast, new, prob, seed)

    def sample_predictive(self, new: Any, *, seed: int | None = None) -> np.ndarray:
        """One new response for each draw and each row, shaped (draws, rows), with the noise that `predict` uses.

        Categories are numbered in the order of `predict`'s columns. The columns here follow the rows of
        `predict`, except that one site with a vector a row keeps that shape.
        """
        if alone := self._alone:
            with float64():
                return alone.sample_predictive(new, seed=self._seed(seed))
        self._require_distribution("sample_predictive")
        forecast = self._forecast(new, self._seed(seed), response=False)
        if found := self._noise_for(forecast, new):
            values = noise.samples(*found, forecast, self._seed(seed))
        else:
            values = prediction.samples(forecast, self._seed(seed))
        index = forecast.outcome_index
        is_grid = (
            isinstance(index, pd.MultiIndex) and len(index) != len(forecast.index) and not any(index.names)
        )
        return values.reshape(len(values), *index.levshape) if is_grid else values  # pyright: ignore

    def log_score(self, data: Any) -> pd.Series:
        """The family's log predictive density of each row, on the scale of the formula's left side."""
        if alone := self._alone:
            with float64():
                return alone.log_score(data)
        self._require_distribution("log_score")
        return prediction.log_scores(self._forecast(data, self._seed(None), response=True))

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
            return self._distribution("curve").curve(kind, at, given)

    def minimiser(self, loss: Loss) -> dict[str, np.ndarray]:
        """Draws of what minimises a loss under the data's unknown distribution, for a martingale posterior."""
        with float64():
            return self._distribution("minimiser").minimiser(loss)

    def update(
        self, more_data: Any, *, frequency: Any = None, cluster: Any = None, seed: int | None = None
    ) -> "Posterior":
        """The posterior of these rows together with the fitted ones.

        It is a fit to all the rows, with this fit's priors, unit and formula state (centres, knots and
        levels) frozen. A calibrated rate is found again. New levels of a group term get effects of their own.

        Args:
            more_data: For a formula, a table. For a NumPyro or PyMC model, a dict of the arrays that have a
                value for each row; they are joined to the fitted ones along the first axis.
            frequency: The new rows' frequencies, if those of the fit were given as an array.
            cluster: Their clusters, likewise.
            seed: By default that of this fit.
        """
        from postbayes._updating import updated

        posterior = updated(self, more_data, {"frequency": frequency, "cluster": cluster}, self._seed(seed))
        for message in posterior._info["warnings"]:
            warnings.warn(message, FitWarning, stacklevel=2)
        return posterior

    def plot(
        self,
        kind: Literal["marginals", "fit", "rate", "influence", "traces"] | None = None,
        *,
        names: str | Sequence[str] | None = None,
        x: str | None = None,
        values: Any = None,
    ) -> "Figure":
        """A matplotlib figure, which shows in a notebook and has `.savefig(path)`. It needs the extra `plot`.

        Args:
            kind: `marginals`; the `fit` with its band and its discounted rows; the search that chose the
                `rate` or the power; the `influence` of one row; or the sampler's `traces`. By default
                the marginals, or the fit where that is a curve.
            names: The parameters to show, by default the first twelve. An array's name gives its elements.
            x: For `fit`, the predictor to plot against. By default the only one, or else the fitted values.
            values: For `influence`, the values that the row takes.
        """
        from postbayes._report import plots

        if kind is None:
            kind = "fit" if self._alone and self._alone.plotted_by and names is None else "marginals"
        return plots.of_posterior(self, kind, names=names, x=x, values=values)

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML file, with the checks, estimates, plots, discounted rows and choices."""
        from postbayes._report import page

        page.write(self, path)

    def to_arviz(self, *, log_likelihood: bool | None = None) -> "xr.DataTree":
        """The fit as an ArviZ DataTree.

        Its groups are `posterior`, `observed_data`, `log_prior`, `constant_data` (the rate, and each row's
        weight, scale and frequency), `log_likelihood` and `loss`. A fit that was loaded without its rows
        has only the first. `log_likelihood` holds the model's plain log densities, and is absent for a loss
        with no distribution. `loss` holds the losses where they are anything but minus those densities.

        ArviZ's `loo`, and its power-scaling of the likelihood, assume ordinary Bayes with each row counted
        once. For a tempered, calibrated, weighted or loss-based fit they are wrong, and `attrs["caveat"]`
        says so.

        A name that a DataTree cannot hold changes: `I(a/b)` becomes `I(a÷b)`, and `chain` becomes `chain_`.
        Each variable's `attrs["name"]` is the name in `draws`.

        Args:
            log_likelihood: Whether to compute `log_likelihood` and `loss`, which have a value for each draw
                and row. By default they are left out, with a warning, if they would take over 500 MB.
        """
        from postbayes._results import export

        return export.tree(self, log_likelihood)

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
        from postbayes._results.storage import saving

        saving.save(self, path, data=data)

    def __copy__(self) -> "Posterior":
        return self

    def __deepcopy__(self, memo: Any) -> "Posterior":
        return self

    def __reduce__(self) -> Any:
        raise ModelError(
            "A Posterior cannot be pickled. Use .save(path) and load(path), or pass on its .draws."
        )

    def __repr__(self) -> str:
        return display.text(self.summary(), self._discounted, self._info)

    def _repr_html_(self) -> str:
        return display.markup(self.summary(), self._discounted, self._info)

    @cached_property
    def _residuals(self) -> Residuals:
        with float64():
            return Residuals.of(self._fitted("A conformal interval"), self._outcome.predicts == "response")

    @cached_property
    def _misses(self) -> dict[str, list[float]] | None:
        """How many fitted rows the family's intervals miss, if the fit takes those on trust."""
        if self._saved is not None:
            return self._saved.record["misses"]
        fitted = self._outcome.fitted or self._outcome.sample
        if fitted is None or self._outcome.predicts != "response" or not fitted.task.problem.has_density:
            return None
        with float64():
            return coverage.misses(fitted) if noise.trusts_family(fitted, self._info) else None

    @cached_property
    def _noise(self) -> Noise | None:
        """The noise that the residuals show, if new rows get that and not the family's."""
        if self._saved is not None:
            stored = self._saved.record.get("noise")
            return None if stored is None else Noise.restored(stored)
        fitted = self._outcome.fitted or self._outcome.sample
        if fitted is None or self._outcome.predicts != "response" or noise.trusts_family(fitted, self._info):
            return None
        with float64():
            return noise.learnt(fitted)

    def _noise_for(self, forecast: Forecast, new: Any) -> tuple[Noise, Variables] | None:
        """The learnt noise, and what its spread depends on in these rows. None if the family's is to be used."""
        if self._noise is None:
            return None
        predictors = noise.new_predictors(self._predictor, forecast, new)
        if absent := lacking(self._noise.spread, predictors):
            doubt = (
                f"The noise varies with {listing(absent)}, which the new rows lack, so they get the family's."
            )
            warnings.warn(doubt, FitWarning, stacklevel=3)
            return None
        return self._noise, predictors

    def _response_table(self, forecast: Forecast, new: Any, prob: float, seed: int) -> pd.DataFrame:
        """The default prediction of a new response."""
        if found := self._noise_for(forecast, new):
            return noise.interval_table(*found, forecast, prob, seed)
        return prediction.interval_table(forecast, "response", prob, seed)

    @property
    def _discounted(self) -> Discounted | None:
        """The rows that were all but ignored, as far as they are known. None if all are believed in full."""
        if self._saved is None or self._saved.has_weights:
            return Discounted.among(self.weights, self._info)
        counts = self._saved.record["discounted"]
        return counts and Discounted(counts["rows"], counts["of"], pd.Series([], dtype=float))

    @property
    def _readable(self) -> dict[str, np.ndarray]:
        """The draws worth showing one by one, which a network's weights are not."""
        return {name: each for name, each in self.draws.items() if name not in self._info.get("opaque", ())}

    @property
    def _alone(self) -> Standalone | None:
        """What answers for the fit, if it has no `Problem`."""
        has_problem = self._outcome.fitted is not None or (
            self._saved is not None and self._saved.has_problem
        )
        return None if has_problem or self._is_apart else self._outcome.standalone or Standalone()

    @property
    def _design(self) -> FittedFormula | None:
        """The fitted formula, if there is one."""
        found = getattr(self._predictor or self._outcome.standalone, "design", None)
        return found if isinstance(found, FittedFormula) else None

    @property
    def _is_apart(self) -> bool:
        """Whether it was fitted by partitions, and so never held its rows together."""
        return "partitions" in self._info

    def _distribution(self, method: str) -> Standalone:
        if self._outcome.standalone is None:
            raise ModelError(
                f"{method} needs a posterior over the data's distribution, as from Martingale(predictives.Copula()). "
                "This one is over parameters, which are in .draws."
            )
        return self._outcome.standalone

    @property
    def _has_rows(self) -> bool:
        """Whether `_fitted` has all that it needs. A loaded fit binds its rows only when first asked."""
        is_loaded_whole = self._saved is not None and self._saved.has_problem and not self._saved.missing()
        return self._outcome.fitted is not None or is_loaded_whole

    @property
    def _has_densities(self) -> bool:
        """Whether the draws give each row a density."""
        return self._outcome.predicts == "response" and self._fitted("A density").task.problem.has_density

    def _fitted(self, purpose: str) -> Fitted:
        """The rows and the log density behind the fit, which `purpose` cannot do without."""
        if self._alone:
            raise ModelError(
                f"{purpose} needs a model with parameters and a loss for each row, which "
                f"{self._info['update']} on {self._info['model']} does not have."
            )
        if self._is_apart:
            raise ModelError(
                f"{purpose} needs all the rows in memory, and this fit read them in partitions. "
                "Fit a table in memory, or a sample of this one."
            )
        if self._outcome.fitted is not None:
            return self._outcome.fitted
        assert self._saved is not None
        return self._saved.fitted(purpose)

    def _seed(self, seed: int | None) -> int:
        return self._info["seed"] if seed is None else checked_seed(seed)

    def _forecast(self, new: Any, seed: int, *, response: bool) -> Forecast:
        if self._predictor is None:
            raise ModelError("The model gives no distribution for a new row, so there is nothing to predict.")
        with float64():
            forecast = self._predictor.forecast(self._outcome.draws, new, response=response, seed=seed)
        for doubt in forecast.doubts:
            warnings.warn(doubt, FitWarning, stacklevel=3)
        return forecast

    def _require_distribution(self, method: str) -> None:
        if self._outcome.predicts != "response":
            raise ModelError(
                f"{method} needs a distribution for the response, and {self._info['loss']} fits none. "
                "predict gives the quantity that it fitted."
            )
