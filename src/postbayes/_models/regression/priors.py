"""Choose each parameter's prior: the user's if there is one, or else a default from robust scales."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist
from numpy.typing import ArrayLike
from numpyro.distributions.transforms import biject_to
from scipy.special import logit

from postbayes._data.formulas import FittedFormula, GroupRows, GroupTerm
from postbayes._errors import ModelError, listing, suggestion
from postbayes._models.compiled import Blocks
from postbayes._models.regression.cutpoints import Offsets
from postbayes._models.regression.design_matrix import Columns, Roles
from postbayes._models.regression.families import FAMILIES
from postbayes._models.regression.families.base import Prior
from postbayes._models.regression.families.normal import InverseGammaVariance, sigma_prior
from postbayes._models.regression.far_slopes import uncentred_quadratic
from postbayes._models.regression.linear import (
    DEFAULT_DF,
    MIDDLE_CUTPOINT,
    Coefficients,
    Conjugate,
    Constrained,
    Group,
    coefficient_names,
    correlation_names,
    part_names,
    sd_names,
)
from postbayes._models.regression.rough_fit import RoughFit, RoughGroup

WIDTH = 2.5
"""A default prior's scale, in robust sds of the response for one of the predictor."""

_PART_WIDTH = 5.0
"""The same in a formula for another parameter, on the scale of its log or its log odds."""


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


StatedPriors = Mapping[str, Any] | Literal["flat"] | NormalInverseGamma | None
"""What a user may give as a regression's `priors`."""


class _Defaults(NamedTuple):
    """Where some coefficients start and how they move, and their default priors. `Coefficients` explains each."""

    origin: np.ndarray
    step: float
    location: np.ndarray
    width: np.ndarray


class Priors:
    """Builds the parts of one regression, and remembers in words which prior each parameter got.

    Attributes:
        scales: The scale of each default prior that has one, by name. A coefficient's is for its standardised column.
        described: Each parameter's prior in words.
        improper: The parameters whose priors have no finite mass.
        notes: What else the user should know of the priors.
    """

    def __init__(
        self,
        wanted: StatedPriors,
        design: FittedFormula,
        family: str,
        held_scales: Mapping[str, float],
    ) -> None:
        """Match the user's `wanted` priors to parameters. `held_scales` take the place of the robust scales."""
        self.scales: dict[str, float] = {}
        self.described: dict[str, str] = {}
        self.improper: list[str] = []
        self.notes: list[str] = []
        self._design, self._family, self._held_scales = design, FAMILIES[family], held_scales
        self._names = coefficient_names(design, family)
        self._extras = [name for name in self._family.extras if name not in design.parts]
        in_parts = [name for parameter in design.parts for name in part_names(design, parameter)]
        self._conjugate = wanted if isinstance(wanted, NormalInverseGamma) else None
        self._given: Mapping[str, Any] = {}
        if isinstance(wanted, str):
            self._given = dict.fromkeys([*self._names, "sigma", *in_parts], "flat")
        elif isinstance(wanted, Mapping):
            of_groups = [
                name for term in design.groups for name in [*sd_names(term), *correlation_names(term)]
            ]
            hidden = {MIDDLE_CUTPOINT, *design.smooth_coefficients}
            shown = [name for name in self._names if name not in hidden]
            self._given = _match_names(wanted, [*shown, *self._extras, *in_parts, *of_groups])
            # That prior covers the middle one too.
            if "cutpoints" in self._given and self._family.is_ordinal:
                self._given = {**self._given, MIDDLE_CUTPOINT: "flat"}

    @property
    def has_default_extras(self) -> bool:
        """Whether the family's own parameters have default priors and no formulas. Probabilities do not count."""
        changed = {*self._design.parts, *(name for name in self._extras if name in self._given)}
        return changed <= set(self._family.probabilities)

    def roles(self) -> Roles | None:
        """The columns' roles. None if the user's prior ties them all, as one on the intercept at 0 does."""
        is_free = np.array(
            [isinstance(self._given.get(name, "flat"), str) for name in self._names], dtype=bool
        )
        if self._conjugate is not None or (self._design.intercept and not is_free[0]):
            return None
        return Roles(is_free, np.isin(self._names, self._design.columns))

    def coefficients(self, columns: Columns, rough: RoughFit) -> Coefficients:
        """The coefficients. For a multinomial response their arrays get a last axis, along which they broadcast."""
        location, width = np.zeros(len(self._names)), WIDTH * rough.reach * columns.inflation
        location[: self._design.intercept] = rough.level
        for row, name in enumerate(self._names):
            if self._conjugate is None and name not in self._given:
                width[row] = self._default_scale(name, width[row])
        defaults = _Defaults(rough.coefficients, rough.noise, location, width)
        return self._coefficients(self._names, self._design.intercept, columns, defaults)

    def part(self, parameter: str, columns: Columns, sigma: float, levels: tuple[str, ...]) -> Coefficients:
        """The coefficients in a parameter's formula. They start where it is the same in every row."""
        names, intercept = part_names(self._design, parameter), self._design.part_has_intercept(parameter)
        level = self._family.part_link(parameter).predictor(
            float(self._family.defaults(sigma, levels)[parameter].start)
        )
        origin = level * np.eye(len(names))[0]
        if not intercept:
            origin = np.linalg.lstsq(columns.x, np.full(len(columns.x), level))[0]
        defaults = _Defaults(origin, 1.0, origin, _PART_WIDTH * columns.inflation)
        return self._coefficients(names, intercept, columns, defaults)

    def _coefficients(
        self, names: list[str], intercept: bool, columns: Columns, defaults: _Defaults
    ) -> Coefficients:
        size, (origin, step, location, width) = len(names), defaults
        start = (origin if columns.basis is None else columns.basis @ origin) / columns.scale
        if intercept:
            start[0] -= columns.centre @ start

        is_default, unbounded, bounded = np.zeros(size), {}, {}
        normal = np.zeros((2, size))  # The commonest priors are held as arrays, which is faster.
        for row, name in enumerate(names):
            if self._conjugate is not None:
                self.described[name] = "Normal given sigma (NormalInverseGamma)"
                continue
            if name not in self._given:
                is_default[row] = 1
                is_centred = intercept and row == 0 and size > 1
                self.described[name] = describe_default(
                    location[row], width[row] / columns.scale[row], is_centred
                )
                continue
            prior = self._users_prior(name)
            if prior is None:
                continue
            if type(prior) is dist.Normal:
                normal[:, row] = prior.loc, np.asarray(prior.scale) ** -2
            elif _bounds(prior) == (-np.inf, np.inf):
                unbounded[row] = prior
            else:
                bounded[row] = _constrain(prior, start[row], step / columns.scale[row])

        shape = (size, 1) if self._family.is_multinomial else (size,)
        by_row = {
            "origin": origin,
            "step": np.full(size, step),
            "centre": columns.centre,
            "scale": columns.scale,
            "location": location,
            "width": width,
            "is_default": is_default,
        }
        arrays: Blocks = {name: array.reshape(shape) for name, array in by_row.items()}
        arrays |= {
            "basis": columns.basis,
            "normal": tuple(normal.reshape(2, *shape)) if normal.any() else None,
        }
        return Coefficients(**arrays, unbounded=unbounded, bounded=bounded)

    def conjugate(self) -> Conjugate | None:
        """The joint prior on the coefficients, if the user asked for the conjugate one."""
        if self._conjugate is None:
            return None
        mean, cov, size = np.asarray(self._conjugate.mean), np.asarray(self._conjugate.cov), len(self._names)
        if mean.shape not in [(), (size,)] or cov.shape not in [(), (size,), (size, size)]:
            raise ModelError(
                f"NormalInverseGamma has a mean of shape {mean.shape} and a cov of shape {cov.shape}, but the "
                f"formula has {size} coefficients: {listing(self._names)}."
            )
        cov = cov if cov.ndim == 2 else cov * np.eye(size)
        if not np.allclose(cov, cov.T, atol=0) or np.linalg.eigvalsh(cov)[0] <= 0:
            raise ModelError("NormalInverseGamma: cov must be symmetric and positive definite.")
        arrays: Blocks = {"mean": mean * np.ones(size), "whiten": np.linalg.inv(np.linalg.cholesky(cov))}
        return Conjugate(**arrays)

    def extras(self, rough: RoughFit, levels: tuple[str, ...]) -> dict[str, Constrained]:
        """The family's own parameters, given the response's levels."""
        sigma = rough.sigma
        extras, defaults = {}, self._family.defaults(sigma, levels)
        if rough.offsets is not None:
            return {"cutpoints": self._cutpoints(rough.offsets, defaults["cutpoints"].prior)}
        for name in self._extras:
            prior, start, _ = defaults[name]
            if name == "sigma" and self._conjugate is not None:
                prior = InverseGammaVariance(self._conjugate.a, self._conjugate.b)
            elif name == "sigma":
                prior = default_sigma_prior(self._design, self._default_scale(name, sigma))
            extras[name] = self._parameter(name, prior, start)
        return extras

    def _cutpoints(self, start: np.ndarray, log_gap: Prior) -> Offsets:
        """An ordinal response's cutpoints. The user's prior is for each or for all, and is held to their order."""
        name = "cutpoints"
        if name not in self._given:
            if start.size > 1:
                self.described[name] = f"the log of each gap between them {describe(log_gap)}"
            return Offsets.starting_at(start, log_gap, is_default=True)
        del self.described[MIDDLE_CUTPOINT]
        self.improper.remove(MIDDLE_CUTPOINT)
        is_for_each = getattr(self._given[name], "shape", tuple)() == ()
        stated = self._users_prior(name, () if is_for_each else start.shape)
        if stated is None:
            stated = dist.ImproperUniform(dist.constraints.real, (), (), validate_args=False)
        if _bounds(stated) != (-np.inf, np.inf):
            raise ModelError(f'The prior for "{name}" must allow any real number, as Normal and StudentT do.')
        return Offsets.starting_at(start, stated, is_default=False)

    def group(
        self, term: GroupTerm, rows: GroupRows, rough: RoughGroup, centre: np.ndarray, reach: float
    ) -> Group:
        """One group term, whose rough fit was to its columns less their `centre`."""
        arrays: Blocks = {"codes": rows.codes, "z": rows.z.T, **uncentred_quadratic(rough, centre)}
        starts, widths = np.array(rough.sd), np.maximum(WIDTH * reach / rough.column_scale, 2 * rough.sd)
        if any(name in self._given for name in [*sd_names(term), *correlation_names(term)]):
            # The user's priors are for the effects at 0, where the intercepts spread with the slopes.
            starts[0], widths[0] = (
                np.hypot(own[0], np.linalg.norm(centre * own)) for own in (starts, widths)
            )
        elif centre.any():
            arrays["centre"] = centre
            places = [
                f"{name} = {value:.6g}" for name, value in zip(term.names, centre, strict=True) if value
            ]
            self.notes.append(
                f'The default priors on the sds and correlations of "{term.factor}" are for its effects at '
                f"{' and '.join(places)}, since 0 lies far from the rows."
            )
        sds = [
            self._parameter(name, dist.HalfNormal(self._default_scale(name, width)), start)
            for name, start, width in zip(sd_names(term), starts, widths, strict=True)
        ]
        return Group(**arrays, sds=tuple(sds), concentration=self._lkj_concentration(term))

    def _lkj_concentration(self, term: GroupTerm) -> float | None:
        names = list(correlation_names(term))
        if not names:
            return None
        given = [self._given[name] for name in names if name in self._given]
        if len(given) > 1 or not all(isinstance(prior, dist.LKJ | dist.LKJCholesky) for prior in given):
            raise ModelError(f"Give one LKJ prior, under any one name, for all of {listing(names)}.")
        concentration = 1.0
        if given:
            concentration = float(np.asarray(getattr(given[0], "base_dist", given[0]).concentration))
        self.described |= dict.fromkeys(names, f"LKJ({concentration:.4g})")
        return concentration

    def _default_scale(self, name: str, robust_scale: float) -> float:
        """The scale of this parameter's default prior, which is remembered if that prior is used."""
        scale = float(self._held_scales.get(name, robust_scale))
        if name not in self._given:
            self.scales[name] = scale
        return scale

    def _parameter(self, name: str, default: Prior, start: float | np.ndarray) -> Constrained:
        """A parameter other than a coefficient. The user's prior must keep within the support of the default."""
        if name not in self._given:
            self.described[name] = describe(default)
            return _constrain(default, start, start)
        prior = self._users_prior(name, np.shape(start))
        if prior is None:
            prior = dist.ImproperUniform(_support(default), (), np.shape(start), validate_args=False)
        (lowest, highest), (low, high) = _bounds(default), _bounds(prior)
        if low < lowest == 0:
            raise ModelError(
                f'"{name}" is positive, but its prior {self.described[name]} allows negative values. '
                "Use a distribution such as HalfNormal, Gamma or LogNormal."
            )
        if low < lowest or high > highest or (np.ndim(start) and _support(prior) != _support(default)):
            raise ModelError(
                f'The prior for "{name}" must lie within {default.support}, as its default does.'
            )
        return _constrain(prior, start, start)

    def _users_prior(self, name: str, shape: tuple[int, ...] = ()) -> dist.Distribution | None:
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
        if prior.shape() != shape or prior.is_discrete:
            what = f"shape {shape}" if shape else "one number"
            raise ModelError(f'The prior for "{name}" must be a continuous distribution of {what}.')
        if isinstance(prior, dist.ImproperUniform) and np.isinf(_bounds(prior)).any():
            self.improper.append(name)
        self.described[name] = describe(prior)
        return jax.tree.map(lambda leaf: np.array(leaf, dtype=float), prior)


def default_sigma_prior(design: FittedFormula, scale: float) -> Prior:
    """Beside known standard errors, sigma is the sd of the true values. That may be 0, and has a group sd's prior."""
    if design.parsed.left.errors is not None:
        return dist.HalfNormal(WIDTH * scale)
    return sigma_prior(scale)


def describe_default(location: float, scale: float, is_centred: bool) -> str:
    """In words, a coefficient's default prior. That of an intercept beside predictors `is_centred`."""
    where = " at the predictors' medians" if is_centred else ""
    return f"StudentT({DEFAULT_DF}, {location:.4g}, {scale:.4g}){where}"


def describe(prior: Prior) -> str:
    """A prior in words, such as `Normal(loc=0, scale=1)`."""
    if isinstance(prior, InverseGammaVariance):
        return f"sigma² ~ InverseGamma({prior.a:.4g}, {prior.b:.4g})"
    words = []
    base = getattr(prior, "base_dist", None)
    if "Truncated" in type(prior).__name__ and base is not None:
        words.append(describe(base))
    for name in getattr(prior, "arg_constraints", ()):
        value = vars(prior).get(name)
        if value is not None and not np.ndim(value):
            words.append(f"{name}={float(value):.4g}")
    return f"{type(prior).__name__}({', '.join(words)})"


def _match_names(wanted: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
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


def _support(prior: Prior) -> dist.constraints.Constraint:
    """The prior's support, without the wrapper in which `ImproperUniform` keeps its own."""
    return getattr(prior.support, "base_constraint", prior.support)


def _bounds(prior: Prior) -> tuple[float, float]:
    support = _support(prior)
    return float(getattr(support, "lower_bound", -np.inf)), float(getattr(support, "upper_bound", np.inf))


def _constrain(prior: Prior, start: float | np.ndarray, typical_size: float | np.ndarray) -> Constrained:
    """A parameter that starts at `start` or, if that is a number outside its bounds, just inside them."""
    low, high = _bounds(prior)
    if np.ndim(start) or (low, high) == (-np.inf, np.inf):
        return Constrained(prior, np.asarray(biject_to(prior.support).inv(start)))
    if np.isfinite(low) and np.isfinite(high):
        share = (start - low) / (high - low)
        return Constrained(prior, float(logit(share if 0 < share < 1 else np.clip(share, 0.05, 0.95))))
    distance = start - low if np.isfinite(low) else high - start
    return Constrained(prior, float(np.log(distance if distance > 0 else 0.1 * typical_size)))
