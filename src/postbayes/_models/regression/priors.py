"""Choose each parameter's prior: the user's if there is one, or else a default from robust scales.

`widening` later suits the defaults to the loss.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
from numpy.typing import ArrayLike
from numpyro.distributions import constraints
from scipy.special import logit

from postbayes._data.formulas import FittedFormula, GroupRows, GroupTerm
from postbayes._errors import ModelError, listing, suggestion
from postbayes._models.regression import naming
from postbayes._models.regression.conditioning import Roles
from postbayes._models.regression.families import FAMILIES
from postbayes._models.regression.group_sketch import GroupSketch
from postbayes._models.regression.groups import Group
from postbayes._models.regression.linear import DEFAULT_DF, Coefficients, Conjugate, Linear
from postbayes._models.regression.scalars import Flat, InverseGammaVariance, Scalar
from postbayes._models.regression.sketch import Columns, Sketch

WIDTH = 2.5
"""A default prior's scale, in robust sds of the response for one of the predictor."""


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


class Priors:
    """Builds the parts of one regression, and remembers in words which prior each parameter got.

    Attributes:
        scales: The scale of each default prior that has one, by name. A coefficient's is for its standardised column.
    """

    def __init__(self, wanted: Any, design: FittedFormula, family: str, held: Mapping[str, float]) -> None:
        """`held` has scales to use in place of the robust ones."""
        coefficients, others = naming.coefficients(design), list(FAMILIES[family].extras)
        others += [name for term in design.groups for name in [*naming.sds(term), *naming.correlations(term)]]
        self._design, self._held = design, held
        self.scales: dict[str, float] = {}
        self.described: dict[str, str] = {}
        self.improper: list[str] = []
        self._conjugate = wanted if isinstance(wanted, NormalInverseGamma) else None
        self._given: Mapping[str, Any] = {}
        if isinstance(wanted, str):
            self._given = dict.fromkeys([*coefficients, "sigma"], "flat")
        elif isinstance(wanted, Mapping):
            self._given = _by_parameter(wanted, [*coefficients, *others])

    def roles(self) -> Roles | None:
        """The columns' roles. None if the user's prior ties them all, as one on the intercept at 0 does."""
        names, design = naming.coefficients(self._design), self._design
        is_free = np.array([isinstance(self._given.get(name, "flat"), str) for name in names], dtype=bool)
        if self._conjugate is not None or (design.intercept and not is_free[0]):
            return None
        return Roles(is_free, np.isin(names, design.columns))

    def coefficients(self, columns: Columns, sketch: Sketch, outcomes: tuple[int, ...]) -> Coefficients:
        """The coefficients, with a trailing axis of shape `outcomes` if the response is categorical."""
        names, intercept = naming.coefficients(self._design), self._design.intercept
        width = WIDTH * sketch.reach * columns.inflation
        location = np.zeros(len(names))
        location[:intercept] = sketch.level
        start = sketch.coefficients if columns.basis is None else columns.basis @ sketch.coefficients
        start = start / columns.scale
        start[:intercept] -= columns.centre @ start

        is_default, given, bounded = np.zeros(len(names)), {}, {}
        normal = np.zeros((2, len(names)))  # The commonest priors are held as arrays, which is faster.
        for row, name in enumerate(names):
            if self._conjugate is not None:
                self.described[name] = "Normal given sigma (NormalInverseGamma)"
            elif name not in self._given:
                is_default[row] = 1
                width[row] = self._scale(name, width[row])
                self.described[name] = _student(
                    self._design, row, location[row], width[row] / columns.scale[row]
                )
            elif (prior := self._users(name)) is not None:
                if type(prior) is dist.Normal:
                    normal[:, row] = prior.loc, np.asarray(prior.scale) ** -2
                elif _bounds(prior) == (-np.inf, np.inf):
                    given[row] = prior
                else:
                    bounded[row] = _scalar(prior, start[row], sketch.noise / columns.scale[row])

        step = np.full(len(names), sketch.noise)
        arrays = (sketch.coefficients, step, columns.centre, columns.scale, location, width, is_default)
        shaped = [each.reshape(each.shape + (1,) * len(outcomes)) for each in arrays]
        normals = tuple(normal.reshape(2, *shaped[0].shape)) if normal.any() else None
        return Coefficients(*shaped[:4], columns.basis, *shaped[4:], normals, given, bounded)  # pyright: ignore

    def conjugate(self, names: Sequence[str]) -> Conjugate | None:
        """The joint prior on the coefficients, if the user asked for the conjugate one."""
        if self._conjugate is None:
            return None
        mean, cov, size = np.asarray(self._conjugate.mean), np.asarray(self._conjugate.cov), len(names)
        if mean.shape not in [(), (size,)] or cov.shape not in [(), (size,), (size, size)]:
            raise ModelError(
                f"NormalInverseGamma has a mean of shape {mean.shape} and a cov of shape {cov.shape}, but the "
                f"formula has {size} coefficients: {listing(names)}."
            )
        cov = cov if cov.ndim == 2 else cov * np.eye(size)
        if not np.allclose(cov, cov.T, atol=0) or np.linalg.eigvalsh(cov)[0] <= 0:
            raise ModelError("NormalInverseGamma: cov must be symmetric and positive definite.")
        return Conjugate(mean * np.ones(size), np.linalg.inv(np.linalg.cholesky(cov)))  # pyright: ignore

    def extra(self, name: str, sigma: float) -> Scalar:
        """One of the family's own parameters, given the sketch's noise scale.

        The priors on `sigma` and `shape` fall off fast enough, as the noise vanishes, to keep every beta
        and gamma posterior proper.
        """
        if name == "sigma":
            if self._conjugate is not None:
                return self._positive(name, InverseGammaVariance(self._conjugate.a, self._conjugate.b), sigma)
            return self._positive(name, _sigma_prior(self._scale(name, sigma)), sigma)
        default, start = {
            "nu": (dist.Gamma(2.0, 0.1), 5.0),
            "shape": (dist.Exponential(sigma**2 / 10), max(1.0, sigma**-2)),
            "size": (dist.LogNormal(1.5, 1.5), 4.0),
        }[name]
        return self._positive(name, default, start)

    def group(self, term: GroupTerm, rows: GroupRows, sketch: GroupSketch, reach: float) -> Group:
        """One group term."""
        sds = []
        for name, start, scale in zip(naming.sds(term), sketch.sd, sketch.column_scale, strict=True):
            default = dist.HalfNormal(self._scale(name, max(WIDTH * reach / scale, 2 * start)))
            sds.append(self._positive(name, default, start))
        concentration = None
        if names := list(naming.correlations(term)):
            priors = [self._given[name] for name in names if name in self._given]
            if any(not isinstance(each, dist.LKJ | dist.LKJCholesky) for each in priors) or len(priors) > 1:
                raise ModelError(f"Give one LKJ prior, under any one name, for all of {listing(names)}.")
            concentration = (
                float(np.asarray(getattr(priors[0], "base_dist", priors[0]).concentration)) if priors else 1.0
            )
            self.described |= dict.fromkeys(names, f"LKJ({concentration:.4g})")
        quadratic = (sketch.information, sketch.pull, sketch.overlap)
        return Group(rows.codes, rows.z.T, tuple(sds), concentration, *quadratic)  # pyright: ignore

    def chosen_by_user(self, names: Sequence[str]) -> bool:
        """Whether the user replaced the default prior of any of these."""
        return any(name in self._given for name in names)

    def _scale(self, name: str, robust: float) -> float:
        """The scale of this parameter's default prior."""
        scale = float(self._held.get(name, robust))
        if name not in self._given:
            self.scales[name] = scale
        return scale

    def _positive(self, name: str, default: Any, start: float) -> Scalar:
        if name not in self._given:
            self.described[name] = describe(default)
            return _scalar(default, start, start)
        prior = self._users(name) or Flat()
        if _bounds(prior)[0] < 0:
            raise ModelError(
                f'"{name}" is positive, but its prior {self.described[name]} allows negative values. '
                "Use a distribution such as HalfNormal, Gamma or LogNormal."
            )
        return _scalar(prior, start, start)

    def _users(self, name: str) -> Any:
        """The user's prior for this parameter, checked; None if it is flat."""
        prior = self._given[name]
        if isinstance(prior, str) and prior == "flat":
            self.described[name] = "flat"
            self.improper.append(name)
            return None
        if not isinstance(prior, dist.Distribution):
            raise ModelError(
                f'The prior for "{name}" must be a NumPyro distribution or "flat", not {prior!r}.'
            )
        if prior.shape() != () or prior.is_discrete:
            raise ModelError(f'The prior for "{name}" must be a continuous distribution of one number.')
        if isinstance(prior, dist.ImproperUniform) and np.isinf(_bounds(prior)).any():
            self.improper.append(name)
        self.described[name] = describe(prior)
        return jax.tree.map(lambda leaf: np.array(leaf, dtype=float), prior)


def scaled_names(design: FittedFormula, family: str) -> list[str]:
    """The parameters whose default priors have a scale: the coefficients, sigma, and then the group sds."""
    sigma = [name for name in FAMILIES[family].extras if name == "sigma"]
    return [
        *naming.coefficients(design),
        *sigma,
        *(name for term in design.groups for name in naming.sds(term)),
    ]


def rescaled(linear: Linear, design: FittedFormula, scales: Mapping[str, float]) -> Linear:
    """The regression with its default priors at these `Priors.scales`. Its coordinates stay as they are."""
    width = np.array(linear.coefficients.width)
    for row, name in enumerate(naming.coefficients(design)):
        width[row] = scales.get(name, width[row])
    extras = dict(linear.extras)
    if "sigma" in scales:
        extras["sigma"] = replace(extras["sigma"], prior=_sigma_prior(scales["sigma"]))
    groups = []
    for term, group in zip(design.groups, linear.groups, strict=True):
        sds = [
            replace(sd, prior=dist.HalfNormal(scales[name])) if name in scales else sd
            for name, sd in zip(naming.sds(term), group.sds, strict=True)
        ]
        groups.append(replace(group, sds=tuple(sds)))
    coefficients = replace(linear.coefficients, width=width)
    return replace(linear, coefficients=coefficients, extras=extras, groups=tuple(groups))


def described_defaults(linear: Linear, design: FittedFormula, scales: Mapping[str, float]) -> dict[str, str]:
    """In words, the default priors at these `Priors.scales`."""
    location, column_scale = (
        np.ravel(np.asarray(linear.coefficients.location)),
        np.asarray(linear.coefficients.scale),
    )
    words = {
        name: _student(design, row, location[row], scales[name] / column_scale.flat[row])
        for row, name in enumerate(naming.coefficients(design))
        if name in scales
    }
    if "sigma" in scales:
        words["sigma"] = describe(_sigma_prior(scales["sigma"]))
    sds = [name for term in design.groups for name in naming.sds(term) if name in scales]
    return words | {name: describe(dist.HalfNormal(scales[name])) for name in sds}


def _student(design: FittedFormula, row: int, location: float, scale: float) -> str:
    where = " at the predictors' medians" if design.intercept and row == 0 and design.names else ""
    return f"StudentT({DEFAULT_DF}, {location:.4g}, {scale:.4g}){where}"


def _sigma_prior(scale: float) -> InverseGammaVariance:
    return InverseGammaVariance(0.5, scale**2 / 8)


def describe(prior: Any) -> str:
    """`Normal(loc=0, scale=1)`."""
    if isinstance(prior, InverseGammaVariance):
        return f"sigma² ~ InverseGamma({prior.a:.4g}, {prior.b:.4g})"
    values = {name: vars(prior).get(name) for name in prior.arg_constraints}
    shown = [
        f"{name}={float(value):.4g}"
        for name, value in values.items()
        if value is not None and not np.ndim(value)
    ]
    inner = getattr(prior, "base_dist", None)
    if "Truncated" in type(prior).__name__ and inner is not None:
        shown.insert(0, describe(inner))
    return f"{type(prior).__name__}({', '.join(shown)})"


def _by_parameter(wanted: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """Match the user's keys to parameter names, whatever their spacing."""
    spaceless = {name.replace(" ", ""): name for name in names}
    matched = {}
    for key, prior in wanted.items():
        name = key if key in names else spaceless.get(str(key).replace(" ", ""))
        if name is None:
            raise ModelError(
                f'priors names "{key}", which is not a parameter of this model. {suggestion(key, names)}'
            )
        matched[name] = prior
    return matched


def _bounds(prior: Any) -> tuple[float, float]:
    support = prior.support
    if support is constraints.real:
        return -np.inf, np.inf
    return float(getattr(support, "lower_bound", -np.inf)), float(getattr(support, "upper_bound", np.inf))


def _scalar(prior: Any, start: float, size: float) -> Scalar:
    """A bounded parameter that starts at `start`, or just inside its bounds if that lies outside."""
    low, high = _bounds(prior)
    if np.isfinite(low) and np.isfinite(high):
        share = (start - low) / (high - low)
        return Scalar(prior, float(logit(share if 0 < share < 1 else np.clip(share, 0.05, 0.95))))
    inside = start - low if np.isfinite(low) else high - start
    return Scalar(prior, float(np.log(inside if inside > 0 else 0.1 * size)))
