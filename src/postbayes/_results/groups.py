"""What a fit records of its group terms: how many groups there are, their weights, and the intraclass correlation.

With random intercepts alone, a factor's share of the unexplained variance is sd² / (Σ sd² + the rows' variance). For
successes, the rows' variance is that of the latent variable whose sign the link describes (Goldstein, Browne and
Rasbash 2002). With one factor the share is the correlation of two rows of one group.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from postbayes._data.formulas import GroupTerm
from postbayes._engines.runtime.record import Record
from postbayes._errors import ModelError
from postbayes._models.prediction import RegressionForecaster
from postbayes._models.regression.families import FAMILIES
from postbayes._models.regression.linear import correlation_names, sd_names
from postbayes._updates.base import Outcome

_LATENT_VARIANCES = {"logit": math.pi**2 / 3, "probit": 1.0, "cloglog": math.pi**2 / 6}


def describe_groups(regression: RegressionForecaster | None, outcome: Outcome, record: Record) -> None:
    """Record `groups` and, where they have a meaning and an interval, `icc` and `icc_scale`."""
    if regression is None or not regression.design.groups:
        return
    terms, draws = regression.design.groups, outcome.draws
    record.choose(groups={term.factor: len(term.levels) for term in terms})
    if FAMILIES[regression.family].is_quasi:
        spreads = [name for term in terms for name in [*sd_names(term), *correlation_names(term)]]
        record.withhold(
            spreads, "the Poisson loss misjudges the rows' noise, and the groups' sd takes up the rest"
        )

    if outcome.predicts != "response" or any(term.names != ("Intercept",) for term in terms):
        return
    sds = {term.factor: sd_names(term)[0] for term in terms}
    is_withheld = not {"sigma", *sds.values()}.isdisjoint(record.choices.get("no_interval", ()))
    of_rows = _variance_of_rows(regression, draws)
    if of_rows is None or is_withheld:
        return
    total = of_rows[0] + sum(draws[name] ** 2 for name in sds.values())
    shares = {factor: _estimate(draws[name] ** 2 / total) for factor, name in sds.items()}
    record.choose(icc=shares, icc_scale=of_rows[1])


def group_weights(regression: RegressionForecaster | None, info: Mapping[str, Any]) -> pd.Series:
    """`Posterior.group_weights`."""
    if regression is None or not regression.design.groups:
        raise ModelError(
            f"group_weights needs a formula with group terms, such as y ~ x + (1|g), and {info['model']} has none. "
            "The rows' own are in .weights."
        )
    by_factor = {term.factor: weights_of_term(term, info) for term in regression.design.groups}
    if len(by_factor) == 1:
        return next(iter(by_factor.values()))
    return pd.concat(by_factor, names=["factor", "level"])


def weights_of_term(term: GroupTerm, info: Mapping[str, Any]) -> pd.Series:
    """The weight of each of a term's groups. A fit records only those that are below 1."""
    discounted = info.get("discounted_groups", {}).get(term.factor, {})
    weights = [discounted.get(level, 1.0) for level in term.levels]
    return pd.Series(weights, pd.Index(term.levels, name=term.factor), name="weight")


def _variance_of_rows(
    regression: RegressionForecaster, draws: Mapping[str, np.ndarray]
) -> tuple[np.ndarray | float, str] | None:
    """A row's own variance on the scale of the effects, and that scale's name. None unless all rows share one."""
    family = FAMILIES[regression.family]
    if not regression.design.parsed.is_plain:
        return None
    if family.is_ordinal or (family.counts_successes and not family.extras):
        return _LATENT_VARIANCES[regression.link], f"latent {regression.link}"
    if family.models_normal_value and regression.link == "identity":
        return draws["sigma"] ** 2, "response" if family.has_normal_noise else "log"
    return None


def _estimate(draws: np.ndarray) -> dict[str, float]:
    lower, upper = np.quantile(draws, [0.025, 0.975]).tolist()
    return {"mean": float(draws.mean()), "lower": lower, "upper": upper}
