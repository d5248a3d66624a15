"""How the rate trades the prior against the data, and a fractional posterior that concentrates where Bayes does not."""

import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
from scipy.stats import gaussian_kde, norm

import postbayes as pb

warnings.simplefilter("ignore", pb.FitWarning)
rng = np.random.default_rng(0)
figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")

y, grid = rng.normal(2, 1, 10), np.linspace(-3, 3.5, 400)
model = pb.Regression("y ~ 1", priors={"Intercept": dist.Normal(0, 1), "sigma": dist.LogNormal(0, 0.1)})
left.plot(grid, norm.pdf(grid), "k:", label="prior")
for rate in (0.03, 0.2, 1, 5):
    mean = pb.fit(model, {"y": y}, pb.Power(rate), seed=1).draws["Intercept"]
    left.plot(grid, gaussian_kde(mean, 0.3)(grid), label=f"rate {rate}")
left.axvline(y.mean(), color="grey", linewidth=0.8)
left.set(title="From the prior to a cold posterior", xlabel="mean (the line is the data's)", ylabel="density")
left.legend(frameon=False)

# Half of the rows are noisy and have an effect each, which is truly 0. The other half are nearly exact.
priors = {"sigma": dist.InverseGamma(1, 0.1), "sd(Intercept|g)": dist.HalfNormal(1)}
model, sizes = pb.Regression("y ~ 0 + (1|g)", priors=priors), (32, 128, 512)
for name, update in {"Bayes": pb.Bayes(), "rate 1/4": pb.Power(0.25)}.items():
    errors = []
    for size in sizes:
        is_noisy = np.arange(size) % 2 == 1
        y = np.random.default_rng(size).normal(0, np.where(is_noisy, 1, 0.1))
        effects = pb.fit(model, {"y": y, "g": np.arange(size) * is_noisy}, update, seed=1).draws[
            "Intercept|g"
        ]
        errors.append(np.sqrt(np.mean(effects**2)))
    right.plot(sizes, errors, "o-", label=name)
right.set(title="One noise level, where the data have two", xscale="log", xlabel="rows", ylim=(0, None))
right.set_xticks(sizes, map(str, sizes))
right.set_ylabel("distance of the draws from the truth")
right.minorticks_off()
right.legend(frameon=False)
figure.savefig(Path(__file__).parent.parent / "docs" / "figures" / "power.png", dpi=110)
