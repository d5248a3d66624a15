"""A deep ensemble weighs a loss's minima by the width of their basins, and a Langevin flow by their depth."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist

import postbayes as pb


def prior() -> None:
    numpyro.sample("t", dist.Normal(0, 1))


def double_well(params: dict, data: dict) -> np.ndarray:
    t = params["t"]
    return 1.5 * (t**4 / 4 + t**3 / 3 - t**2) - 3 / 8


loss = pb.losses.Custom(double_well, per_row=False)
updates = {
    "Deep ensemble": pb.Ensemble(loss),
    "Langevin flow": pb.Flow(loss, rate=1),
    "Flow with repulsion=1": pb.Flow(loss, rate=1, repulsion=1),
}
grid = np.linspace(-3.2, 2.4, 400)
gibbs = np.exp(-(grid**2) / 2 - double_well({"t": grid}, {}))
gibbs /= np.trapezoid(gibbs, grid)

figure, panels = plt.subplots(1, 4, figsize=(11, 2.9), sharex=True, layout="constrained")
panels[0].plot(grid, double_well({"t": grid}, {}), color="k")
panels[0].set(title="The loss", xlabel="θ", ylim=(-5, 3))
for axes, (name, update) in zip(panels[1:], updates.items(), strict=True):
    t = pb.fit(prior, {}, update, seed=1).draws["t"]
    axes.hist(t, np.arange(-3.3, 2.4, 0.2), density=True)
    axes.plot(grid, gibbs, color="k", linestyle=":", label="Gibbs posterior")
    axes.set(title=f"{name}\n{np.mean(t < 0):.0%} in the deep well", xlabel="θ", yticks=[])
panels[2].legend(frameon=False)
figure.savefig(Path(__file__).parent.parent / "docs" / "figures" / "ensembles.png", dpi=110)
