"""Bayesian online changepoint detection (Adams and MacKay 2007), over a fixed number of candidate starts.

There are three parts: the models of one segment, the recursion over the candidates, and the plan that turns
the settings of `changepoints` into both. Variables are independent within a segment, and a segment's
parameters have the shape (variables, candidates).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import log_ndtr, logsumexp, ndtri

from postbayes._engines.runtime.compiling import PyTree
from postbayes._errors import ModelError, listing
from postbayes._models.distributions.integrals import SLIGHT_POWER, beta_score
from postbayes._validation import choice, number
from postbayes.streams._loop import AnyArray, Outputs, Scalar, scan_rows
from postbayes.streams._series import as_floats, checked_count, is_usable, robust_sd

Method = Literal["robust", "beta", "score-matching", "standard"]

Settings: TypeAlias = dict[str, Any]
"""The settings that a method takes, as `info` and saved files hold them. None leaves one to the data."""

Parameters: TypeAlias = dict[str, PyTree]
"""The arrays that describe a segment's posterior. Saved files hold them under the same keys."""

UpdateParameters: TypeAlias = Callable[[Array], Parameters]
"""A function that updates the parameters with a row, given the share of the row that counts, from 0 to 1."""

EMPTY_SLOT = -1e300
"""The log probability of a slot that holds no candidate yet."""


# Models of one segment


class SegmentModel(eqx.Module):
    """What the search needs of a model for one segment of a standardised series."""

    def prior(self) -> Parameters:
        """The parameters of a new segment."""
        raise NotImplementedError

    def advance_time(self, parameters: Parameters, gap: Array) -> Parameters:
        """The parameters `gap` steps later."""
        return parameters

    def observe(self, parameters: Parameters, x: Array) -> tuple[Array, UpdateParameters]:
        """The score of x under each candidate's prediction, and the function that updates the parameters with x."""
        raise NotImplementedError


class NormalInverseGamma(SegmentModel):
    """A conjugate model of a level, perhaps a slope, and a variance σ² ~ InverseGamma(`a`, `b`).

    Given σ², (`level`, `slope`) has the covariance σ² [[`p11`, `p12`], [`p12`, `p22`]].

    Attributes:
        power: That of the beta score. With 0, a row's score is its log predictive density.
        c: A row this many predictive scales away has weight 1/2. With infinity, every row has weight 1.
        level_variance: The prior's `p11`.
        adaptive: Whether the prior of the level widens to reach a segment's first value, however far away that
            is, and a surprise widens the noise only if the row before was one too. The parameter `alarm` is
            how surprising the row before was, from 0 to 1.
        slope_variance: The prior's `p22`, or None for a segment with no slope.
    """

    power: float = eqx.field(static=True)
    c: Scalar
    level_variance: Scalar = 1.0
    adaptive: bool = eqx.field(static=True, default=False)
    slope_variance: Scalar | None = None

    @property
    def has_slope(self) -> bool:
        return self.slope_variance is not None

    def prior(self) -> Parameters:
        parameters = {"level": 0.0, "p11": self.level_variance, "a": 1.0, "b": 1.0}
        if self.adaptive:
            parameters["alarm"] = 0.0
        if self.has_slope:
            parameters |= {"slope": 0.0, "p12": 0.0, "p22": self.slope_variance}
        return parameters

    def advance_time(self, parameters: Parameters, gap: Array) -> Parameters:
        if not self.has_slope:
            return parameters
        # The mean becomes F m and the covariance F P Fᵀ, with F = [[1, gap], [0, 1]].
        level = parameters["level"] + gap * parameters["slope"]
        p12 = parameters["p12"] + gap * parameters["p22"]
        p11 = parameters["p11"] + gap * (parameters["p12"] + p12)
        return parameters | {"level": level, "p11": p11, "p12": p12}

    def observe(self, parameters: Parameters, x: Array) -> tuple[Array, UpdateParameters]:
        # The prediction is a Student t with 2a degrees of freedom. With w for those times its squared scale,
        # its density is Γ(a + ½) / (Γ(a) √(π w)) × (1 + e²/w)^−(a + ½).
        a, error = parameters["a"], x - parameters["level"]
        width = 2 * parameters["b"] * (1 + parameters["p11"])
        relative_square = error**2 / width
        gamma_ratio = squared_gamma_ratio(a)
        log_peak = jnp.log(gamma_ratio / (math.pi * width)) / 2
        score = log_peak - (a + 0.5) * jnp.log(1 + relative_square)
        if self.power:
            # A power 1 + β of that density is, up to a constant, another t, with a + β (a + ½) in place of a.
            relative_mass = jnp.sqrt(gamma_ratio / squared_gamma_ratio(a + self.power * (a + 0.5)))
            integral = jnp.exp(self.power * log_peak) * relative_mass
            score = beta_score(self.power, score, integral, slight=self.power < SLIGHT_POWER)

        plausibility = 1 / (1 + 2 * a * relative_square / self.c**2)
        return score, lambda share: self._update(parameters, error, plausibility, share)

    def _update(self, parameters: Parameters, error: Array, plausibility: Array, share: Array) -> Parameters:
        """The conjugate update by a row whose likelihood is raised to a weight."""
        weight, p11 = share * plausibility, parameters["p11"]
        if self.adaptive:
            is_first_row = parameters["a"] == 1
            weight = jnp.where(
                is_first_row, share, weight * jnp.clip(2 * plausibility, parameters["alarm"], 1)
            )
            p11 = jnp.where(is_first_row, jnp.maximum(p11, error**2), p11)
        shrinkage = 1 / (1 + weight * p11)
        error_precision = weight * shrinkage  # 1 / (p11 + 1/weight)
        updated = {
            "level": parameters["level"] + error_precision * p11 * error,
            "p11": shrinkage * p11,
            "a": parameters["a"] + weight / 2,
            "b": parameters["b"] + error_precision * error**2 / 2,
        }
        if self.adaptive:
            updated["alarm"] = jnp.where(share > 0, (1 - plausibility) ** 2, parameters["alarm"])
        if self.has_slope:
            updated["slope"] = parameters["slope"] + error_precision * parameters["p12"] * error
            updated["p12"] = shrinkage * parameters["p12"]
            updated["p22"] = parameters["p22"] - error_precision * parameters["p12"] ** 2
        return updated


def squared_gamma_ratio(x: Array) -> Array:
    """The ratio (Γ(x + ½) / Γ(x))² for x ≥ 1, to ten digits, by Brouncker's continued fraction.

    With n = 4x − 1 it is (n + 1² / (2n + 3² / (2n + 5² / ...))) / 4, which needs no logarithm. The fraction is
    taken at x + 4, where it converges faster, and Γ(x + 1) = x Γ(x) brings it back.
    """
    n = 4 * (x + 4) - 1
    numerator, denominator = 2 * n, 1.0
    for odd in (11, 9, 7, 5, 3):
        numerator, denominator = 2 * n * numerator + odd**2 * denominator, numerator
    shift = math.prod(x + k for k in range(4)) / math.prod(x + k + 0.5 for k in range(4))
    return (n + denominator / numerator) / 4 * shift**2


class ScoreMatchingMean(SegmentModel):
    """Diffusion score matching for the mean of a Normal whose variance is known (Altamirano et al. 2023).

    The posterior of the mean is Normal. Its parameters are its `precision`, and `shift`, the precision times
    its mean. `rate` is the paper's ω.
    """

    rate: Scalar
    variance: Scalar
    prior_variance: Scalar

    def prior(self) -> Parameters:
        return {"precision": 1 / self.prior_variance, "shift": 0.0}

    def observe(self, parameters: Parameters, x: Array) -> tuple[Array, UpdateParameters]:
        precision, shift = parameters["precision"], parameters["shift"]

        def update(share: Array) -> Parameters:
            weight, derivative = _diffusion_weight(x, 2 * self.rate * share)
            return {
                "precision": precision + weight / self.variance**2,
                "shift": shift + weight * x / self.variance**2 - derivative / self.variance,
            }

        return _normal_log_density(x, shift / precision, self.variance + 1 / precision), update


class ScoreMatchingNormal(SegmentModel):
    """Diffusion score matching for a Normal's natural parameters, θ = (mean / variance, 1 / variance).

    The posterior of θ is a Normal cut off at θ₂ = 0. `l11`, `l12` and `l22` are its precision matrix, and `h1`
    and `h2` are that matrix times its mean.
    """

    rate: Scalar
    prior_mean: tuple[float, float] = (0.0, 10.0)
    prior_variance: tuple[float, float] = (100.0, 100.0)

    def prior(self) -> Parameters:
        (m1, m2), (v1, v2) = self.prior_mean, self.prior_variance
        return {"l11": 1 / v1, "l12": 0.0, "l22": 1 / v2, "h1": m1 / v1, "h2": m2 / v2}

    def observe(self, parameters: Parameters, x: Array) -> tuple[Array, UpdateParameters]:
        l11, l12, l22, h1, h2 = (parameters[name] for name in ("l11", "l12", "l22", "h1", "h2"))

        # θ₂ is integrated out by Gauss-Legendre quadrature over the quantiles of its truncated Normal marginal.
        variance = 1 / (l22 - l12**2 / l11)
        mean, sd = variance * (h2 - l12 * h1 / l11), jnp.sqrt(variance)
        nodes, node_weights = np.polynomial.legendre.leggauss(32)
        tail_probabilities = nodes[:, None, None] / 2 + 0.5
        log_node_weights = np.log(node_weights[:, None, None] / 2)
        z = jnp.maximum(mean / sd, -30)
        theta2 = sd * (z - ndtri(tail_probabilities * jnp.exp(log_ndtr(z))))

        # Given θ₂, θ₁ ~ N((h1 − l12 θ₂) / l11, 1 / l11) and x ~ N(θ₁ / θ₂, 1 / θ₂), so x is Normal.
        x_mean = (h1 - l12 * theta2) / (l11 * theta2)
        x_variance = (1 + 1 / (l11 * theta2)) / theta2
        score = logsumexp(_normal_log_density(x, x_mean, x_variance) + log_node_weights, axis=0)

        def update(share: Array) -> Parameters:
            weight, derivative = _diffusion_weight(x, 2 * self.rate * share)
            return {
                "l11": l11 + weight,
                "l12": l12 - weight * x,
                "l22": l22 + weight * x**2,
                "h1": h1 - derivative,
                "h2": h2 + weight + x * derivative,
            }

        return score, update


def _diffusion_weight(x: Array, factor: Scalar) -> tuple[Array, Array]:
    """The weight 1 / (1 + x²) and its derivative, both times a factor."""
    weight = 1 / (1 + x**2)
    return weight * factor, x * (-2 * factor) * weight**2


def _normal_log_density(x: Array, mean: Array, variance: Array) -> Array:
    return -(jnp.log(2 * math.pi * variance) + (x - mean) ** 2 / variance) / 2


# The recursion


class Candidates(NamedTuple):
    """Where the current segment may have begun. The arrays have one entry for each slot.

    Attributes:
        start: The position of the candidate's first row. An empty slot has a negative one.
        log_probability: The candidate's log posterior probability.
        path_score: The score of the best segmentation that ends with this candidate, less the best score of all.
        burst_probability: The probability, given this start, that the last row was part of a burst.
        parameters: Those of the candidate's segment.
        rows: The number of rows so far, which is also the start of the newest candidate.
    """

    start: AnyArray
    log_probability: AnyArray
    path_score: AnyArray
    burst_probability: AnyArray
    parameters: Parameters
    rows: np.integer | AnyArray


class Search(eqx.Module):
    """The step of Adams and MacKay's recursion, which also keeps the best path, as Viterbi's does.

    Attributes:
        segment: The model of one segment.
        hazard: The prior probability of a change at each row, and also that of the start of a burst of outliers.
        burst_persistence: The probability that a burst goes on for another row, or None for no bursts.
        rate: The factor on every score.
    """

    segment: SegmentModel
    hazard: Scalar
    burst_persistence: Scalar | None
    rate: Scalar

    def initial_state(self, slots: int, variables: int) -> Candidates:
        """The state before any row, in which the only candidate starts at position 0."""
        only_first = np.where(np.arange(slots) == 0, 0, EMPTY_SLOT)
        parameters = {
            name: np.full((variables, slots), value) for name, value in self.segment.prior().items()
        }
        return Candidates(-np.arange(slots), only_first, only_first, np.zeros(slots), parameters, np.int64(0))

    def run(self, z: np.ndarray, gaps: np.ndarray, slots: int) -> tuple[Candidates, Outputs]:
        """Search a whole standardised series, (rows, variables)."""
        variables = z.shape[1]
        state, cost = self.initial_state(slots, variables), 8 * slots * variables
        return scan_rows(self, state, (z, gaps), cost=cost, is_fusible=True, label="Looking for changes")

    def __call__(self, state: Candidates, row: tuple[Array, Array]) -> tuple[Candidates, dict[str, Array]]:
        """Take a row and its gap. The outputs are the best `start`, and the row's `score` over all candidates."""
        x, gap = row
        observed = jnp.isfinite(x)[:, None]
        parameters = self.segment.advance_time(state.parameters, gap)
        scores, update = self.segment.observe(parameters, jnp.where(observed, x[:, None], 0))
        score, burst_probability = self._allow_for_bursts(state, jnp.where(observed, scores, 0).sum(axis=0))
        parameters = update(observed * (1 - burst_probability))

        path_score = self.rate * score + state.path_score
        log_joint = self.rate * score + state.log_probability
        best = jnp.argmax(jnp.asarray(path_score))
        largest = jnp.max(log_joint)
        log_joint -= largest
        log_total = jnp.log(jnp.exp(log_joint).sum())

        # A new candidate takes the slot of the least likely one. The probabilities are scaled to sum to 1 again.
        weakest = jnp.argmin(log_joint)
        is_new = jnp.arange(len(log_joint)) == weakest
        log_change, log_no_change = jnp.log(self.hazard), jnp.log1p(-self.hazard)
        log_probability = log_joint - log_total + log_no_change
        log_remaining = jnp.log1p(-jnp.exp(log_joint[weakest] - log_total + log_no_change))
        prior = self.segment.prior()
        next_state = Candidates(
            start=jnp.where(is_new, state.rows + 1, state.start),
            log_probability=jnp.where(is_new, log_change, log_probability) - log_remaining,
            path_score=jnp.where(is_new, log_change, path_score - path_score[best] + log_no_change),
            burst_probability=jnp.where(is_new, 0, burst_probability),
            parameters={name: jnp.where(is_new, prior[name], value) for name, value in parameters.items()},
            rows=state.rows + 1,
        )
        return next_state, {"start": jnp.asarray(state.start)[best], "score": largest + log_total}

    def _allow_for_bursts(self, state: Candidates, score: Array) -> tuple[Array, Array]:
        """Each candidate's score if the row may be part of a burst, and the probability that the row is.

        A row in a burst is scored as if it began a segment, s₀, and teaches its own segment nothing. With π for
        the prior probability of a burst, the score s becomes log(π exp(s₀) + (1 − π) exp(s)).
        """
        if self.burst_persistence is None:
            return score, jnp.asarray(state.burst_probability)
        burst_score = jnp.where(state.start == state.rows, score, 0).sum()
        prior = jnp.asarray(self.hazard + state.burst_probability * (self.burst_persistence - self.hazard))
        # The clip prevents overflow, and is made up for below.
        log_ratio = jnp.clip(score - burst_score, -600, 600)
        mixture = prior + (1 - prior) * jnp.exp(log_ratio)
        return jnp.maximum(burst_score, score - 600) + jnp.log(mixture), prior / mixture


def backtrack(best_starts: np.ndarray, end: int) -> list[int]:
    """The changes in the best segmentation of the first `end` rows, given the best start after each row."""
    changes = []
    while end > 0:
        end = int(best_starts[end - 1])
        if end > 0:
            changes.append(end)
    return changes[::-1]


# From the user's settings to a search

_DEFAULTS: dict[str, Settings] = {
    "robust": {"trend": None, "burst": 10.0, "rate": None, "power": 0.2, "c": 4.0},
    "beta": {"rate": 1.0, "power": 0.2, "c": 4.0},
    "score-matching": {"rate": None, "noise": None},
    "standard": {"rate": 1.0},
}
_SCORE_MATCHING_RATE = 4.2e-4  # The default ω where the noise is not known.


def checked_settings(method: Any, hazard: Any, candidates: Any, options: dict[str, Any]) -> Settings:
    """Check the user's settings for a method, and fill in its defaults. An option of None was not given."""
    settings = dict(_DEFAULTS[choice("method", method, _DEFAULTS)])
    for name, value in options.items():
        if value is None:
            continue
        if name not in settings:
            methods = [other for other, defaults in _DEFAULTS.items() if name in defaults]
            raise ModelError(f'{name} does not apply to the method "{method}", only to {listing(methods)}.')
        settings[name] = _checked_option(name, value)
    return {
        "method": method,
        "hazard": number("", "hazard", hazard, 0, 1),
        "candidates": checked_count("candidates", candidates, 2),
        **settings,
    }


def _checked_option(name: str, value: Any) -> float | bool:
    if name == "trend":
        if not isinstance(value, bool | np.bool_):
            raise ModelError(f"trend must be True, False or None, not {value!r}.")
        return bool(value)
    if name == "burst":
        return 0.0 if np.array_equal(value, 0) else number("", "burst, unless it is 0,", value, 1)
    return number("", name, value, 0, 2 if name == "power" else math.inf)


@dataclass(frozen=True)
class SearchPlan:
    """All that a search needs besides the rows.

    Attributes:
        settings: Those of the method.
        centre: What is subtracted from each variable.
        scale: What each variable is then divided by.
        level_sd: For each standardised variable, the spread of the levels of its segments.
    """

    settings: Settings
    centre: np.ndarray
    scale: np.ndarray
    level_sd: np.ndarray

    @classmethod
    def of(cls, settings: Settings, values: np.ndarray, centre: Any, scale: Any) -> "SearchPlan":
        """The plan that standardises each variable as the method expects, unless the user says how."""
        columns = [column[is_usable(column)] for column in values.T]
        if settings["method"] in ("robust", "beta"):
            centres = np.array([np.median(column) for column in columns])
            sds = np.array([robust_sd(column) for column in columns])
        else:
            centres = np.array([column.mean() for column in columns])
            sds = np.array([column.std() for column in columns])
        scales = sds
        if settings["method"] == "robust":
            noise = [robust_sd(np.diff(column)) / np.sqrt(2) for column in columns]
            scales = np.maximum(noise, 1e-6 * sds)  # With less noise than that, rounding would matter.
        scales = np.where(scales > 0, scales, 1)

        if centre is not None:
            centres = _per_variable("centre", centre, len(columns))
        if scale is not None:
            scales = _per_variable("scale", scale, len(columns))
        if not (scales > 0).all():
            raise ModelError(f"scale must be above 0, not {scale!r}.")
        return cls(settings, centres, scales, np.clip(sds / scales, 1, 1e6))

    def standardise(self, values: np.ndarray) -> np.ndarray:
        """Centre and scale the values. The missing become NaN, and the absurd are pulled in short of overflow."""
        with np.errstate(over="ignore"):
            z = np.clip((values - self.centre) / self.scale, -1e50, 1e50)
        return np.where(np.isfinite(values), z, np.nan)

    def search(self) -> Search:
        """The recursion that the settings describe."""
        settings = self.settings
        method, hazard, rate = settings["method"], settings["hazard"], settings["rate"]
        if method == "standard":
            return Search(NormalInverseGamma(power=0.0, c=math.inf), hazard, None, rate)
        if method == "beta":
            return Search(NormalInverseGamma(settings["power"], settings["c"]), hazard, None, rate)
        if method == "score-matching":  # Its rate tempers the update within a segment, and not the scores.
            return Search(self._score_matching_segment(), hazard, None, 1.0)
        burst_persistence = 1 - 1 / settings["burst"] if settings["burst"] else None
        return Search(self._robust_segment(), hazard, burst_persistence, rate)

    def changes_to_report(self, changes: list[int]) -> list[int]:
        """The changes, without one in the first rows: what precedes that is a burst, with nothing to return to."""
        if self.settings.get("burst"):
            return [position for position in changes if position > 2]
        return list(changes)

    def _score_matching_segment(self) -> SegmentModel:
        rate, noise = self.settings["rate"], self.settings["noise"]
        if noise is None:
            return ScoreMatchingNormal(rate or _SCORE_MATCHING_RATE)
        variance = (noise / self.scale[:, None]) ** 2
        return ScoreMatchingMean(rate or variance / 2, variance, prior_variance=1.0)

    def _robust_segment(self) -> SegmentModel:
        settings = self.settings
        level_variance = self.level_sd[:, None] ** 2
        slope_variance = None
        if settings["trend"]:
            # Over its expected length, 1 / hazard, a segment can rise by three times the spread of the levels.
            slope_variance = level_variance * (3 * settings["hazard"]) ** 2
        return NormalInverseGamma(
            settings["power"], settings["c"], level_variance, adaptive=True, slope_variance=slope_variance
        )


def _per_variable(name: str, value: Any, variables: int) -> np.ndarray:
    """A setting that is one number for all the variables or one for each, as one for each."""
    array = as_floats(value, name, ModelError)
    if array.shape not in ((), (variables,)) or not np.isfinite(array).all():
        raise ModelError(f"{name} must be a number, or one for each variable, not {value!r}.")
    return array * np.ones(variables)
