"""SafeBayes on Grünwald and van Ommen's wrong model. Its gain fades as the rows for each parameter grow."""

import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import postbayes as pb

warnings.simplefilter("ignore", pb.FitWarning)
names, slopes = [f"x{j}" for j in range(50)], np.where(np.arange(50) < 4, 0.1, 0)
model = pb.Regression("y ~ .", priors=pb.NormalInverseGamma(0, 1, 1, 1 / 40))


def rows(count: int, seed: int) -> pd.DataFrame:
    """A linear model, except that a fair coin replaces each row by zeros."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, 50))
    y = x @ slopes + rng.normal(0, 20**-0.5, count)
    return pd.DataFrame(np.column_stack([x, y]) * rng.integers(2, size=(count, 1)), columns=[*names, "y"])


def risk(posterior: pb.Posterior) -> float:
    """The expected squared error in predicting a new row."""
    means = posterior.summary()["mean"]
    return 1 / 40 + means["Intercept"] ** 2 + np.sum((means[names] - slopes) ** 2) / 2


figure, axes = plt.subplots(figsize=(6, 3.5), layout="constrained")
counts = np.array([50, 100, 200, 500, 1000])
for name, update in {"Bayes": pb.Bayes(), "SafeBayes": pb.Power(pb.rates.SafeBayes())}.items():
    risks = [[risk(pb.fit(model, rows(n, seed), update, seed=seed)) for seed in range(10)] for n in counts]
    axes.errorbar(counts / 50, np.mean(risks, axis=1), np.std(risks, axis=1) / 3, marker="o", label=name)
axes.axhline(1 / 40, color="k", linestyle=":", label="the true coefficients")
axes.set(
    xscale="log", xlabel="rows for each predictor", ylabel="square risk, mean of 10 data sets", ylim=(0, None)
)
axes.set_xticks(counts / 50, [f"{each:g}" for each in counts / 50])
axes.minorticks_off()
axes.legend(frameon=False)
figure.savefig(Path(__file__).parent.parent / "docs" / "figures" / "safe_bayes.png", dpi=110)
