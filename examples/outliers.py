"""Ordinary Bayes follows six years of wrongly recorded phone calls, and Robust() does not."""

import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import postbayes as pb

warnings.simplefilter("ignore", pb.FitWarning)
phones = pb.datasets.load("phones")
years = {"year": np.linspace(50, 73, 47)}

figure, panels = plt.subplots(1, 2, figsize=(8.4, 3.3), sharey=True, layout="constrained")
for axes, update, colour in zip(panels, (pb.Bayes(), pb.Robust()), ("tab:red", "tab:blue"), strict=True):
    posterior = pb.fit("calls ~ year", phones, update, seed=1)
    line, out = posterior.predict(years, mean=True), posterior.weights < 0.1
    axes.fill_between(
        1900 + years["year"], line.lower, line.upper, color=colour, alpha=0.2, label="95% interval"
    )
    axes.plot(1900 + years["year"], line["mean"], color=colour)
    axes.plot(1900 + phones.year[~out], phones.calls[~out], "ko", markersize=4)
    axes.plot(1900 + phones.year[out], phones.calls[out], "kx", label="discounted")
    slope = posterior.draws["year"]
    axes.set(title=f"{update!r}: slope {slope.mean():.2f} ± {slope.std():.2f}", xlabel="year")
panels[0].set_ylabel("calls from Belgium, millions")
panels[1].legend(loc="upper left", frameon=False)
figure.savefig(Path(__file__).parent.parent / "docs" / "figures" / "outliers.png", dpi=110)
