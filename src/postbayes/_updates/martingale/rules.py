"""The built-in rules: their settings, and which parts of `_martingale` carry them out."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal

import numpy as np

from postbayes._data.rows import present_rows
from postbayes._engines.run import Run
from postbayes._errors import ModelError
from postbayes._models.bare import numeric_matrix
from postbayes._models.model import Capability
from postbayes._models.problem import Problem
from postbayes._updates.base import Need
from postbayes._updates.bootstrap import dirichlet
from postbayes._updates.martingale.answers import Answers
from postbayes._updates.martingale.copula import fitting as copula
from postbayes._updates.martingale.future import new_seed
from postbayes._updates.martingale.predictive import After, Predictive
from postbayes._updates.martingale.quantiles import fitting as quantiles
from postbayes._updates.martingale.rows import Columns, read_rows
from postbayes._updates.martingale.urn import UrnFit
from postbayes._validation import number, whole_number
from postbayes.losses._base import refuse_overrides


class BuiltIn(Predictive):
    """A rule that is carried out as a whole, and never a row at a time through the public methods."""

    def __init_subclass__(cls) -> None:
        refuse_overrides(cls, ("start", "sample", "update", "report"), "predictives.Predictive")

    def _needs(self) -> tuple[Need, ...]:
        advice = (
            f"{self!r} is a model of its own. Fit it to a formula, or to bare values with fit(None, data, ...); "
            "or use predictives.Parametric() or predictives.Urn() on this model."
        )
        return (Need(Capability.BARE_ROWS | Capability.PLAIN_FORMULA, refusal=advice),)


@dataclass(frozen=True, repr=False)
class Urn(BuiltIn):
    """Each new row copies one of the rows before it. At an infinite horizon this is the Bayesian bootstrap.

    It takes bare values, or any model and loss that `Bootstrap` takes. With `cluster`, whole clusters are
    copied, and a horizon counts clusters.
    """

    _uses_model: ClassVar[bool] = True

    def _needs(self) -> tuple[Need, ...]:
        return ()

    def _fit(self, problem: Problem, run: Run, after: After) -> Answers:
        table, units = present_rows(problem.data.table, problem.units)
        values = numeric_matrix(table)
        future = after(dirichlet.count_units(units))
        future.report(run.record, "Dirichlet weights")
        common = (Columns(tuple(table)), future, new_seed(run.rng), run.draws)
        return UrnFit(*common, values, units.frequency, units.cluster)


@dataclass(frozen=True, repr=False)
class Parametric(BuiltIn):
    r"""The model's own predictive at an estimate, which learns by natural-gradient steps.

    From the maximum likelihood estimate, $\theta_i = \theta_{i-1} + I(\theta_{i-1})^{-1} s(\theta_{i-1}, y_i) / i$,
    with $s$ the score of a row that the model simulates. The prior is not used. The spread is the model's
    own, so it is too narrow or too wide if the model is wrong.

    Attributes:
        steps: How many rows to simulate before a Normal term stands for all the rest. By default 100, and
            fewer beyond 100 observed rows, where that term is nearly exact.

    References:
        Fong and Yiu, the parametric martingale posterior.
    """

    _: KW_ONLY
    steps: int | None = None

    _uses_model: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.steps is not None:
            object.__setattr__(self, "steps", whole_number("Parametric", "steps", self.steps, 0))

    def _needs(self) -> tuple[Need, ...]:
        advice = 'Parametric() needs a model. Give a formula such as "y ~ 1", or use predictives.Copula().'
        return (Need(Capability.PARAMETERS, refusal=advice),)


@dataclass(frozen=True, repr=False)
class Copula(BuiltIn):
    r"""A smooth density that each row bends towards itself through a Gaussian copula.

    $p_i(y) = p_{i-1}(y)\,[1 - \alpha_i + \alpha_i c_\rho(P_{i-1}(y), P_{i-1}(y_i))]$, with
    $\alpha_i = (2 - 1/i)/(i + 1)$. Bare values get a density, joint if there are several columns. A formula
    gets the density of its response given the predictors, or the probability of a binary one. The work grows
    as the square of the rows, of which it takes up to 10,000.

    Attributes:
        rho: The bandwidth, between 0 and 1: the higher, the less smooth. One number, or one for each column.
            By default the one that best predicts each row from those before it.
        rho_x: The same for a formula's predictors: one number, or one for each column of the design.
        orders: Over how many random orders of the rows the fit is averaged.

    References:
        Fong, Holmes and Walker (2023).
    """

    rho: float | Sequence[float] | None = None
    _: KW_ONLY
    rho_x: float | Sequence[float] | None = None
    orders: int = 10

    def __post_init__(self) -> None:
        for name in ("rho", "rho_x"):
            given = getattr(self, name)
            if isinstance(given, list | tuple) or (isinstance(given, np.ndarray) and given.ndim):
                object.__setattr__(self, name, tuple(_bandwidth(name, each) for each in given))
            elif given is not None:
                object.__setattr__(self, name, _bandwidth(name, given))
        object.__setattr__(self, "orders", whole_number("Copula", "orders", self.orders, 1))

    def _fit(self, problem: Problem, run: Run, after: After) -> Answers:
        rows = read_rows(self, problem, copula.MOST_ROWS)
        return copula.fit(self, rows, after(len(rows.y)), run)


@dataclass(frozen=True, repr=False)
class Quantile(BuiltIn):
    r"""A quantile function that each row moves by a smoothed step of the check loss.

    $Q_i(u) = Q_{i-1}(u) + \frac{a}{i + 1}\,[u - H_{\rho_i}(u, v_i)]$, with $\rho_i^2 = 1 - c\,i^{-k}$ and $v_i$
    the row's level. A formula gets linear quantile regression at all levels at once. By default the future
    starts at the check loss's minimisers, and each level's steps are scaled to their sampling error. Giving
    `step`, or `initial="uniform"`, asks for the paper's rule as it stands, whose tail intervals are too narrow.

    Attributes:
        step: $a$, in the response's units. With `initial="uniform"` it is by default $\sqrt{12}$ times the
            residuals' sd.
        smoothing: $c$, between 0 and 1. By default the one that best predicts each row from those before it.
        decay: $k$, between 0 and 1.
        orders: Over how many random orders of the rows the fit is averaged.
        initial: $Q_0$. `rows` is the rows' own quantiles. `uniform` is the paper's, which biases the tails.

    References:
        Fong and Yiu, the quantile martingale posterior.
    """

    _: KW_ONLY
    step: float | None = None
    smoothing: float | None = None
    decay: float = 0.5
    orders: int = 10
    initial: Literal["rows", "uniform"] = "rows"

    def __post_init__(self) -> None:
        if not isinstance(self.initial, str) or self.initial not in ("rows", "uniform"):
            raise ModelError(f'Quantile: initial must be "rows" or "uniform", not {self.initial!r}.')
        for name, high in [("step", np.inf), ("smoothing", 1), ("decay", 1)]:
            if (given := getattr(self, name)) is not None or name == "decay":
                object.__setattr__(self, name, number("Quantile", name, given, 0, high))
        object.__setattr__(self, "orders", whole_number("Quantile", "orders", self.orders, 1))

    def _fit(self, problem: Problem, run: Run, after: After) -> Answers:
        rows = read_rows(self, problem, quantiles.MOST_ROWS)
        return quantiles.fit(self, rows, after(len(rows.y)), run)


def _bandwidth(name: str, given: Any) -> float:
    return number("Copula", name, given, 0, 0.9999)
