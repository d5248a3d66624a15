"""Certificates for a breast cancer classifier over ten random splits, beside its error on rows that it never saw."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.ticker import PercentFormatter
from sklearn.datasets import load_breast_cancer

import postbayes as pb

tumours = load_breast_cancer(as_frame=True).frame
splits, found = range(1, 11), []
for seed in splits:
    shuffled = tumours.sample(frac=1, random_state=seed)
    certificate, unseen = pb.certify("target ~ .", shuffled[:455], seed=seed), shuffled[455:]
    error = np.mean(certificate.predict(unseen) != unseen["target"])
    found.append([certificate.bound, certificate.holdout_bound, error])
print(certificate)

bounds, holdouts, errors = np.transpose(found)
figure, axes = plt.subplots(figsize=(7.4, 3.6), layout="constrained")
axes.bar(splits, errors, color="0.75", label="error on 114 unseen rows")
axes.plot(splits, bounds, "v", markersize=9, label="certificate")
axes.plot(
    splits, holdouts, "_", markersize=18, markeredgewidth=2, label="holdout bound for the prior's centre"
)
axes.set(xlabel="random split", ylabel="error rate", xticks=splits)
axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
figure.legend(loc="outside upper center", ncols=3, frameon=False)
figure.savefig(Path(__file__).parent.parent / "docs" / "figures" / "certificate.png", dpi=110)
