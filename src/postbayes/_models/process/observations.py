"""The rows in one canonical form, so that neither their order nor the way copies are written matters."""

from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Observations:
    """Distinct rows, sorted, at distinct sites.

    Attributes:
        sites: The distinct coordinates, shaped (sites, coordinates).
        site: Each row's position among them.
        y: Each row's response.
        count: How many copies each row stands for.
    """

    sites: np.ndarray
    site: np.ndarray
    y: np.ndarray
    count: np.ndarray

    @classmethod
    def merged(cls, x: np.ndarray, y: np.ndarray, frequency: np.ndarray) -> tuple["Observations", np.ndarray]:
        """The observations, and the position among them of each row that was given."""
        order = np.lexsort((y, *x.T[::-1]))
        x, y = x[order], y[order]
        opens_site = np.r_[True, (x[1:] != x[:-1]).any(axis=1)]
        opens_row = opens_site | np.r_[True, y[1:] != y[:-1]]
        position = np.empty(len(y), dtype=int)
        position[order] = np.cumsum(opens_row) - 1
        site = np.cumsum(opens_site)[opens_row] - 1
        return cls(x[opens_site], site, y[opens_row], np.bincount(position, frequency)), position

    def by_site(self, values: np.ndarray | float) -> np.ndarray:
        """Sums over all the copies at each site."""
        return np.bincount(self.site, self.count * values, len(self.sites))

    def at(self, sites: np.ndarray) -> "Observations":
        """The rows at some of the sites, given by position."""
        sites, rows = np.sort(sites), np.isin(self.site, sites)
        return Observations(
            self.sites[sites], np.searchsorted(sites, self.site[rows]), self.y[rows], self.count[rows]
        )

    def sample(self, most: int) -> "Observations":
        """The rows at a fixed random choice of sites, if there are more than `most`."""
        total = len(self.sites)
        return self if total <= most else self.at(np.random.default_rng(0).choice(total, most, replace=False))

    def only(self, kept: np.ndarray) -> "Observations":
        """The same rows, with no copies of those that are not kept."""
        return replace(self, count=self.count * kept)
