"""The density of 82 galaxies' velocities, with no model and no prior."""

from pathlib import Path

import numpy as np

import postbayes as pb

velocities = pb.datasets.load("galaxies")["velocity"] / 1000
posterior = pb.fit(
    None, velocities.rename("velocity, 1000 km/s"), pb.Martingale(pb.predictives.Copula()), seed=1
)
print(posterior)

lower, upper = np.quantile(posterior.curve("cdf", 15), [0.025, 0.975])
print(f"\nBetween {lower:.0%} and {upper:.0%} of such galaxies are slower than 15,000 km/s.")

figure = posterior.plot("fit")
figure.savefig(Path(__file__).parent.parent / "docs" / "figures" / "galaxies.png", dpi=110)
