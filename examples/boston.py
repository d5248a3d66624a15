"""Boston's house prices twice: as a scientist's regression on air pollution, and as a neural network.

The regression asks what nitric oxide does to prices, and needs intervals that hold. The network only predicts.
The bundled table leaves out the original's column about race.
"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import postbayes as pb

homes = pb.datasets.load("boston").sample(frac=1, random_state=0)
fitted, held_out = homes[:406], homes[406:]

formula = "log(medv) ~ I(nox^2) + I(rm^2) + log(dis) + log(rad) + tax + ptratio + log(lstat) + crim + chas"
regressions = {
    "Bayes": pb.fit(formula, fitted, seed=1),
    "mean-field": pb.fit(formula, fitted, pb.Variational(guide="mean-field"), seed=1),
    "full-rank": pb.fit(formula, fitted, pb.Variational(guide="full-rank"), seed=1),
    "full-rank,\nbeta loss": pb.fit(
        formula, fitted, pb.Variational(pb.losses.Beta(), guide="full-rank"), seed=1
    ),
}
print(pb.check(regressions["mean-field"]), end="\n\n")

network = pb.fit(pb.Network("log(medv) ~ ."), fitted, pb.Variational(rate=2), draws=1000, seed=1)
print(pb.check(network), end="\n\n")
for name, posterior in [("regression", regressions["Bayes"]), ("network", network)]:
    print(f"Mean log score of the {name} on held-out rows: {posterior.log_score(held_out).mean():.2f}")

figure = Figure(figsize=(10, 4.2), layout="constrained")
left, right = figure.subplots(1, 2)
for name, posterior in regressions.items():
    effect = posterior.summary().loc["I(nox^2)"]
    left.plot([effect["lower"], effect["upper"]], [name, name], color="C0", linewidth=3)
    left.plot(effect["mean"], name, "o", color="black")
left.axvline(0, color="0.4", linestyle="--", linewidth=1)
left.invert_yaxis()
left.set(title="The regression: pollution lowers prices", xlabel="coefficient of nox², with its 95% interval")

prices = np.exp(network.predict(held_out)[["mean", "lower", "upper"]])
right.vlines(held_out["medv"], prices["lower"], prices["upper"], alpha=0.3)
right.plot(held_out["medv"], prices["mean"], ".", color="black")
right.axline((20, 20), slope=1, color="0.4", linestyle="--", linewidth=1)
right.set(
    title="The network: 100 held-out rows", xlabel="price, $1000", ylabel="prediction, with its 95% interval"
)
figure.savefig(Path(__file__).parent.parent / "docs" / "figures" / "boston.png", dpi=110)
