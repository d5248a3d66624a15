"""How far a confident, wrong prior pulls the answer under each divergence.

Twenty measurements with noise of sd 1 have a mean of 0. The prior is Normal with sd 0.5, and its centre moves
further and further from them.
"""

import warnings
from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
from matplotlib.figure import Figure

import postbayes as pb
from postbayes import divergences

DIVERGENCES = {
    "KL()": divergences.KL(),
    "ReverseKL()": divergences.ReverseKL(),
    "Renyi(0.5)": divergences.Renyi(0.5),
    "Renyi(2)": divergences.Renyi(2),
    "Gamma(1.5)": divergences.Gamma(1.5),
    "Wasserstein()": divergences.Wasserstein(),
    "Alpha(0.5)": divergences.Alpha(0.5),
    "Beta(1.5)": divergences.Beta(1.5),
}


def model(y: np.ndarray, centre: np.ndarray) -> None:
    mean = numpyro.sample("mean", dist.Normal(centre, 0.5))
    numpyro.sample("y", dist.Normal(mean, 1), obs=y)


y = np.random.default_rng(0).normal(size=20)
y -= y.mean()
centres = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 5])

warnings.simplefilter("ignore", pb.FitWarning)  # Collapses are read from .info and drawn as crosses.
figure = Figure(figsize=(10, 5), layout="constrained")
panels = figure.subplots(2, 4, sharex=True, sharey=True)
for panel, (name, divergence) in zip(panels.flat, DIVERGENCES.items(), strict=True):
    update = pb.Variational(divergence=divergence)
    fits = [pb.fit(model, {"y": y, "centre": np.array(centre)}, update, seed=1) for centre in centres]
    mean, sd, lower, upper = np.array([each.summary().loc["mean"] for each in fits]).T
    collapsed = np.array([any("collapsed" in text for text in each.info["warnings"]) for each in fits])
    print(f"{name:14} prior at 5: mean {mean[-1]:.2f}, sd {sd[-1]:.3f}{', collapsed' * bool(collapsed[-1])}")

    panel.axhline(0, color="0.4", linestyle="--", linewidth=1, label="the data's mean")
    panel.fill_between(centres, lower, upper, alpha=0.25, label="95% interval")
    panel.plot(centres, mean, label="posterior mean")
    panel.plot(centres[collapsed], mean[collapsed], "x", color="C3", label="collapsed")
    panel.set_title(name)
figure.supxlabel("centre of the prior")
figure.supylabel("posterior")
figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
figure.savefig(Path(__file__).parent.parent / "docs" / "figures" / "wrong_prior.png", dpi=110)
