"""Fit a regression's coefficients together with its fixed effects, in NumPy.

Rows that say nothing of the coefficients are counted out first. Newton's method then works on the *core* that is
left, where each step is one weighted demeaning and a small regression (Gaure 2013; Correia, Guimarães and Zylkin 2020).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from postbayes._data.absorbed import links
from postbayes._data.absorbed.demeaning import Demeaning, Levels
from postbayes._data.formulas import FittedFormula, Matrices
from postbayes._data.units import Units
from postbayes._errors import DataError, FitError, ModelError, listing
from postbayes._models.regression.families.base import Family
from postbayes._models.regression.families.links import LINKS, PROBABILITY_LINKS

Derivatives = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Maps the rows' linear predictors to the gradient of each row's loss there, and a positive curvature."""

_MAX_STEPS = 200
_TOLERANCE = 1e-10
"""Newton's method ends when a step would gain less than this share of the squared working residuals."""

_ABSORBED = 1e-7
"""A predictor is absorbed if less than this share of its spread is left, as in R's `lm`."""

_MAX_LEVELS_FOR_RANK = 1000
_MAX_ROWS_FOR_RANK = 200_000


@dataclass(frozen=True)
class Panel:
    """A regression's rows with their absorbed levels.

    Attributes:
        names: The predictors.
        factors: The absorbed factors.
        x: The predictors less their means, shaped (columns, rows).
        centre: Those means.
        weights: Each row's sampling weight.
    """

    family: Family
    link: str
    names: tuple[str, ...]
    factors: tuple[str, ...]
    x: np.ndarray
    centre: np.ndarray
    y: np.ndarray
    offset: np.ndarray
    trials: np.ndarray | None
    frequency: np.ndarray
    weights: np.ndarray
    levels: Levels

    @classmethod
    def of(
        cls, design: FittedFormula, built: Matrices, y: np.ndarray, units: Units, family: Family, link: str
    ) -> Self:
        """The panel of a coded table.

        Raises:
            ModelError: If the family or the link takes no fixed effects.
        """
        has_many_levels = family.has_levels and not family.is_binary
        if has_many_levels or link not in (family.links[0], *PROBABILITY_LINKS):
            fault = "" if has_many_levels else f' with the link "{link}", only with "{family.links[0]}"'
            raise ModelError(
                f'Family "{family.name}" takes no fixed effects{fault}. Write them as predictors, as in factor(g).'
            )
        if family.models_zeros:
            raise ModelError(
                f'Family "{family.name}" takes no fixed effects after a bar. Write them as predictors, as in '
                'factor(g), or as a group term such as (1|g). For the overall mean use family="poisson" with '
                'Calibrated(). A formula for the zeros, which pscl puts after the bar, goes in parts={"zero": "~ x"}.'
            )
        if not built.known.has_only_trials:
            raise ModelError(
                "Fixed effects after a bar do not go with parts, standard errors or censoring. Write them as "
                "predictors, as in factor(g)."
            )
        centre = built.x.mean(axis=0)
        return cls(
            family=family,
            link=link,
            names=design.names,
            factors=tuple(term.factor for term in design.absorbed),
            x=built.x.T - centre[:, None],
            centre=centre,
            y=y,
            offset=np.zeros(y.size) if built.offset is None else built.offset,
            trials=built.known.trials,
            frequency=units.frequency,
            weights=units.scale,
            levels=Levels(built.absorbed, tuple(len(term.levels) for term in design.absorbed)),
        )

    def take(self, is_taken: np.ndarray) -> Self:
        """Only these rows."""
        if is_taken.all():
            return self
        rows = np.flatnonzero(is_taken)
        arrays = {
            name: getattr(self, name) for name in ("x", "y", "offset", "trials", "frequency", "weights")
        }
        taken = {name: values.take(rows, axis=-1) for name, values in arrays.items() if values is not None}
        return replace(self, **taken, levels=self.levels.take(rows))

    @property
    def is_least_squares(self) -> bool:
        """Whether the response, or its log, is the linear predictor plus Normal noise."""
        family = self.family
        return self.link == "identity" and family.has_constant_variance and not family.has_heavy_tails

    @property
    def is_unbiased(self) -> bool:
        """Whether the likelihood's coefficients are consistent however few rows a level has."""
        return self.is_least_squares or (
            self.link == "log" and (self.family.is_quasi or not self.family.extras)
        )

    @cached_property
    def counts(self) -> np.ndarray:
        """How much each row counts in the loss."""
        return self.frequency * self.weights

    @cached_property
    def values(self) -> np.ndarray:
        """The quantity whose mean the link describes."""
        return self.family.modelled_value(self.y, self.trials)

    @cached_property
    def least_event(self) -> float:
        """The least response above 0: 1 for counts, and for amounts the least in the table."""
        return 1.0 if self.family.is_discrete else float(self.y[self.y > 0].min())

    @cached_property
    def observations(self) -> np.ndarray:
        """Each row's copies, times its trials."""
        return self.frequency if self.trials is None else self.frequency * self.trials

    @cached_property
    def partitions(self) -> list[links.Partition]:
        """The factors, and the components that they share."""
        return links.partitions(self.levels.codes)

    @cached_property
    def rank(self) -> int:
        """The number of free effects. That of three large factors or more may be a little too high."""
        sizes = self.levels.sizes
        is_small = sum(sizes) - max(sizes) <= _MAX_LEVELS_FOR_RANK and self.y.size <= _MAX_ROWS_FOR_RANK
        if len(sizes) > 2 and is_small:
            return Demeaning(self.levels, np.ones(self.y.size)).rank()
        return sum(partition.sign * partition.size for partition in self.partitions)

    def quasi_derivatives(self, eta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The quasi-likelihood's gradient (μ − y) μ′ / V and information μ′² / V, where μ′ = dμ/dη."""
        if self.link == "identity":
            return eta - self.values, np.ones(eta.size)
        link = LINKS[self.link]
        if self.link != "log":
            eta = eta.clip(*link.predictor(np.array([1e-10, 1 - 1e-10])))
        elif self.family.may_separate:
            eta = np.maximum(eta, np.log(self.least_event) - 30)
        mean, derivative = link.mean(eta), link.derivative(eta)
        factor = derivative / self.family.variance(mean) * (1 if self.trials is None else self.trials)
        return (mean - self.values) * factor, derivative * factor

    def first_guess(self) -> np.ndarray:
        """Linear predictors that lie halfway between each response and the mean of all."""
        if self.link == "identity":
            return self.values
        return LINKS[self.link].predictor((self.values + np.average(self.values, weights=self.counts)) / 2)


@dataclass(frozen=True)
class Core:
    """The rows that inform the coefficients.

    Attributes:
        is_kept: Which rows of the whole panel they are.
        is_believed: Which rows of the whole panel they were chosen from.
        rounds: For each turn at which others were counted out, the factor whose levels did it, and their positions.
        singletons: How many were counted out for being alone in a level.
    """

    panel: Panel
    is_kept: np.ndarray
    is_believed: np.ndarray
    rounds: list[tuple[int, np.ndarray]]
    singletons: int

    @classmethod
    def of(cls, panel: Panel, is_error: np.ndarray | None = None) -> Self:
        """Count out, until none is left, each level of one row and each whose responses all lie at one bound.

        Raises:
            DataError: If too few rows remain.
        """
        is_believed = np.ones(panel.y.size, dtype=bool) if is_error is None else ~is_error
        is_kept, rounds, singletons = is_believed.copy(), [], 0
        # A level goes if its total of the copies is 1, or if its total of any of the others is 0.
        tallies = [panel.frequency]
        if panel.family.may_separate:
            tallies.append(panel.values > 0)
        if panel.family.counts_successes:
            tallies.append(panel.values < 1)
        totals = np.array([panel.levels.totals(is_kept * tally) for tally in tallies])
        while True:
            rounds_before = len(rounds)
            for factor, (span, codes) in enumerate(zip(panel.levels.spans, panel.levels.codes, strict=True)):
                copies, *events = totals[:, span]
                is_idle = (copies > 0) & np.any([copies == 1, *(total == 0 for total in events)], axis=0)
                if is_idle.any():
                    rows = np.flatnonzero(is_kept & is_idle[codes])
                    singletons += int(np.count_nonzero(copies == 1))
                    is_kept[rows] = False
                    totals -= [panel.levels.take(rows).totals(tally[rows]) for tally in tallies]
                    rounds.append((factor, rows))
            if len(rounds) == rounds_before:
                break

        core = panel.take(is_kept)
        if not is_kept.any() or core.frequency.sum() <= core.rank + len(panel.names):
            raise DataError(
                f"The fixed effects of {listing(panel.factors)} leave too few rows to fit anything else: their levels "
                "need two rows or more, whose responses differ. Absorb fewer factors, or ones with fewer levels."
            )
        return cls(core, is_kept, is_believed, rounds, singletons)


class Estimate(NamedTuple):
    """A fit of the coefficients β and the effects α, in which η = offset + x β + D α.

    Attributes:
        within: x̃ = x − D loadings, the demeaned predictors, shaped (columns, rows).
        loadings: Shaped (columns, levels). If β moves by δ, the best effects move by −δ loadings.
    """

    coefficients: np.ndarray
    effects: np.ndarray
    eta: np.ndarray
    within: np.ndarray
    loadings: np.ndarray

    @classmethod
    def at_zero(cls, panel: Panel) -> Self:
        """The start, before anything is fitted or demeaned."""
        size, count = len(panel.names), sum(panel.levels.sizes)
        return cls(np.zeros(size), np.zeros(count), panel.offset, panel.x, np.zeros((size, count)))

    def regress(self, panel: Panel, target: np.ndarray, curvature: np.ndarray) -> "Estimate":
        """The weighted least-squares fit of a target for η. What is demeaned already needs few steps to be so again."""
        weights, gap = panel.counts * curvature, target - self.eta
        level = np.average(gap, weights=weights)
        gap -= level
        effects = Demeaning(panel.levels, weights).effects([*self.within, gap])
        fitted = panel.levels.sum_of(effects)
        within, loadings = self.within - fitted[:-1], self.loadings + effects[:-1]

        weighted = within * weights
        step = solve_scaled(weighted @ within.T, weighted @ (gap - fitted[-1]))
        new_effects = self.effects + effects[-1] - step @ loadings
        new_effects[panel.levels.spans[0]] += level
        eta = self.eta + (fitted[-1] + step @ within + level)
        return Estimate(self.coefficients + step, new_effects, eta, within, loadings)

    def halfway_to(self, other: "Estimate") -> "Estimate":
        """The other estimate, with half of its step from this one taken back."""
        means = {
            name: (getattr(self, name) + getattr(other, name)) / 2
            for name in ("coefficients", "effects", "eta")
        }
        return other._replace(**means)


def solve_scaled(gram: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """Solve normal equations, whatever the columns' units. A direction that they do not determine stays at 0."""
    norms = np.sqrt(np.diag(gram)) + 1e-150
    inverse = np.linalg.pinv(gram / np.outer(norms, norms), rcond=1e-14, hermitian=True)
    return inverse / np.outer(norms, norms) @ moments


def fit_quasi_likelihood(panel: Panel) -> Estimate:
    """The fit by Fisher scoring, which for Normal rows is one step.

    Raises:
        DataError: If the effects absorb a predictor.
    """
    guess = panel.first_guess()
    gradient, information = panel.quasi_derivatives(guess)
    estimate = Estimate.at_zero(panel).regress(panel, guess - gradient / information, information)
    _refuse_absorbed(panel, estimate.within)
    return estimate if panel.link == "identity" else minimise(panel, estimate, panel.quasi_derivatives)


@np.errstate(all="ignore")  # A trial step may overflow, and is then halved.
def minimise(
    panel: Panel, estimate: Estimate, derivatives: Derivatives, tolerance: float = _TOLERANCE
) -> Estimate:
    """The minimiser of a loss over the coefficients and the effects, by Newton's method from an estimate.

    Raises:
        FitError: If it is not reached.
    """
    gradient, curvature = derivatives(estimate.eta)
    for _ in range(_MAX_STEPS):
        trial = estimate.regress(panel, estimate.eta - gradient / curvature, curvature)
        move = panel.counts * (trial.eta - estimate.eta)
        decrement = -gradient @ move
        if decrement <= tolerance * (panel.counts @ (gradient**2 / curvature)) + 1e-20:
            return trial
        # Halve the step until it no longer overshoots the minimum by much.
        for _ in range(40):
            gradient, curvature = derivatives(trial.eta)
            if gradient @ move < decrement / 2:
                break
            trial = estimate.halfway_to(trial)
        else:
            break
        estimate = trial
    raise FitError(
        f"The fixed effects of {listing(panel.factors)} did not converge. Look for responses or predictors of an "
        "extreme size, or absorb fewer factors."
    )


def _refuse_absorbed(panel: Panel, within: np.ndarray) -> None:
    """Name the first predictor of which the effects, with the predictors before it, leave nothing."""
    rounding = 1e-7 * np.sqrt(panel.y.size) * np.abs(panel.centre) + 1e-150
    norms = np.sqrt(np.einsum("pn,pn->p", panel.x, panel.x)) + rounding
    if np.linalg.eigvalsh(within @ within.T / np.outer(norms, norms)).min(initial=1) > 1e-10:
        return
    root = np.linalg.qr(within.T, mode="r") / norms
    lengths = np.linalg.norm(root, axis=0)
    absorbed = np.flatnonzero(lengths < _ABSORBED)
    effects = f"the fixed effects of {listing(panel.factors)}"
    if absorbed.size:
        raise DataError(
            f"No variation in {listing(panel.names[column] for column in absorbed)} is left beside {effects}, which "
            "absorb whatever is constant within their levels. Leave it out of the formula (a:b is a*b without a and "
            "b), or absorb fewer factors."
        )
    for column in np.flatnonzero(np.abs(np.diag(root)) < _ABSORBED)[:1]:
        shares = np.abs(np.linalg.solve(root[:column, :column], root[:column, column])) * lengths[:column]
        others = [panel.names[other] for other in np.flatnonzero(shares > 1e-4 * shares.max())]
        raise DataError(
            f'Given {effects}, "{panel.names[column]}" is collinear with {listing(others)}: the data cannot tell '
            "their effects apart. Leave one of them out."
        )


def refuse_absorbed_response(panel: Panel, estimate: Estimate, name: str) -> None:
    """Refuse a continuous response that the effects fit exactly by themselves."""
    if panel.family.is_discrete:
        return
    left = panel.values - LINKS[panel.link].mean(estimate.eta - estimate.coefficients @ estimate.within)
    if np.abs(left).max() <= 1e-11 * np.ptp(panel.values):
        raise DataError(
            f'The fixed effects of {listing(panel.factors)} fit "{name}" exactly, so there is no variation left to fit.'
        )


def complete(panel: Panel, core: Core, estimate: Estimate) -> Estimate:
    """Extend the core's estimate to the whole panel, by giving each level that was counted out the effect that fits it.

    A level with no events gets half of one, which keeps its effect finite. One that has only rows which are not
    believed is fitted to those.
    """
    if core.is_kept.all():
        return estimate
    levels, link = panel.levels, LINKS[panel.link]
    turns = core.rounds[::-1]
    has_no_rows = levels.totals(core.is_believed) == 0
    turns += [(factor, np.flatnonzero(is_in)) for factor, is_in in enumerate(levels.by_factor(has_no_rows))]

    effects, loadings = estimate.effects.copy(), estimate.loadings.copy()
    for factor, rows in turns:
        own, counts = levels.take(rows), panel.counts[rows]
        distinct, codes = np.unique(own.codes[factor], return_inverse=True)
        positions = levels.spans[factor].start + distinct
        shares = counts / np.bincount(codes, counts)[codes]

        observed = np.bincount(codes, shares * panel.values[rows])
        if panel.family.may_separate:
            least = (
                0.5
                * panel.least_event
                / (np.bincount(codes, panel.observations[rows]) + panel.family.counts_successes)
            )
            observed = observed.clip(least, 1 - least if panel.family.counts_successes else None)
        eta = panel.offset[rows] + estimate.coefficients @ panel.x[:, rows] + own.sum_of(effects)
        # Means are taken about each level's own centre, where the link keeps its digits.
        centre = np.bincount(codes, shares * eta)
        expected = centre + link.predictor(np.bincount(codes, shares * link.mean(eta - centre[codes])))
        effects[positions] += link.predictor(observed) - expected
        for column, left in zip(loadings, panel.x[:, rows] - own.sum_of(loadings), strict=True):
            column[positions] += np.bincount(codes, shares * left)

    eta = panel.offset + estimate.coefficients @ panel.x + levels.sum_of(effects)
    return Estimate(estimate.coefficients, effects, eta, panel.x - levels.sum_of(loadings), loadings)
