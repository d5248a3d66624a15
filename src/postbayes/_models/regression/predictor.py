"""Predict from a regression's draws, without the rows that it was fitted to."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pandas as pd

from postbayes._data.formulas import GroupTerm
from postbayes._data.rows import TableOrArrays
from postbayes._errors import DataError, listing
from postbayes._models.compiled import Site
from postbayes._models.noise import spread
from postbayes._models.prediction import Forecast, RegressionForecaster, SpreadVariables
from postbayes._models.regression import families, naming, responses


class _Row(eqx.Module):
    """One new row's distribution under one draw."""

    family: str = eqx.field(static=True)
    link: str = eqx.field(static=True)

    def __call__(self, draw: dict[str, Any], row: dict[str, Any]) -> tuple[Site, ...]:
        eta = row["x"] @ draw["coefficients"] + row["offset"]
        for effects, (code, z) in zip(draw["effects"], row["groups"], strict=True):
            eta = eta + jnp.sum(z * effects[code])
        return (Site(families.distribution(self.family, self.link, eta, draw, row["trials"]), row["y"]),)


@dataclass(frozen=True)
class LinearForecaster(RegressionForecaster):
    """The distribution of new rows under a regression's draws."""

    def spread_variables(self, forecast: Forecast, new: Any) -> SpreadVariables:
        names, x = self.design.names, forecast.rows["x"]
        terms = zip(self.design.groups, forecast.rows["groups"], strict=True)
        groups = {term.factor: codes for term, (codes, _) in terms}
        return spread.design_variables(names, x[:, x.shape[1] - len(names) :], groups)

    def fitted_spread_variables(
        self, columns: TableOrArrays, y: np.ndarray, present: np.ndarray
    ) -> SpreadVariables:
        built = self.design.build(pd.DataFrame(columns), response=False)
        groups = {
            term.factor: rows.codes for term, rows in zip(self.design.groups, built.groups, strict=True)
        }
        return spread.design_variables(self.design.names, built.x, groups)

    def stored(self) -> dict[str, Any]:
        return {
            "design": self.design.to_json(),
            "family": self.family,
            "link": self.link,
            "levels": self.levels,
        }

    def forecast(self, draws: Mapping[str, np.ndarray], new: Any, *, response: bool, seed: int) -> Forecast:
        design, kind = self.design, families.FAMILIES[self.family]
        table = design.read(new, response=response)
        built = design.build(table, response=response)
        count, samples = len(table), len(next(iter(draws.values())))
        if kind.response == "successes":
            if built.trials is None:
                raise DataError(
                    f'To predict "{design.response}", the new rows need the columns that give the trials.'
                )
            responses.check_trials(built.trials, table.index, design.response)
        y = np.zeros(count, dtype=int if kind.response == "category" else float)
        if built.y is not None and response:
            y = responses.code(built.y, built.trials, self.family, design.response, self.levels)

        rows = {
            "x": np.column_stack([np.ones((count, int(design.intercept))), built.x]),
            "y": y,
            "offset": np.zeros(count) if built.offset is None else built.offset,
            "trials": built.trials,
            "groups": [(each.codes, each.z) for each in built.groups],
        }
        terms = list(zip(design.groups, built.groups, strict=True))
        names = naming.coefficients(design)
        values = {name: draws.get(name, np.ones(samples)) for name in kind.extras} | {
            "coefficients": np.stack([draws[name] for name in names], axis=1)
            if names
            else np.zeros((samples, 0)),
            "effects": [_effects(term, each.new, draws, seed) for term, each in terms],
        }
        unseen = {term.factor: each.new for term, each in terms if each.new}
        doubts = tuple(
            f'"{factor}" has levels that are new to the fit: {listing(levels)}. '
            "Their effects are drawn from the population of levels."
            for factor, levels in unseen.items()
        )
        return Forecast(
            _Row(self.family, self.link), values, rows, table.index, table.index, self.levels, doubts
        )


def _effects(term: GroupTerm, new: tuple[str, ...], draws: Mapping[str, np.ndarray], seed: int) -> np.ndarray:
    """The effects of the known levels, then one draw from the population for each new level and each draw."""
    known = np.stack([draws[name] for name in naming.effects(term)], axis=2)
    if not new:
        return known
    samples, _, size = known.shape
    correlation = np.tile(np.eye(size), (samples, 1, 1))
    for name, (i, j) in naming.correlations(term).items():
        correlation[:, i, j] = correlation[:, j, i] = draws[name]
    sd = np.stack([draws[name] for name in naming.sds(term)], axis=1)
    root = sd[:, :, None] * np.linalg.cholesky(correlation + 1e-12 * np.eye(size))
    # Seeded by name, so that a level's prediction does not depend on the rows beside it.
    keys = [zlib.crc32(repr((term.factor, term.names, level)).encode()) for level in new]
    white = np.stack(
        [np.random.default_rng([seed, key]).standard_normal((samples, size)) for key in keys], axis=1
    )
    return np.concatenate([known, white @ root.mT], axis=1)
