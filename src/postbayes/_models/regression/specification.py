"""What a user says about a regression, before it meets any data."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from types import MappingProxyType
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from postbayes._data.formulas import Formula
from postbayes._errors import ModelError, listing
from postbayes._models.regression.families import FAMILIES
from postbayes._validation import choice


@dataclass(frozen=True, eq=False)
class NormalInverseGamma:
    """The conjugate prior of a Gaussian regression: β | σ² ~ N(mean, σ² cov), σ² ~ InverseGamma(a, b).

    Attributes:
        mean: One number, or one for each coefficient, the intercept first.
        cov: A matrix, its diagonal, or one number for the whole diagonal.
        a: The shape of the inverse gamma.
        b: Its scale.
    """

    mean: ArrayLike
    cov: ArrayLike
    a: float
    b: float

    def __post_init__(self) -> None:
        for name in ("mean", "cov", "a", "b"):
            try:
                value = np.array(getattr(self, name), dtype=float)
            except (TypeError, ValueError):
                value = np.array(np.nan)
            if not np.isfinite(value).all():
                raise ModelError(f"NormalInverseGamma: {name} must hold finite numbers.")
            if name in ("a", "b") and (value.ndim or value <= 0):
                raise ModelError(f"NormalInverseGamma: {name} must be one positive number, not {value}.")
            object.__setattr__(self, name, value if value.ndim else float(value))


@dataclass(frozen=True, eq=False)
class Regression:
    """A regression written as an R formula.

    Attributes:
        formula: Such as `"log(price) ~ size + (1|town)"`.
        family: The distribution of the response: `gaussian`, `student`, `lognormal`, `gamma`, `bernoulli`,
            `binomial`, `categorical`, `poisson` or `negative_binomial`.
        link: By default the family's usual one.
        priors: Maps parameter names to NumPyro distributions on the user's scale, or to `"flat"`; the rest
            get defaults that are weak beside the data. `"flat"` alone applies to the coefficients and `sigma`.

    Examples:
        >>> model = Regression("breaks ~ wool + tension", family="poisson")
    """

    formula: str
    _: KW_ONLY
    family: str = "gaussian"
    link: str | None = None
    priors: Mapping[str, Any] | Literal["flat"] | NormalInverseGamma | None = None

    def __post_init__(self) -> None:
        Formula(self.formula)
        choice("family", self.family, FAMILIES)
        links = FAMILIES[self.family].links
        if self.link is not None and self.link not in links:
            raise ModelError(f'Family "{self.family}" has no link "{self.link}". It has {listing(links)}.')
        if isinstance(self.priors, Mapping):
            object.__setattr__(self, "priors", MappingProxyType(dict(self.priors)))
        elif isinstance(self.priors, NormalInverseGamma):
            if self.family != "gaussian":
                raise ModelError(f'NormalInverseGamma is a prior for family "gaussian", not "{self.family}".')
        elif self.priors is not None and not (isinstance(self.priors, str) and self.priors == "flat"):
            raise ModelError(
                'priors must be a dict from parameter names to NumPyro distributions, "flat" or a '
                f"NormalInverseGamma, not {self.priors!r}."
            )
