"""A slightly disturbed autoregression of order 4: Bayes finds ever more lags, and a coarsened posterior does not."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from scipy.signal import lfilter
from scipy.special import softmax
from scipy.stats import multivariate_normal, norm

import postbayes as pb

times = np.arange(10_000)
noise = np.random.default_rng(0).normal(size=times.size) + np.sin(times) / 2
series = pd.Series(lfilter([1], [1, -0.25, -0.25, 0.25, -0.25], noise))
lags = {f"lag{k}": series.shift(k) for k in range(1, 21)}
table = pd.DataFrame({"y": series, **lags}).dropna()
model = pb.Regression("y ~ 0 + .", priors=dict.fromkeys(lags, dist.Normal(0, 1)))


def chance_of_each_order(posterior: pb.Posterior) -> np.ndarray:
    """By the Savage–Dickey ratio: the posterior over the prior density, where all later lags are 0."""
    draws = np.column_stack([posterior.draws[name] for name in lags])
    mean, cov = draws.mean(axis=0), np.cov(draws.T)
    evidence = [
        multivariate_normal.logpdf(mean[k:], cov=cov[k:, k:]) - (20 - k) * norm.logpdf(0) for k in range(20)
    ]
    return softmax([*evidence, 0])


figure, panels = plt.subplots(1, 2, figsize=(8.4, 3), sharey=True, layout="constrained")
for axes, update in zip(panels, (pb.Bayes(), pb.Power(pb.rates.Coarsened(250))), strict=True):
    axes.bar(range(21), chance_of_each_order(pb.fit(model, table, update, draws=20_000, seed=1)))
    axes.axvline(4, color="k", linestyle=":", label="true order")
    axes.set(
        title="Bayes" if isinstance(update, pb.Bayes) else "Coarsened(250)",
        xlabel="order",
        xticks=range(0, 21, 4),
    )
panels[0].set_ylabel("posterior probability")
panels[1].legend(frameon=False)
figure.savefig(Path(__file__).parent.parent / "docs" / "figures" / "autoregression.png", dpi=110)
