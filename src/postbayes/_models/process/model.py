"""The `GaussianProcess` model, and the way from a table to its posterior."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import partial
from types import MappingProxyType
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd

from postbayes._data import scales
from postbayes._data.formulas import FittedFormula, Formula, Matrices
from postbayes._data.rows import Rows
from postbayes._engines.run import Run
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, FitError, ModelError, listing, plural
from postbayes._models.model import Capability, FormulaModel
from postbayes._models.problem import Anchors, Data, ExactConditioning, ExactPosterior, Problem
from postbayes._models.process import checks, inputs, recentring
from postbayes._models.process.forms import Exact, Form, Sparse, inducing_points
from postbayes._models.process.inputs import Input
from postbayes._models.process.kernel import LEAST_NOISE, SIGMA, Kernel
from postbayes._models.process.observations import Observations
from postbayes._models.process.result import FittedProcess
from postbayes._models.process.tuning import Tuning, blocks_of
from postbayes._validation import choice, is_whole_number, number

KERNELS = ("matern12", "matern32", "matern52", "rbf")

EXACT_UP_TO = 2000
_EXACT_AT_MOST = 10_000
_SEARCH_SITES, _REFINE_SITES, _REFINE_CELLS = 250, 1000, 4 * 10**6
_MOST_CHOICES = 4
_TIGHT = 10.0
_FEWEST_ROWS = 4
_SHOWN = 9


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

    def __post_init__(self) -> None:
        _check_terms(Formula(self.formula))
        if self.kernel == "periodic":
            raise ModelError('Any kernel is made periodic by period=, as in kernel="rbf", period=12.')
        choice("kernel", self.kernel, KERNELS)
        for name in ("lengthscale", "amplitude", "sigma", "period"):
            given = getattr(self, name)
            if isinstance(given, Mapping) and name in ("lengthscale", "period"):
                checked = {key: _positive(f'{name} of "{key}"', each) for key, each in given.items()}
                object.__setattr__(self, name, MappingProxyType(checked))
            elif given is not None:
                object.__setattr__(self, name, _positive(name, given))
        count: Any = self.inducing
        if is_whole_number(count, 1):
            object.__setattr__(self, "inducing", int(count))
        elif not (count is None or (isinstance(count, str) and count == "all")):
            raise ModelError(
                f'GaussianProcess: inducing must be a count of 1 or more, or "all", not {count!r}.'
            )

    def __repr__(self) -> str:
        settings = [
            (each.name, value)
            for each in fields(self)[1:]
            if (value := getattr(self, each.name)) != each.default
        ]
        shown = [
            f"{name}={dict(value) if isinstance(value, Mapping) else value!r}" for name, value in settings
        ]
        return f"GaussianProcess({', '.join([repr(self.formula), *shown])})"

    @classmethod
    def _refusal(cls, asker: str) -> str:
        return (
            f"A Gaussian process is fitted in closed form, which {asker} does not have. Use Bayes(), Robust() "
            'against outliers, or Power with a number. A spline, as in "y ~ bs(x, df=8)", takes every update.'
        )

    def _problem(self, rows: Rows, record: Record, anchors: Anchors | None) -> Problem:
        if "cluster" in rows.side:
            raise ModelError(
                "A Gaussian process cannot be calibrated by cluster. Add the cluster to the formula as a "
                "predictor, as in y ~ x + factor(g), so that its rows may share a departure from the curve."
            )
        rows.refuse_factors()
        table, units = rows.usable(self._used_columns(rows), record)
        frequency = units.frequency if "frequency" in rows.side else None
        design, built = FittedFormula.learn(
            Formula(self.formula), table, exclude=rows.reserved, frequency=frequency
        )
        record.choose(model=repr(self), kernel=self.kernel)
        conditioning = _Conditioning(self, table, units.frequency, design, built)
        return Problem.without_parameters(Data((), table), units, conditioning)


def _check_terms(formula: Formula) -> None:
    plain = formula._without_dot
    if plain.left.parts[1:]:
        raise ModelError(f'A Gaussian process needs one numeric response, not "{plain.left.name}".')
    if plain.right.groups:
        raise ModelError("A Gaussian process takes no group terms. Use the group as a predictor: y ~ x + g.")
    if any(len(term) > 1 for term in plain.right.fixed.terms):
        raise ModelError('In a Gaussian process all predictors interact already. Join them with "+".')
    if not (plain.right.fixed.terms or plain.has_dot):
        raise ModelError(f'A Gaussian process needs a predictor, and "{formula.text}" has none.')


def _positive(name: str, value: Any) -> float:
    return number("GaussianProcess", name, value, 0)


@dataclass(frozen=True)
class _Conditioning(ExactConditioning):
    """A process with the rows that take part, their frequencies, and the formula's matrices for them."""

    model: GaussianProcess
    table: pd.DataFrame
    frequency: np.ndarray
    design: FittedFormula
    built: Matrices

    def condition(self, run: Run, *, rate: float = 1.0, robust: bool = False) -> ExactPosterior:
        if run.engine != "auto":
            raise ModelError(
                f'A Gaussian process is fitted in closed form, not by "{run.engine}". Leave engine out.'
            )
        return _posterior(self, rate, robust, run)


def _posterior(bound: _Conditioning, rate: float, is_robust: bool, run: Run) -> ExactPosterior:
    """Fit the hyperparameters that were not given, condition on the rows, and check the result."""
    model, table, frequency, record = bound.model, bound.table, bound.frequency, run.record
    design, built = bound.design, bound.built
    predictors = inputs.learn(design, built, frequency, model.period)
    x, owner = inputs.coordinates(predictors, built)
    rows, position = Observations.merged(x, inputs.response(built), frequency)
    origin, unit = _scale(rows, design, is_robust)
    rows = replace(rows, y=np.clip(rows.y - origin, -1e100 * unit, 1e100 * unit) / unit)

    names = [*(f"lengthscale[{each.name}]" for each in predictors), "amplitude", "sigma"]
    units = np.r_[np.ones(len(predictors)), unit, unit]
    given = _given(model, predictors) / units
    natural = np.array([*(each.spread for each in predictors), 1.0, 0.3])
    typical = np.where(np.isnan(given), natural, given)
    _check_sizes(names, typical / natural)
    tuning = Tuning(Kernel(model.kernel, owner, typical, float(design.intercept)), np.isnan(given), is_robust)
    try:
        form, rival = _tuned_form(tuning, rows, model.inducing, run)
        tick = run.progress.stage("Weighing the rows")
        weighed = recentring.robust(form, tick) if is_robust else recentring.ordinary(form, rate)
    except np.linalg.LinAlgError:
        raise FitError(
            "The noise is too small beside the amplitude for the posterior to be computed. "
            "Give a larger sigma or a smaller rate, or remove rows that are exact copies."
        ) from None

    values = dict(zip(names, (_as_used(form.kernel, tuning.free, record) * units).tolist(), strict=True))
    estimates = {name: values[name] for name, is_free in zip(names, tuning.free, strict=True) if is_free}
    left_out = pd.Series(weighed.log_scores[position] - np.log(unit), table.index, name="log_score")
    process = FittedProcess(design, predictors, weighed.curve, origin, unit, estimates, left_out, run.draws)
    if is_robust:
        process = process.with_learnt_noise(built, frequency, weighed.weights[position] == 0)
    record.choose(hyperparameters=values, prior_mean=origin, prior_mean_sd=unit * design.intercept)
    _describe(form, list(estimates), rate, record)
    checks.examine(form, weighed, tuning, table.index, position, record)
    if rival:
        checks.report_rival(dict(zip(names, (rival.values * units).tolist(), strict=True)), record)
    draws = _draws(process, table, rows.site[position], run.rng)
    return ExactPosterior(draws, pd.Series(weighed.weights[position], table.index, name="weight"), process)


def _scale(rows: Observations, design: FittedFormula, is_robust: bool) -> tuple[float, float]:
    """The prior mean of the response, and its spread about that."""
    if rows.y.min() == rows.y.max():
        raise DataError(f'"{design.response}" is the same in every row, so there is no variation to fit.')
    middle = scales.median(rows.y, rows.count)
    origin = middle if design.intercept else 0.0
    if is_robust:
        apart = np.abs(rows.y - middle)
        # If most values are equal, their spread is that of the rest.
        spread = scales.mad(rows.y, rows.count) or scales.median(apart[apart > 0], rows.count[apart > 0])
        return origin, float(np.hypot(spread, middle - origin))
    largest = np.abs(rows.y - origin).max()
    return origin, float(
        largest * np.sqrt(np.average(((rows.y - origin) / largest) ** 2, weights=rows.count))
    )


def _given(model: GaussianProcess, predictors: tuple[Input, ...]) -> np.ndarray:
    """The hyperparameters in the kernel's order, with NaN for those to be fitted."""
    names = [each.name for each in predictors]
    lengths = inputs.by_name("lengthscale", model.lengthscale, names)
    return np.array([*map(lengths.get, names), model.amplitude, model.sigma], dtype=float)


def _check_sizes(names: list[str], ratios: np.ndarray) -> None:
    """Refuse a given hyperparameter that would overflow the covariance, by its ratio to the data's spread."""
    for name, ratio in zip(names, ratios, strict=True):
        if ratio < 1e-50 if name.startswith("lengthscale") else ratio > 1e50:
            raise ModelError(
                f"{name} is out of all proportion to the data. Give it in their unit, or leave it to be fitted."
            )


def _tuned_form(
    tuning: Tuning, rows: Observations, inducing: int | str | None, run: Run
) -> tuple[Form, Kernel | None]:
    """Search on small blocks, and refine on all the rows or on as many as can be afforded. Also give any rival."""
    sites, kernel, rival = len(rows.sites), tuning.typical, None
    is_exact = inducing == "all" or sites <= (inducing if isinstance(inducing, int) else EXACT_UP_TO)
    if sites > _EXACT_AT_MOST and (is_exact or (isinstance(inducing, int) and inducing > _EXACT_AT_MOST)):
        raise ModelError(
            f"inducing={inducing!r} needs too much memory for {sites:,} distinct rows. Give at most {_EXACT_AT_MOST:,}."
        )
    most = inducing if isinstance(inducing, int) else int(np.clip(5e7 // sites, 500, 1000))
    choose = partial(inducing_points, rows=rows, most=most, stop_early=inducing is None)
    if tuning.free.any():
        if rows.count.sum() < _FEWEST_ROWS:
            raise DataError(
                f"Hyperparameters cannot be fitted to {plural(int(rows.count.sum()), 'row')}. "
                "Give lengthscale, amplitude and sigma."
            )
        tick = run.progress.stage("Searching for hyperparameters")
        kernel, rival = tuning.search(blocks_of(rows, kernel, _SEARCH_SITES), tick)
    if tuning.free.any() and sites > _SEARCH_SITES:
        run.progress.stage("Refining the hyperparameters")
        if is_exact:
            kernel = tuning.refine(kernel, [rows], Exact, rounds=1 if sites > _REFINE_SITES else 2)
        else:
            kernel = _refined_sparsely(tuning, kernel, rows, choose)
    return (Exact(kernel, rows) if is_exact else Sparse(kernel, rows, choose(kernel))), rival


def _refined_sparsely(
    tuning: Tuning, kernel: Kernel, rows: Observations, choose: Callable[[Kernel], np.ndarray]
) -> Kernel:
    """By the variational bound where it is tight. A loose one would call noise whatever the points miss."""
    for attempt in range(_MOST_CHOICES):
        points = choose(kernel)
        sample = rows.sample(_REFINE_CELLS // len(points))
        if Sparse(kernel, sample, points).unresolved() > _TIGHT:
            blocks = blocks_of(rows, kernel, _REFINE_SITES)
            return kernel if attempt else tuning.refine(kernel, blocks, Exact, rounds=1)
        kernel = tuning.refine(kernel, [sample], partial(Sparse, points=points), rounds=1)
        if Sparse(kernel, sample, points).unresolved() < _TIGHT / 10:  # Else the points held the search back.
            break
    return kernel


def _as_used(kernel: Kernel, free: np.ndarray, record: Record) -> np.ndarray:
    """The hyperparameters, with the floor under the noise counted in sigma wherever it matters."""
    sigma = np.sqrt(kernel.noise)
    if sigma < 1.001 * kernel.values[SIGMA]:
        return kernel.values
    if not free[SIGMA]:
        record.note(
            f"sigma was raised to keep it above {LEAST_NOISE:g} of the prior sd, and of rounding errors."
        )
    return np.r_[kernel.values[:SIGMA], sigma]


def _describe(form: Form, fitted: list[str], rate: float, record: Record) -> None:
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


def _draws(
    process: FittedProcess, table: pd.DataFrame, site: np.ndarray, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Joint draws of the mean response at a few rows, spread evenly over the sites."""
    first = np.unique(site, return_index=True)[1]
    shown = table.iloc[first[np.linspace(0, len(first) - 1, min(_SHOWN, len(first))).round().astype(int)]]
    values = process.sample_means(process.design.build(shown, response=False), rng)
    (column, *others), places = process.design.columns, [f"row {label}" for label in shown.index]
    for digits in () if others else (15, 10, 7, 4):
        texts = [
            f"{column}={f'{each:.{digits}g}' if isinstance(each, float) else each}" for each in shown[column]
        ]
        places = texts if len(set(texts)) == len(texts) else places
    return {f"f({place})": each.copy() for place, each in zip(places, values.T, strict=True)}
