"""Predict from a regression's draws, without the rows that it was fitted to."""

import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pandas as pd

from postbayes._data.absorbed.demeaning import Levels
from postbayes._data.formulas import GroupTerm, Matrices
from postbayes._data.rows import TableOrArrays
from postbayes._errors import DataError, listing
from postbayes._models.compiled import Blocks, Site
from postbayes._models.noise import spread
from postbayes._models.prediction import Forecast, RegressionForecaster, SpreadVariables
from postbayes._models.regression.families import FAMILIES, distribution
from postbayes._models.regression.fitted_effects import FittedEffects
from postbayes._models.regression.linear import coefficient_names, correlation_names, effect_names, sd_names


class _NewRow(eqx.Module):
    """One new row's distribution under one draw. `pool` gives any fixed effects their `FittedEffects.noise`."""

    family: str = eqx.field(static=True)
    link: str = eqx.field(static=True)
    pool: np.ndarray | None = None

    def __call__(self, draw: Blocks, row: Blocks) -> tuple[Site, ...]:
        eta = row["x"] @ draw["coefficients"] + row["offset"]
        for effects, (code, z) in zip(draw["effects"], row["groups"], strict=True):
            eta = eta + jnp.sum(z * effects[code])
        if self.pool is not None:
            noise = jnp.asarray(self.pool)[row["levels"] + draw["position"]]
            eta = eta + draw["noise_factor"] * (row["sds"] @ noise)
        return (Site(distribution(self.family, self.link, eta, draw, row["trials"]), row["y"]),)


@dataclass(frozen=True)
class LinearForecaster(RegressionForecaster):
    """The distribution of new rows under a regression's draws, with its fixed `effects` if it has any."""

    effects: FittedEffects | None = field(default=None, kw_only=True)

    def forecast(self, draws: Mapping[str, np.ndarray], new: Any, *, response: bool, seed: int) -> Forecast:
        index, built, rows = self._read_rows(new, response)
        if self.design.intercept:
            rows["x"] = np.column_stack([np.ones(len(index)), built.x])
        values = self._extras(draws) | {"coefficients": np.zeros((_draw_count(draws), 0)), "effects": []}
        names = coefficient_names(self.design, self.family)
        if names:
            values["coefficients"] = np.stack([draws[name] for name in names], axis=1)
        warnings = []
        for term, term_rows in zip(self.design.groups, built.groups, strict=True):
            values["effects"].append(_group_effects(term, term_rows.new, draws, seed))
            if term_rows.new:
                warnings.append(
                    f'"{term.factor}" has levels that are new to the fit: {listing(term_rows.new)}. '
                    "Their effects are drawn from the population of levels."
                )
        pool = None
        if self.effects is not None:
            count = _draw_count(draws)
            self.design.require_fitted_effects(built, index)
            pool, sds = self.effects.noise(count, seed)
            rows |= self._with_fixed_effects(self.effects, sds, built, rows["offset"])
            values |= {"position": np.arange(count), "noise_factor": self.effects.noise_factors(draws, count)}
        sites = _NewRow(self.family, self.link, pool)
        return Forecast(sites, values, rows, index, index, self.levels, tuple(dict.fromkeys(warnings)))

    def spread_variables(self, forecast: Forecast, new: Any) -> SpreadVariables:
        names, x = self.design.names, forecast.rows["x"]
        if self.effects is not None:  # The forecast holds the demeaned predictors.
            x = x + self.effects.loadings.T[forecast.rows["levels"]].sum(axis=1)
        terms = zip(self.design.groups, forecast.rows["groups"], strict=True)
        groups = {term.factor: codes for term, (codes, _) in terms}
        return spread.design_variables(names, x[:, x.shape[1] - len(names) :], groups)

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

    def _read_rows(self, new: Any, response: bool) -> tuple[pd.Index, Matrices, Blocks]:
        """The new rows' labels, their matrices, and those as `Forecast.rows`, in which `x` has no intercept."""
        family, label = FAMILIES[self.family], self.design.response
        table = self.design.read(new, response=response)
        built = self.design.build(table, response=response)
        if family.has_trials:
            if built.trials is None:
                raise DataError(f'To predict "{label}", the new rows need the columns that give the trials.')
            family.check_trials(pd.Series(built.trials, table.index), label)
        y = np.zeros(len(table), dtype=int if family.has_levels and not family.is_binary else float)
        if response and built.y is not None:
            y = family.code(built.y, built.trials, label, self.levels)
        rows = {
            "x": built.x,
            "y": y,
            "offset": np.zeros(len(table)) if built.offset is None else built.offset,
            "trials": built.trials,
            "groups": [(term.codes, term.z) for term in built.groups],
        }
        return table.index, built, rows

    def _extras(self, draws: Mapping[str, np.ndarray]) -> Blocks:
        """The draws of the family's own parameters, with ones for any that the loss dropped."""
        return {name: draws.get(name, np.ones(_draw_count(draws))) for name in FAMILIES[self.family].extras}


def _draw_count(draws: Mapping[str, np.ndarray]) -> int:
    return len(next(iter(draws.values())))


def _group_effects(
    term: GroupTerm, new_levels: tuple[str, ...], draws: Mapping[str, np.ndarray], seed: int
) -> np.ndarray:
    """Effects shaped (draws, levels, columns): the known levels', then one from the population for each new level."""
    known = np.stack([draws[name] for name in effect_names(term)], axis=2)
    if not new_levels:
        return known
    count, _, size = known.shape
    correlation = np.tile(np.eye(size), (count, 1, 1))
    for name, (i, j) in correlation_names(term).items():
        correlation[:, i, j] = correlation[:, j, i] = draws[name]
    sd = np.stack([draws[name] for name in sd_names(term)], axis=1)
    root = sd[:, :, None] * np.linalg.cholesky(correlation + 1e-12 * np.eye(size))
    # Seeded by name, so that a level's prediction does not depend on the rows beside it.
    keys = [zlib.crc32(repr((term.factor, term.names, level)).encode()) for level in new_levels]
    white = [np.random.default_rng([seed, key]).standard_normal((count, size)) for key in keys]
    return np.concatenate([known, np.stack(white, axis=1) @ root.mT], axis=1)
