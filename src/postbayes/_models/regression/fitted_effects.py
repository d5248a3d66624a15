"""The fixed effects that a fit keeps, from which draws are made on demand.

Given the coefficients β, the effects are taken as independent Normals about `at_zero − β loadings`. That is the
model's own posterior for one factor, and near it for several whose levels are well linked.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class FittedEffects:
    """The effects of all the absorbed factors, in turn. A file holds these fields under their names.

    Attributes:
        at_zero: Their means if every coefficient is 0.
        loadings: Shaped (coefficients, levels): how far each mean falls as a coefficient rises.
        sd: Their sds given the coefficients.
        sigma: For Normal rows, the noise that those sds are for.
    """

    at_zero: np.ndarray
    loadings: np.ndarray
    sd: np.ndarray
    sigma: float | None

    def noise(self, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """A pool of Normal numbers, and a signed sd for each level. Level t in draw d has the noise sd[t] pool[t + d].

        So levels are independent within a draw, and draws within a level, yet no array has an entry for each pair. The
        signs keep a total over the levels from changing slowly between draws.
        """
        length = 1 << (self.sd.size + count).bit_length()  # Few lengths share compiled code.
        signs = np.random.default_rng([seed, 0]).choice([-1.0, 1.0], self.sd.size)
        return np.random.default_rng([seed, 1]).standard_normal(length), signs * self.sd

    def noise_factors(self, draws: Mapping[str, np.ndarray], count: int) -> np.ndarray:
        """The factor on the sds in each draw, which follows sigma if that was drawn."""
        return draws["sigma"] / self.sigma if self.sigma and "sigma" in draws else np.ones(count)
