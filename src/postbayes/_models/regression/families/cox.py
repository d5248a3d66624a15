"""Cox's proportional hazards family. Its methods are in `regression.cox`."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from postbayes._data.formulas.known import RIGHT
from postbayes._engines.runtime.record import Record
from postbayes._models.regression.families.base import Family, Response


class RelativeHazard(dist.Distribution):
    """A time whose hazard is exp(η) times an unknown function. It has no density, and cannot be sampled."""

    arg_constraints = {"eta": dist.constraints.real}  # noqa: RUF012
    support = dist.constraints.real  # pyright: ignore[reportAssignmentType, reportIncompatibleMethodOverride]

    def __init__(self, eta: Array) -> None:
        self.eta = eta
        super().__init__(jnp.shape(eta), validate_args=False)

    @property
    def mean(self) -> Array:
        """The hazard ratio, which is what a prediction gives in place of a mean."""
        return jnp.exp(self.eta)


class Cox(Family):
    """The hazard at time t is λ₀(t) exp(η), with a free λ₀ in each stratum. The coefficients are log hazard ratios."""

    links = ("log hazard",)
    censorings = (RIGHT,)
    takes_entry = True
    is_partial = True

    def distribution(self, eta: Array) -> dist.Distribution:
        return RelativeHazard(eta)

    def checked_values(self, response: Response) -> np.ndarray:
        values = response.numbers()
        if response.known.entry is None:
            advice = "If a time was rounded down to 0, give it half of the smallest unit that was recorded."
            response.require(values > 0, "times above 0", advice if values.min(initial=1) == 0 else "")
        return values

    def explain_coding(self, label: str, levels: tuple[str, ...], record: Record) -> None:
        record.note(
            "The coefficients are log hazard ratios. Cox's partial likelihood, with Efron's rule for ties, takes the "
            "place of the likelihood, so the baseline hazard has no prior and there is no intercept. "
            "predict gives hazard ratios against a row that has 0 in each dummy and the mean of each other "
            "column, and survival gives curves."
        )

    def variance(self, mean: np.ndarray) -> np.ndarray:
        return mean

    def has_fixed_unit(self, link: str) -> bool:
        return True
