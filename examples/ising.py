"""The temperature of a 10 × 10 Ising model, whose normalising constant is a sum of 2¹⁰⁰ terms."""

from pathlib import Path

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
from scipy.special import expit

import postbayes as pb

TEMPERATURE = 5.0

# Draw 100 grids by Gibbs sweeps over the two colours of a chessboard.
rng = np.random.default_rng(0)
spins, colour = rng.choice([-1, 1], (100, 10, 10)), np.indices((10, 10)).sum(axis=0) % 2
for sweep in range(100):
    padded = np.pad(spins, ((0, 0), (1, 1), (1, 1)))
    field = padded[:, :-2, 1:-1] + padded[:, 2:, 1:-1] + padded[:, 1:-1, :-2] + padded[:, 1:-1, 2:]
    is_up = rng.random(spins.shape) < expit(2 * field / TEMPERATURE)
    spins = np.where(colour == sweep % 2, 2 * is_up - 1, spins)

model = pb.Unnormalised(
    {"temperature": dist.LogNormal(1, 1)},
    lambda p, y: (jnp.sum(y[1:] * y[:-1]) + jnp.sum(y[:, 1:] * y[:, :-1])) / p["temperature"],
    support=(-1, 1),
)
posterior = pb.fit(model, spins, pb.Gibbs(pb.losses.DiscreteFisher()), seed=0)
print(posterior)

figure, (grid, panel) = plt.subplots(1, 2, figsize=(7, 3), width_ratios=[1, 1.6], layout="constrained")
grid.imshow(spins[0], cmap="gray")
grid.set(title="One of 100 grids", xticks=[], yticks=[])
panel.hist(posterior.draws["temperature"], 40, density=True, label="posterior")
panel.axvline(TEMPERATURE, color="black", label="truth")
panel.set(xlabel="temperature", yticks=[])
panel.legend(frameon=False)
figure.savefig(Path(__file__).parent.parent / "docs" / "figures" / "ising.png", dpi=110)
