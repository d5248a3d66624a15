"""Certificates for a breast cancer classifier tighten as rows are added, and stay above its error on unseen rows."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.ticker import PercentFormatter
from sklearn.datasets import load_breast_cancer

import postbayes as pb

tumours = load_breast_cancer(as_frame=True).frame.sample(frac=1, random_state=0)
unseen, sizes = tumours[450:], [75, 150, 225, 300, 375, 450]
certificates = [pb.certify("target ~ .", tumours[:size], seed=1) for size in sizes]
print(certificates[-1])

# The certified predictor is random, so each unseen row is put to it many times.
trials = unseen.loc[unseen.index.repeat(50)]
errors = [np.mean(each.predict(trials) != trials["target"]) for each in certificates]

figure, axes = plt.subplots(figsize=(6.4, 3.6), layout="constrained")
axes.plot(sizes, [each.bound for each in certificates], "o-", label="certificate, 95%")
axes.plot(
    sizes,
    [each.holdout_bound for each in certificates],
    "s--",
    label="holdout bound for the prior's centre, 95%",
)
axes.plot(sizes, errors, "k.:", label=f"error on {len(unseen)} unseen rows")
axes.set(xlabel="rows given to certify", ylabel="error rate", ylim=(0, None), xticks=sizes)
axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
axes.legend(frameon=False)
figure.savefig(Path(__file__).parent.parent / "docs" / "figures" / "certificate.png", dpi=110)
