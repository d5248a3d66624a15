"""Predict from a regression's draws, without the rows that it was fitted to."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from jax.scipy.special import logsumexp

from postbayes._data.absorbed.demeaning import Levels
from postbayes._data.formulas import FittedFormula, Matrices
from postbayes._data.rows import TableOrArrays
from postbayes._errors import DataError, ModelError, listing
from postbayes._models.compiled import Blocks, Site
from postbayes._models.distributions import ClosedForms, log_density, register, tails
from postbayes._models.noise import spread
from postbayes._models.prediction import Forecast, RegressionForecaster, SpreadVariables
from postbayes._models.regression.families import FAMILIES, distribution, part_multipliers
from postbayes._models.regression.fitted_effects import FittedEffects
from postbayes._models.regression.group_effects import LinearEffects, TermOnRows
from postbayes._models.regression.linear import MIDDLE_CUTPOINT, coefficient_names, part_names

_STEP = 0.5
_NODES = np.arange(-8, 8, _STEP)
"""The values of a standard Normal effect at which a density is taken. Each draw shifts them by part of a step."""


class _Mixture(dist.Distribution):
    """A weighted sum of a batch of distributions, which gives only its density, its mean and its tail areas."""

    def __init__(self, parts: dist.Distribution, log_weights: Array) -> None:
        self.parts, self.log_weights = parts, log_weights
        super().__init__(validate_args=False)

    @property
    def mean(self) -> Array:
        return jnp.exp(self.log_weights) @ self.parts.mean

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        terms = self.log_weights + log_density(self.parts, jnp.broadcast_to(value, self.log_weights.shape))
        return logsumexp(
            jnp.where(jnp.isnan(terms), -jnp.inf, terms)
        )  # A far effect may leave the link's range.


def _mixture_tails(mixture: _Mixture, y: Array) -> tuple[Array, Array] | None:
    areas = tails(mixture.parts, y)
    if areas is None:
        return None
    weights = jnp.exp(mixture.log_weights - logsumexp(mixture.log_weights))
    return weights @ areas[0], weights @ areas[1]


register([_Mixture], ClosedForms(tails=_mixture_tails))


class _NewRow(eqx.Module):
    """One new row's distribution under one draw. `pool` gives any fixed effects their `FittedEffects.noise`."""

    family: str = eqx.field(static=True)
    link: str = eqx.field(static=True)
    levels: tuple[str, ...] = eqx.field(static=True)
    pool: np.ndarray | None = None

    def __call__(self, draw: Blocks, row: Blocks) -> tuple[Site, ...]:
        eta = row["x"] @ draw["coefficients"] + row["offset"] + row.get("effect", 0.0)
        if "effect_sd" in row:
            # On average over the shifts the trapezoid rule is exact, however narrow the row's own noise.
            nodes = _NODES + _STEP * row["level"]
            parts = self._distribution(eta + row["effect_sd"] * nodes, draw, row)
            log_weights = np.log(_STEP / np.sqrt(2 * np.pi)) - nodes**2 / 2
            return (Site(_Mixture(parts, log_weights), row["y"]),)
        if self.pool is not None:
            noise = jnp.asarray(self.pool)[row["levels"] + draw["position"]]
            eta = eta + draw["noise_factor"] * (row["sds"] @ noise)
        return (Site(self._distribution(eta, draw, row), row["y"]),)

    def _distribution(self, eta: Array, draw: Blocks, row: Blocks) -> dist.Distribution:
        fitted = distribution(self.family, self.link, eta, draw, row["known"])
        return FAMILIES[self.family].predicted(fitted, self.levels)


@dataclass(frozen=True)
class LinearForecaster(RegressionForecaster):
    """The distribution of new rows under a regression's draws, with its fixed `effects` if it has any."""

    effects: FittedEffects | None = field(default=None, kw_only=True)

    def forecast(self, draws: Mapping[str, np.ndarray], new: Any, *, response: bool, seed: int) -> Forecast:
        design, table = self._read_table(new, response)
        index, (built, rows) = table.index, self._build_rows(design, table, response)
        if self.design.intercept:
            rows["x"] = np.column_stack([np.ones(len(index)), built.x])
        values = self._extras(draws) | {"coefficients": np.zeros((_draw_count(draws), 0))}
        names = coefficient_names(self.design, self.family)
        if names:
            # The draws of an ordinal regression's cutpoints hold its intercept already.
            by_name = {MIDDLE_CUTPOINT: np.zeros(_draw_count(draws)), **draws}
            values["coefficients"] = np.stack([by_name[name] for name in names], axis=1)
        effects, warnings = None, ()
        if design.groups:
            terms = self._group_terms(design, built, draws, seed)
            fixed = rows["x"], rows["offset"], values["coefficients"]
            effects = LinearEffects(terms, FAMILIES[self.family], self.link, *fixed, seed)
            warnings = self._group_warnings(design, terms)
        pool = None
        if self.effects is not None:
            count = _draw_count(draws)
            self.design.require_fitted_effects(built, index)
            pool, sds = self.effects.noise(count, seed)
            rows |= self._with_fixed_effects(self.effects, sds, built, rows["offset"])
            values |= {"position": np.arange(count), "noise_factor": self.effects.noise_factors(draws, count)}
        sites = _NewRow(self.family, self.link, tuple(self.levels), pool)
        return Forecast(sites, values, rows, index, index, self.levels, warnings, effects=effects)

    def spread_variables(self, forecast: Forecast, new: Any) -> SpreadVariables:
        names, x = self.design.names, forecast.rows["x"]
        if self.effects is not None:  # The forecast holds the demeaned predictors.
            x = x + self.effects.loadings.T[forecast.rows["levels"]].sum(axis=1)
        variables = spread.design_variables(names, x[:, x.shape[1] - len(names) :], {})
        return variables if forecast.effects is None else {**variables, **forecast.effects.spread_variables()}

    def fitted_spread_variables(
        self, columns: TableOrArrays, y: np.ndarray, present: np.ndarray
    ) -> SpreadVariables:
        built = self.design.build(pd.DataFrame(columns), response=False)
        terms = zip(self.design.groups, built.groups, strict=True)
        return spread.design_variables(
            self.design.names, built.x, {term.factor: rows.codes for term, rows in terms}
        )

    def stored(self) -> dict[str, Any]:
        return {
            "design": self.design.to_json(),
            "family": self.family,
            "link": self.link,
            "levels": self.levels,
            **({} if self.effects is None else {"effects": asdict(self.effects)}),
        }

    def _with_fixed_effects(
        self, effects: FittedEffects, sds: np.ndarray, built: Matrices, offset: np.ndarray
    ) -> Blocks:
        """The entries of `Forecast.rows` that the effects change or add."""
        levels = Levels(built.absorbed, tuple(len(term.levels) for term in self.design.absorbed))
        positions = np.column_stack(levels.by_factor(np.arange(sds.size)))
        return {
            "x": built.x - levels.sum_of(effects.loadings).T,
            "offset": offset + levels.sum_of(effects.at_zero),
            "levels": positions,
            "sds": sds[positions],
        }

    def _read_table(self, new: Any, response: bool) -> tuple[FittedFormula, pd.DataFrame]:
        """The formula as it applies to the new rows, and their table."""
        design = self.design
        if self.groups in ("population", "typical"):
            design = design.without_group_columns(design.columns)
        table = design.read(new, response=response)
        design = design.without_group_columns(set(design.columns) - set(map(str, table.columns)))
        return design if self.groups == "own" else design.without_fitted_groups(), table

    def _group_terms(
        self, design: FittedFormula, built: Matrices, draws: Mapping[str, np.ndarray], seed: int
    ) -> tuple[TermOnRows, ...]:
        """Each group term, with what `groups` and the new rows' columns make of it."""
        terms = []
        for fitted, term, rows in zip(self.design.groups, design.groups, built.groups, strict=True):
            treatment = "none" if self.groups == "typical" else "group"
            if self.groups == "population" or (self.groups == "own" and not rows.are_known):
                treatment = "population"
            if treatment == "population" and self.link == "inverse":
                raise ModelError(
                    f'Under the inverse link the mean over the population of "{term.factor}" does not exist. Give '
                    'each row\'s group, or use groups="new" or "typical".'
                )
            terms.append(TermOnRows(term, rows, len(fitted.levels), treatment, draws, seed))
        return tuple(terms)

    def _group_warnings(self, design: FittedFormula, terms: tuple[TermOnRows, ...]) -> tuple[str, ...]:
        """Sentences on the groups that are new or not given, unless the user asked for such."""
        if self.groups != "own":
            return ()
        warnings = [
            f'"{term.term.factor}" has levels that are new to the fit: {listing(term.rows.new)}. '
            "Their effects are drawn from the population of levels."
            for term in terms
            if term.treatment == "group" and term.rows.new
        ]
        averaged = dict.fromkeys(term.term.factor for term in terms if term.treatment == "population")
        if averaged:
            absent = [name for name in self.design.columns if name not in design.columns]
            warnings.append(
                f"The new rows have no column {listing(absent)}, so the predictions are for the population of "
                f"{listing(averaged)}: they average over its groups."
            )
        return tuple(dict.fromkeys(warnings))

    def _build_rows(
        self, design: FittedFormula, table: pd.DataFrame, response: bool
    ) -> tuple[Matrices, Blocks]:
        """The new rows' matrices, and those as `Forecast.rows`, in which `x` has no intercept."""
        family, label = FAMILIES[self.family], design.response
        built = design.build(table, response=response)
        if family.has_trials and built.known.trials is None:
            raise DataError(f'To predict "{label}", the new rows need the columns that give the trials.')
        family.check_conditions(built.known, table.index, label)
        y = np.zeros(len(table), dtype=int if family.has_levels and not family.is_binary else float)
        if response and built.y is not None:
            y = family.code(built.y, built.known, label, self.levels)
        rows = {
            "x": built.x,
            "y": y,
            "offset": np.zeros(len(table)) if built.offset is None else built.offset,
            "known": built.known.map(np.transpose),
        }
        return built, rows

    def _extras(self, draws: Mapping[str, np.ndarray]) -> Blocks:
        """The draws of the family's own parameters, with ones for any that the loss dropped."""
        ones, values = np.ones(_draw_count(draws)), {}
        for name in FAMILIES[self.family].extras:
            if name in self.design.parts:
                coefficients = [draws.get(column, 0 * ones) for column in part_names(self.design, name)]
                values[part_multipliers(name)] = np.stack(coefficients, axis=1)
            else:
                values[name] = draws.get(name, ones)
        return values


def _draw_count(draws: Mapping[str, np.ndarray]) -> int:
    return len(next(iter(draws.values())))
