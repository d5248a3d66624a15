"""The Kalman filter and its robust form follow one moving target, whose sensor is sometimes wildly wrong."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import postbayes as pb

# The state is (x, y) and their velocities. Only the position is seen.
F, H = np.eye(4) + 0.1 * np.eye(4, k=2), np.eye(2, 4)
model = {"F": F, "H": H, "Q": 0.1, "R": 10.0, "m0": [0, 0, 1, 1], "P0": 1.0}

rng = np.random.default_rng(3)
states = [np.array(model["m0"])]
for _ in range(500):
    states.append(F @ states[-1] + rng.normal(0, model["Q"] ** 0.5, 4))
truth = np.array(states)[1:, :2]
y = truth + rng.normal(0, model["R"] ** 0.5, truth.shape)
wild = rng.random(len(y)) < 0.05
y[wild] += rng.normal(0, 80, (wild.sum(), 2))

figure = Figure(figsize=(9, 4), layout="constrained")
panels = figure.subplots(1, 2, sharex=True, sharey=True)
for axes, (name, weight) in zip(
    panels, {"Kalman filter": None, "Robust filter": "pred"}.items(), strict=True
):
    found = pb.streams.KalmanFilter(**model, weight=weight).filter(y)
    error = np.sqrt(np.mean((found.mean[:, :2] - truth) ** 2))
    discounted = found.weights < 0.3
    axes.plot(*y[~discounted].T, ".", color="0.7", markersize=3, label="observed")
    axes.plot(*y[discounted].T, "x", color="#d55e00", markersize=5, label="discounted")
    axes.plot(*truth.T, color="black", linewidth=1, label="truth")
    axes.plot(*found.mean[:, :2].T, color="#0072b2", linewidth=1.3, label="estimate")
    axes.set_title(f"{name}: position RMSE {error:.1f}", loc="left", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
low, high = truth.min(axis=0) - 40, truth.max(axis=0) + 40
panels[1].set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))
panels[1].legend(frameon=False, loc="center right", fontsize=9)
figure.savefig(Path(__file__).parent.parent / "docs" / "figures" / "kalman.png", dpi=110)
