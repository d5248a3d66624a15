"""What `certify` returns."""

import copy
import decimal
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import pandas as pd

from postbayes._certify.predictors import Randomised
from postbayes._engines.runtime.compiling import float64
from postbayes._errors import DataError
from postbayes._models.prediction import RegressionForecaster
from postbayes._results import display
from postbayes._results.posterior import checked_seed


@dataclass(frozen=True, eq=False, repr=False)
class Certificate:
    """A randomised predictor, and a bound on its mean loss over new rows from the same source.

    It is made by `certify`. For a classifier, `bound` is `bounds.seeger(risk, kl, n, budget["bound"])`; for a
    regression the same holds of both over the cap.

    Attributes:
        bound: With probability at least `1 - delta`, the predictor's true risk is at most this.
        risk: Its risk on the bound's rows or, where that is found by sampling, an upper bound on it.
        kl: The exact KL divergence from its posterior to its prior, in nats.
        n: The number of independent rows or clusters behind the bound, none of which the prior saw.
        delta: The chance that the bound is false.
        holdout_bound: A plain test-set bound, at the same `delta`, for another predictor: the prior's centre.
            It is often the lower of the two.
    """

    bound: float
    risk: float
    kl: float
    n: int
    delta: float
    holdout_bound: float
    _covered: Randomised
    _centre: Randomised
    _classes: pd.Index | None
    _info: Mapping[str, Any]

    @property
    def budget(self) -> dict[str, float]:
        """What each part of `delta` pays for."""
        return dict(self._info["budget"])

    @property
    def is_vacuous(self) -> bool:
        """Whether the bound is the largest possible loss, to three digits, and so says nothing."""
        return self.bound >= 0.999 * self._info["cap"]

    @property
    def info(self) -> dict[str, Any]:
        """The predictor that is covered, every choice that was made for the user, and every note and warning."""
        return copy.deepcopy(dict(self._info))

    def predict(self, new: Any, *, holdout: bool = False, seed: int | None = None) -> pd.Series:
        """The certified predictor's class or number for each row, from a fresh draw of its parameters.

        Averaging or voting over several calls gives a predictor that the certificate does not cover.

        Args:
            new: Rows in any form that `certify` takes. They need not hold the response.
            holdout: Use the deterministic predictor that `holdout_bound` covers.
            seed: By default it comes from the certificate's seed and the rows, so that a call can be repeated
                and yet other rows meet other draws.
        """
        predictor, formula = self._centre if holdout else self._covered, self._formula
        table = formula.design.read(new, response=False)
        if not len(table):
            raise DataError("The table has no rows.")
        with float64():
            rows = jax.tree.leaves(predictor.forecast(table, response=False).rows)
            own = [self._info["seed"], zlib.crc32(b"".join(each.tobytes() for each in rows))]
            found = predictor.predictions(
                table, np.random.default_rng(own if seed is None else checked_seed(seed))
            )
        values = found if self._classes is None else self._classes.take(found)
        return pd.Series(values, table.index, name=formula.design.response)

    @property
    def _formula(self) -> RegressionForecaster:
        assert self._covered.problem.regression is not None
        return self._covered.problem.regression

    def __repr__(self) -> str:
        return self._text(self._info["warnings"])

    def _text(self, warnings: list[str]) -> str:
        info, confidence = self._info, f"{100 * (1 - self.delta):.10g}%"
        spent = ", ".join(f"{share:.3g} for the {purpose}" for purpose, share in self.budget.items())
        lines = [
            f"With {confidence} confidence, the {info['loss']} on new rows is at most {_rounded_up(self.bound)}.",
            f"It covers {info['covers']}, as predict does. It does not cover their mean or their vote.",
            f"Risk on the bound's rows {_rounded_up(self.risk)}; KL {self.kl:.3g}; n = {self.n:,}. "
            f"The prior was fitted to {info['prior_rows']:,} other rows.",
            f"delta = {self.delta:g}: {spent}.",
            f"Holdout bound {_rounded_up(self.holdout_bound)}, at its own {confidence}, for the prior's centre: "
            "predict(new, holdout=True).",
            "Both assume independent rows from the source that new rows will come from, and that this was the "
            "only model and seed tried.",
            *(f"Note: {each}" for each in info["notes"]),
            *(f"Warning: {each}" for each in warnings),
        ]
        heading = f"PAC-Bayes certificate for {info['model']} ({info['family']}); seed {info['seed']}"
        return f"{heading}\n\n{display.wrapped(lines)}"


def _rounded_up(value: float) -> str:
    """Three digits. A bound that is rounded down is no bound."""
    return f"{float(decimal.Context(3, decimal.ROUND_CEILING).create_decimal(repr(value))):g}"
