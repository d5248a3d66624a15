"""How far contamination can move the posterior density of a Normal mean, under five losses.

A share of 100 rows is replaced by one value. Each curve is the largest change in the density, as a share of the
clean posterior's peak.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import stats

import postbayes as pb
from postbayes import losses

COUNTS, PLACES, GRID = [1, 3, 6, 10], [4, 20], np.linspace(-1, 1, 200)

# Each rate makes the clean posterior about as wide as Bayes' own. Units are fixed, so only the rows change.
UPDATES = {
    "log": pb.Bayes(),
    "beta": pb.Gibbs(losses.Beta(unit=1), 1.65),
    "gamma": pb.Gibbs(losses.Gamma(unit=1), 1.55),
    "MMD": pb.Gibbs(losses.MMD(1.86), 3.26),
    "Stein": pb.Gibbs(losses.Stein(centre=0, unit=1), 1.0),
}


def model(y: np.ndarray) -> None:
    numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal(0, 3)), 1), obs=y)


def density(update: pb.Gibbs | pb.Bayes, outliers: list[float]) -> np.ndarray:
    rest = 100 - len(outliers)
    y = np.append(stats.norm.ppf((np.arange(rest) + 0.5) / rest), outliers)
    draws = pb.fit(model, {"y": y}, update, seed=0).draws["mean"]
    return stats.norm(draws.mean(), draws.std()).pdf(GRID)  # These posteriors are very nearly Normal.


figure, axes = plt.subplots(1, len(PLACES), figsize=(8, 3.2), sharey=True, layout="constrained")
for (name, update), marker in zip(UPDATES.items(), "osx^d", strict=True):
    clean = density(update, [])
    for panel, place in zip(axes, PLACES, strict=True):
        changes = [np.abs(density(update, [place] * count) - clean).max() / clean.max() for count in COUNTS]
        panel.plot([0, *COUNTS], [0, *changes], marker=marker, markersize=4, label=name)
        panel.set(xlabel="rows contaminated, %", title=f"Outliers at {place} sd")
axes[0].set_ylabel("largest change in the density")
axes[-1].legend(frameon=False)
figure.savefig(Path(__file__).parent.parent / "docs" / "figures" / "contamination.png", dpi=110)
