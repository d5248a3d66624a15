"""Conway–Maxwell–Poisson counts, fitted without the infinite sum that normalises them."""

from pathlib import Path

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import gammaln
from scipy import special

import postbayes as pb

RATE, DISPERSION = 4.0, 1.25

values = np.arange(100)
chances = special.softmax(values * np.log(RATE) - DISPERSION * special.gammaln(values + 1))
y = np.random.default_rng(0).choice(values, 1000, p=chances)

model = pb.Unnormalised(
    {"rate": dist.LogNormal(0, 2), "dispersion": dist.LogNormal(0, 1)},
    lambda p, y: y * jnp.log(p["rate"]) - p["dispersion"] * gammaln(y + 1),
    support=dist.constraints.nonnegative_integer,
)
posterior = pb.fit(model, y, pb.Gibbs(pb.losses.DiscreteFisher()), seed=0)
print(posterior)

figure, panel = plt.subplots(figsize=(5.5, 3.6), layout="constrained")
panel.plot(
    posterior.draws["rate"], posterior.draws["dispersion"], ".", markersize=2, alpha=0.4, label="draws"
)
panel.plot(RATE, DISPERSION, "k+", markersize=14, markeredgewidth=2, label="truth")
panel.set(xlabel="rate", ylabel="dispersion", title="Conway–Maxwell–Poisson, from 1,000 counts")
panel.legend(frameon=False)
figure.savefig(Path(__file__).parent.parent / "docs" / "figures" / "counts.png", dpi=110)
