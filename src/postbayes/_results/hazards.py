"""The baseline hazard of a fitted Cox regression."""

import numpy as np
import pandas as pd

from postbayes._models.regression.cox.baseline import FittedHazards
from postbayes._models.regression.cox.forecaster import HazardForecaster
from postbayes._objective.values import named_values
from postbayes._updates.base import Fitted


def fitted_hazards(fitted: Fitted, believed: pd.Series, *, has_sandwich: bool) -> FittedHazards:
    """The rows that the fit believed, at its mean coefficients. A sandwich's rate does not temper them."""
    problem = fitted.task.problem
    forecaster = problem.forecaster
    assert isinstance(forecaster, HazardForecaster)
    coefficients = forecaster.coefficients(named_values(problem, fitted.reported)).mean(axis=0)
    is_kept = np.zeros(len(problem.index), dtype=bool)
    is_kept[problem.units.present] = believed.to_numpy() > 0
    rate = 1.0 if has_sandwich or fitted.is_calibrated else float(fitted.objective.rate)
    return FittedHazards.of(problem, forecaster.reference, coefficients, is_kept, rate)
