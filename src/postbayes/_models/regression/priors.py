"""Choose each parameter's prior: the user's if there is one, or else a wide default from robust scales."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints
from scipy.special import logit

from postbayes._errors import ModelError, listing, suggestion
from postbayes._formulas import GroupRows, GroupTerm
from postbayes._models.regression import naming
from postbayes._models.regression.group_sketch import GroupSketch
from postbayes._models.regression.groups import Group
from postbayes._models.regression.linear import DEFAULT_DF, Coefficients, Conjugate
from postbayes._models.regression.scalars import Flat, InverseGammaVariance, Scalar
from postbayes._models.regression.sketch import Columns, Sketch
from postbayes._models.regression.specification import NormalInverseGamma

_WIDTH = 2.5
"""A default prior's scale, in robust sds of the response for one of the predictor."""


class Priors:
    """Builds the parts of one regression, and remembers in words which prior each parameter got."""

    def __init__(self, wanted: Any, coefficients: Sequence[str], others: Sequence[str]) -> None:
        self.described: dict[str, str] = {}
        self.improper: list[str] = []
        self._conjugate = wanted if isinstance(wanted, NormalInverseGamma) else None
        self._given: Mapping[str, Any] = {}
        if isinstance(wanted, str):
            self._given = dict.fromkeys([*coefficients, "sigma"], "flat")
        elif isinstance(wanted, Mapping):
            self._given = _by_parameter(wanted, [*coefficients, *others])

    def coefficients(
        self,
        names: Sequence[str],
        columns: Columns,
        sketch: Sketch,
        intercept: bool,
        outcomes: tuple[int, ...],
    ) -> Coefficients:
        """The coefficients, with a trailing axis of shape `outcomes` if the response is categorical."""
        width = _WIDTH * sketch.reach * columns.inflation
        location = np.zeros(len(names))
        location[:intercept] = sketch.level
        start = sketch.coefficients / columns.scale
        start[:intercept] -= columns.centre @ start

        is_default, given, bounded = np.zeros(len(names)), {}, {}
        normal = np.zeros((2, len(names)))  # The commonest priors are held as arrays, which is faster.
        for row, name in enumerate(names):
            if self._conjugate is not None:
                self.described[name] = "Normal given sigma (NormalInverseGamma)"
            elif name not in self._given:
                is_default[row] = 1
                where = " at the predictors' medians" if intercept and row == 0 and len(names) > 1 else ""
                scale = width[row] / columns.scale[row]
                self.described[name] = f"StudentT({DEFAULT_DF}, {location[row]:.4g}, {scale:.4g}){where}"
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
        return Coefficients(*shaped, normals, given, bounded)  # pyright: ignore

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
            a, b = (self._conjugate.a, self._conjugate.b) if self._conjugate else (0.5, sigma**2 / 8)
            words = f"sigma² ~ InverseGamma({a:.4g}, {b:.4g})"
            return self._positive(name, InverseGammaVariance(a, b), sigma, words)
        default, start = {
            "nu": (dist.Gamma(2.0, 0.1), 5.0),
            "shape": (dist.Exponential(sigma**2 / 10), max(1.0, sigma**-2)),
            "size": (dist.LogNormal(1.5, 1.5), 4.0),
        }[name]
        return self._positive(name, default, start, describe(default))

    def group(self, term: GroupTerm, rows: GroupRows, sketch: GroupSketch, reach: float) -> Group:
        """One group term."""
        sds = []
        for name, start, scale in zip(naming.sds(term), sketch.sd, sketch.column_scale, strict=True):
            default = dist.HalfNormal(float(max(_WIDTH * reach / scale, 2 * start)))
            sds.append(self._positive(name, default, start, describe(default)))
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

    def _positive(self, name: str, default: Any, start: float, words: str) -> Scalar:
        if name not in self._given:
            self.described[name] = words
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


def describe(prior: dist.Distribution) -> str:
    """`Normal(loc=0, scale=1)`."""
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
