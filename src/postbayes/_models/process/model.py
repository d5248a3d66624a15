"""The `GaussianProcess` model, and the way from a table to its posterior."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from itertools import compress
from types import MappingProxyType
from typing import ClassVar, Literal

import numpy as np
import pandas as pd

from postbayes._data import scales
from postbayes._data.design_limits import DesignLimit
from postbayes._data.formulas import FittedFormula, Formula, Matrices
from postbayes._data.rows import Rows
from postbayes._engines.run import Run
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, FitError, ModelError, listing, plural
from postbayes._models.model import Capability, FormulaModel
from postbayes._models.problem import Anchors, Data, ExactConditioning, ExactPosterior, Problem
from postbayes._models.process.checks import check_fit, report_rival
from postbayes._models.process.conditioning import (
    MIN_NOISE,
    SIGMA,
    Form,
    Kernel,
    Observations,
    Sparse,
    fit_ordinary,
    fit_robust,
)
from postbayes._models.process.predictor import (
    FittedProcess,
    Input,
    by_predictor,
    learn_inputs,
    response_less_offset,
)
from postbayes._models.process.tuning import Tuning
from postbayes._validation import choice, is_whole_number, number

_KERNELS = ("matern12", "matern32", "matern52", "rbf")
_SHOWN_ROWS = 9


@dataclass(frozen=True, eq=False, repr=False)
class GaussianProcess(FormulaModel):
    """A smooth curve or surface of unknown shape, observed with Normal noise.

    `Bayes()` gives the ordinary process, `Robust()` the robust conjugate one, and `Power(number)` a tempered
    one. Whichever of `lengthscale`, `amplitude` and `sigma` are not given are fitted, as point estimates.

    Attributes:
        formula: Such as `"accel ~ times"`. The predictors may be numbers or labels, and all of them interact.
            The curve varies about an unknown constant, or with `0 +` about zero; an `offset()` is added.
        kernel: From the roughest to the smoothest: `matern12`, `matern32`, `matern52` or `rbf`.
        lengthscale: How far a predictor must move to change the curve much, in its own unit: one number for
            all predictors, or a dict for some of them. Different labels are at a distance of 1.
        amplitude: The prior sd of the curve about its constant, in the response's unit.
        sigma: The sd of the noise.
        period: The distance after which the curve repeats: a number, or a dict for some of the predictors.
        inducing: How many inducing points the sparse form has, or `"all"` for the exact form. By default
            the sparse form is used beyond 2,000 distinct rows of predictors, with as many as it needs.

    Examples:
        >>> GaussianProcess("sales ~ day + price", kernel="rbf", period={"day": 7})
        GaussianProcess('sales ~ day + price', kernel='rbf', period={'day': 7.0})

    References:
        Altamirano, Briol and Knoblauch (2024), Robust and conjugate Gaussian process regression.
    """

    formula: str
    _: KW_ONLY
    kernel: str = "matern52"
    lengthscale: float | Mapping[str, float] | None = None
    amplitude: float | None = None
    sigma: float | None = None
    period: float | Mapping[str, float] | None = None
    inducing: int | Literal["all"] | None = None

    _tag: ClassVar[str] = "GaussianProcess"
    _called: ClassVar[str] = "the GaussianProcess"
    _offers: ClassVar[Capability] = (
        Capability.EXACT_CONDITIONING | Capability.IDENTIFIED | Capability.LIKELIHOOD
    )
    _design_limit: ClassVar[DesignLimit | None] = DesignLimit(
        "A Gaussian process",
        (),
        'A spline, as in "y ~ bs(x, df=8)", takes every design. Or add the cluster or the time to the formula as a '
        "predictor, as in y ~ x + factor(g), so that rows may share a departure from the curve.",
    )

    def __post_init__(self) -> None:
        _check_terms(Formula(self.formula))
        if self.kernel == "periodic":
            raise ModelError('Any kernel is made periodic by period=, as in kernel="rbf", period=12.')
        choice("kernel", self.kernel, _KERNELS)
        for name in ("lengthscale", "amplitude", "sigma", "period"):
            given = getattr(self, name)
            if isinstance(given, Mapping) and name in ("lengthscale", "period"):
                checked = {
                    key: number("GaussianProcess", f'{name} of "{key}"', given[key], 0) for key in given
                }
                object.__setattr__(self, name, MappingProxyType(checked))
            elif given is not None:
                object.__setattr__(self, name, number("GaussianProcess", name, given, 0))
        inducing = self.inducing
        if inducing is not None and not (isinstance(inducing, str) and inducing == "all"):
            if not is_whole_number(inducing, 1):
                raise ModelError(
                    f'GaussianProcess: inducing must be a count of 1 or more, or "all", not {inducing!r}.'
                )
            object.__setattr__(self, "inducing", int(inducing))

    def __repr__(self) -> str:
        shown = [repr(self.formula)]
        for field in fields(self)[1:]:
            value = getattr(self, field.name)
            if value != field.default:
                shown.append(f"{field.name}={dict(value) if isinstance(value, Mapping) else value!r}")
        return f"GaussianProcess({', '.join(shown)})"

    @classmethod
    def _refusal(cls, asker: str) -> str:
        return (
            f"A Gaussian process is fitted in closed form, which {asker} does not have. Use Bayes(), Robust() "
            'against outliers, or Power with a number. A spline, as in "y ~ bs(x, df=8)", takes every update.'
        )

    def _problem(self, rows: Rows, record: Record, anchors: Anchors | None) -> Problem:
        rows.refuse_factors()
        table, units = rows.usable(self._used_columns(rows), record)
        frequency = units.frequency if "frequency" in rows.side else None
        formula, matrices = FittedFormula.learn(
            Formula(self.formula), table, exclude=rows.reserved, frequency=frequency
        )
        record.choose(model=repr(self), kernel=self.kernel)
        bound = _BoundProcess(self, table, units.frequency, formula, matrices)
        return Problem.without_parameters(Data((), table), units, bound)


def _check_terms(formula: Formula) -> None:
    plain = formula._without_dot
    if plain.left.expressions[1:]:
        raise ModelError(f'A Gaussian process needs one numeric response, not "{plain.left.name}".')
    if plain.right.groups:
        raise ModelError("A Gaussian process takes no group terms. Use the group as a predictor: y ~ x + g.")
    if any(len(term) > 1 for term in plain.right.fixed.terms):
        raise ModelError('In a Gaussian process all predictors interact already. Join them with "+".')
    if not (plain.right.fixed.terms or plain.has_dot):
        raise ModelError(f'A Gaussian process needs a predictor, and "{formula.text}" has none.')


@dataclass(frozen=True)
class _BoundProcess(ExactConditioning):
    """A process with the rows that take part, their frequencies, and the formula's matrices for them."""

    model: GaussianProcess
    table: pd.DataFrame
    frequency: np.ndarray
    formula: FittedFormula
    matrices: Matrices

    def condition(self, run: Run, *, rate: float = 1.0, robust: bool = False) -> ExactPosterior:
        """Fit the hyperparameters that were not given, condition on the rows, and check the result."""
        if run.engine != "auto":
            raise ModelError(
                f'A Gaussian process is fitted in closed form, not by "{run.engine}". Leave engine out.'
            )
        index, record = self.table.index, run.record
        inputs = learn_inputs(self.formula, self.matrices, self.frequency, self.model.period)
        coordinates = [term.coordinates(self.matrices) for term in inputs]
        y = response_less_offset(self.matrices)
        rows, position = Observations.merge(np.hstack(coordinates), y, self.frequency)
        origin, unit = self._origin_and_unit(rows, robust)
        rows = replace(rows, y=np.clip(rows.y - origin, -1e100 * unit, 1e100 * unit) / unit)

        names = [*(f"lengthscale[{term.name}]" for term in inputs), "amplitude", "sigma"]
        units = np.r_[np.ones(len(inputs)), unit, unit]
        typical, is_free = self._typical_hyperparameters(inputs, names, units)
        owner = np.repeat(np.arange(len(inputs)), [part.shape[1] for part in coordinates])
        kernel = Kernel(self.model.kernel, owner, typical, float(self.formula.intercept))
        tuning = Tuning(kernel, is_free, robust)
        try:
            form, rival = tuning.fit(rows, self.model.inducing, run.progress)
            tick = run.progress.stage("Weighing the rows")
            fit = fit_robust(form, tick) if robust else fit_ordinary(form, rate)
        except np.linalg.LinAlgError:
            raise FitError(
                "The noise is too small beside the amplitude for the posterior to be computed. "
                "Give a larger sigma or a smaller rate, or remove rows that are exact copies."
            ) from None

        used = _values_as_used(form.kernel, is_free, record) * units
        values = dict(zip(names, used.tolist(), strict=True))
        estimates = {name: values[name] for name in compress(names, is_free)}
        weights = pd.Series(fit.weights[position], index, name="weight")
        left_out = pd.Series(fit.log_scores[position] - np.log(unit), index, name="log_score")
        process = FittedProcess(self.formula, inputs, fit.curve, origin, unit, estimates, left_out, run.draws)
        if robust:
            process = process.with_learnt_noise(self.matrices, self.frequency, fit.weights[position] == 0)
        record.choose(hyperparameters=values, prior_mean=origin, prior_mean_sd=unit * self.formula.intercept)
        _describe(form, list(estimates), rate, record)
        check_fit(form, fit, tuning, index, position, record)
        if rival is not None:
            report_rival(dict(zip(names, (rival.values * units).tolist(), strict=True)), record)
        return ExactPosterior(self._shown_draws(process, rows.site[position], run.rng), weights, process)

    def _origin_and_unit(self, rows: Observations, robust: bool) -> tuple[float, float]:
        """The prior mean of the response, and its spread about that."""
        if rows.y.min() == rows.y.max():
            raise DataError(
                f'"{self.formula.response}" is the same in every row, so there is no variation to fit.'
            )
        median = scales.median(rows.y, rows.count)
        origin = median if self.formula.intercept else 0.0
        if not robust:
            largest = np.abs(rows.y - origin).max()  # Dividing by it keeps the squares from overflowing.
            mean_square = np.average(((rows.y - origin) / largest) ** 2, weights=rows.count)
            return origin, float(largest * np.sqrt(mean_square))
        spread = scales.mad(rows.y, rows.count)
        if not spread:  # Most values are equal, so their spread is that of the rest.
            differs = rows.y != median
            spread = scales.median(np.abs(rows.y[differs] - median), rows.count[differs])
        return origin, float(np.hypot(spread, median - origin))

    def _typical_hyperparameters(
        self, inputs: tuple[Input, ...], names: list[str], units: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The given hyperparameters, with values that suit the data for the rest, and a mask of the rest."""
        model, terms = self.model, [term.name for term in inputs]
        lengthscales = by_predictor("lengthscale", model.lengthscale, terms)
        given = np.array([*map(lengthscales.get, terms), model.amplitude, model.sigma], dtype=float) / units
        natural = np.array([*(term.spread for term in inputs), 1.0, 0.3])
        typical = np.where(np.isnan(given), natural, given)
        for name, ratio in zip(names, typical / natural, strict=True):
            would_overflow = ratio < 1e-50 if name.startswith("lengthscale") else ratio > 1e50
            if would_overflow:
                raise ModelError(
                    f"{name} is out of all proportion to the data. Give it in their unit, or leave it to be fitted."
                )
        return typical, np.isnan(given)

    def _shown_draws(
        self, process: FittedProcess, site: np.ndarray, rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """Joint draws of the mean response at a few rows, spread evenly over the sites."""
        _, first_rows = np.unique(site, return_index=True)
        chosen = np.linspace(0, len(first_rows) - 1, min(_SHOWN_ROWS, len(first_rows))).round().astype(int)
        shown = self.table.iloc[first_rows[chosen]]
        draws = process.sample_means(self.formula.build(shown, response=False), rng)
        names = _name_rows(shown, self.formula.columns)
        return {f"f({name})": values.copy() for name, values in zip(names, draws.T, strict=True)}


def _name_rows(rows: pd.DataFrame, columns: Sequence[str]) -> list[str]:
    """Name rows by their only predictor, with the fewest digits that tell them apart, or else by their labels."""
    if len(columns) == 1:
        for digits in (4, 7, 10, 15):
            texts = [
                f"{value:.{digits}g}" if isinstance(value, float) else str(value)
                for value in rows[columns[0]]
            ]
            if len(set(texts)) == len(texts):
                return [f"{columns[0]}={text}" for text in texts]
    return [f"row {label}" for label in rows.index]


def _values_as_used(kernel: Kernel, is_free: np.ndarray, record: Record) -> np.ndarray:
    """The hyperparameters, with the floor under the noise counted in sigma wherever it matters."""
    sigma = np.sqrt(kernel.noise)
    if sigma < 1.001 * kernel.values[SIGMA]:
        return kernel.values
    if not is_free[SIGMA]:
        record.note(
            f"sigma was raised to keep it above {MIN_NOISE:g} of the prior sd, and of rounding errors."
        )
    return np.r_[kernel.values[:SIGMA], sigma]


def _describe(form: Form, fitted: list[str], rate: float, record: Record) -> None:
    """Record the form, and say what the draws and the fitted hyperparameters are."""
    if isinstance(form, Sparse):
        points = plural(len(form.points), "inducing point")
        record.choose(engine=f"the sparse form with {points}", inducing=len(form.points))
        record.note(
            f"The sparse form stands for {len(form.rows.sites):,} distinct rows of predictors by {points}. "
            'Set their number with inducing=; "all" is exact.'
        )
    else:
        record.choose(engine="the exact form", inducing=None)
    record.note("f(…) is the mean response at a few of the fitted rows. predict gives it at any others.")
    if fitted:
        record.note(f"Point estimates, with no draws: {listing(fitted)}. All intervals take them as known.")
    if fitted and rate != 1:
        record.note("The hyperparameters were fitted at rate 1; the rate acts on the curve given them.")
