"""What a user says about a Gaussian process, before it meets any data."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields
from types import MappingProxyType
from typing import Any, ClassVar, Literal, NoReturn

import pandas as pd

from postbayes._data.formulas import Formula
from postbayes._errors import ModelError
from postbayes._models.problem import RowOptions
from postbayes._models.regression.table import used_columns
from postbayes._models.specification import Specification
from postbayes._validation import choice, is_whole_number, number

KERNELS = ("matern12", "matern32", "matern52", "rbf")


@dataclass(frozen=True, eq=False, repr=False)
class GaussianProcess(Specification):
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

    _has_formula: ClassVar[bool] = True
    _fitted_by: ClassVar[str | None] = "_models.process.fitting"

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

    def _private_data(self, data: Any, options: RowOptions) -> pd.DataFrame:
        return used_columns(self.formula, data, options).copy()

    def _bind(self, data: Any, options: RowOptions, record: Any, anchors: Any) -> NoReturn:
        raise ModelError(
            "This needs a model with a few parameters, and a Gaussian process has none. "
            'A spline, as in "y ~ bs(x, df=8)", is the nearest that has.'
        )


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
