"""How tight certificates are on real tables, and how often they are false where the true risk is known.

    python benchmarks/certificates.py tightness
    python benchmarks/certificates.py validity [data sets, by default 200]

Everything is at delta = 0.05. The tables come with scikit-learn.
"""

import sys
import time
from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn import datasets

import postbayes as pb


def load_table(loader: Callable) -> pd.DataFrame:
    x, y = loader(return_X_y=True)
    return pd.DataFrame(x).add_prefix("x").assign(y=y)


def tightness() -> bool:
    """Means over five random splits, each of which certifies on 80% of the rows and tests on the rest."""
    cancer, digits = load_table(datasets.load_breast_cancer), load_table(datasets.load_digits)
    cases = [
        ("Breast cancer", "linear", cancer, pb.Regression("y ~ .", family="bernoulli"), 0.11),
        ("Breast cancer", "network", cancer, pb.Network("y ~ .", family="bernoulli"), 0.11),
        ("Digits, ten classes", "linear", digits, pb.Regression("y ~ .", family="categorical"), 0.12),
        ("Digits, ten classes", "network", digits, pb.Network("y ~ .", family="categorical"), 0.12),
        ("Digits, 0–4 against 5–9", "linear", digits.assign(y=digits["y"] > 4), "y ~ .", 0.18),
    ]
    print("| Data | Model | Bound | Range | Test error | KL | n | Holdout bound | CPU seconds |")
    print("|---" * 9 + "|")
    met = True
    for name, kind, rows, model, target in cases:
        figures, began = [], time.process_time()
        for seed in range(5):
            order = np.random.default_rng(seed).permutation(len(rows))
            fitted, unseen = (rows.iloc[part] for part in np.split(order, [round(0.8 * len(rows))]))
            certificate = pb.certify(model, fitted, seed=seed)
            error = np.mean(certificate.predict(unseen) != unseen["y"])
            figures.append(
                [certificate.bound, error, certificate.kl, certificate.n, certificate.holdout_bound]
            )
        bound, error, kl, n, holdout = np.mean(figures, axis=0)
        low, high = np.sort(np.array(figures)[:, 0])[[0, -1]]
        print(
            f"| {name} | {kind} | {bound:.3f} | {low:.3f}–{high:.3f} | {error:.3f} | {kl:.2f} | {n:.0f} | "
            f"{holdout:.3f} | {(time.process_time() - began) / 5:.1f} |",
            flush=True,
        )
        met &= bound <= target
    return met


def simulate(rng: np.random.Generator, rows: int) -> pd.DataFrame:
    """Ten predictors, of which two matter. There are few enough rows that the fit is much too hopeful."""
    x = rng.normal(size=(rows, 10))
    return pd.DataFrame(x).add_prefix("x").assign(y=rng.random(rows) < expit(2 * x[:, 0] - x[:, 1]))


def validity(count: int) -> bool:
    """The true risk is that of `predict` on 20,000 new rows, whose chances of each class are known."""
    new = simulate(np.random.default_rng(10**6), 20_000)
    chance = expit(2 * new["x0"] - new["x1"])
    figures = []
    for seed in range(count):
        certificate = pb.certify("y ~ .", simulate(np.random.default_rng([1, seed]), 200), seed=seed)
        risks = [
            np.mean(np.abs(certificate.predict(new, holdout=holdout) - chance)) for holdout in (False, True)
        ]
        figures.append([certificate.bound, risks[0], certificate.risk, certificate.holdout_bound, risks[1]])
    bound, risk, empirical, holdout, centre = np.transpose(figures)
    print("| Bound | Mean | Mean true risk | False |\n|---|---|---|---|")
    for name, claim, truth in [
        ("Certificate", bound, risk),
        ("Holdout bound", holdout, centre),
        ("The empirical risk alone", empirical, risk),
    ]:
        print(f"| {name} | {claim.mean():.3f} | {truth.mean():.3f} | {np.sum(claim < truth)} of {count} |")
    return np.mean(bound < risk) <= 0.05


if __name__ == "__main__":
    if sys.argv[1:2] not in (["tightness"], ["validity"]):
        sys.exit(__doc__)
    data_sets = int(sys.argv[2]) if sys.argv[2:] else 200
    met = tightness() if sys.argv[1] == "tightness" else validity(data_sets)
    print(f"\nThe targets are {'met' if met else 'MISSED'}.")
    sys.exit(not met)
