"""What the rules for the learning rate gain, and what they cost.

Run: python benchmarks/rates.py [--runs 30] [--repeats 7] [--only risk|cost]

`risk` repeats Grünwald and van Ommen's wrong-model experiment at n = 100. `cost` times a whole fit under a
rule beside a plain fit of the same model, after compilation: the median of several, taken in turn.
"""

import argparse
import time
import warnings

import numpy as np
import pandas as pd

import postbayes as pb

NAMES = [f"x{j}" for j in range(1, 51)]
SLOPES = np.where(np.arange(50) < 4, 0.1, 0.0)
WRONG_MODEL = pb.Regression(f"y ~ {' + '.join(NAMES)}", priors=pb.NormalInverseGamma(0, 1, 1, 1 / 40))
BOSTON = (
    "log(medv) ~ I(nox^2) + I(rm^2) + age + log(dis) + log(rad) + tax + ptratio + log(lstat) + crim + zn"
    " + indus + chas"
)


def wrong_model_rows(count: int, seed: int) -> pd.DataFrame:
    """A linear model, except that a fair coin replaces each row by x = 0, y = 0."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, 50))
    y = x @ SLOPES + rng.normal(0, 20**-0.5, count)
    return pd.DataFrame(np.column_stack([x, y]) * rng.integers(2, size=(count, 1)), columns=[*NAMES, "y"])


def square_risk(posterior: pb.Posterior) -> float:
    """The expected squared error of the posterior mean's prediction for a new row."""
    slopes = np.array([posterior.draws[name].mean() for name in NAMES])
    return 1 / 40 + posterior.draws["Intercept"].mean() ** 2 + np.sum((slopes - SLOPES) ** 2) / 2


def report_risk(runs: int) -> None:
    """Print each update's mean square risk."""
    print(
        f"\n| n = 100, {runs} data sets | square risk | median rate | target | met |\n|---|---|---|---|---|"
    )
    for name, update in [
        ("Bayes", pb.Bayes()),
        ("SafeBayes, R-log", pb.Power(pb.rates.SafeBayes())),
        ("SafeBayes, I-log", pb.Power(pb.rates.SafeBayes(score="I-log"))),
    ]:
        fits = (pb.fit(WRONG_MODEL, wrong_model_rows(100, seed), update, seed=seed) for seed in range(runs))
        risks, rates = np.array([(square_risk(fit), fit.rate) for fit in fits]).T
        target, met = ("> 0.08", risks.mean() > 0.08) if name == "Bayes" else ("< 0.06", risks.mean() < 0.06)
        summary = f"{risks.mean():.3f} ± {risks.std(ddof=1) / runs**0.5:.4f}"
        print(f"| {name} | {summary} | {np.median(rates):.2g} | {target} | {'yes' if met else 'no'} |")


def time_fit(
    model: str | pb.Regression, data: pd.DataFrame, update: pb.Bayes | pb.Power, seed: int
) -> tuple[float, float]:
    """The wall and CPU time of one fit."""
    wall, cpu = time.perf_counter(), time.process_time()
    pb.fit(model, data, update, seed=seed)
    return time.perf_counter() - wall, time.process_time() - cpu


def report_cost(repeats: int) -> None:
    """Print each rule's cost in plain fits."""
    print("\n| Rule | Data | plain fit, ms | with the rule, ms | ratio | ratio of CPU | target | met |")
    print("|---" * 8 + "|")
    for rule, label, model, data, max_ratio in [
        (pb.rates.Coverage(), "Boston, 506 × 13", BOSTON, pb.datasets.load("boston"), 10),
        (pb.rates.SafeBayes(), "wrong model, 400 × 51", WRONG_MODEL, wrong_model_rows(400, 0), 3),
    ]:
        updates = (pb.Bayes(), pb.Power(rule))
        times = [[time_fit(model, data, update, seed) for update in updates] for seed in range(repeats + 1)]
        plain, with_rule = np.median(times[1:], axis=0)
        wall, cpu = with_rule / plain
        print(
            f"| `{rule!r}` | {label} | {1000 * plain[0]:.0f} | {1000 * with_rule[0]:.0f} | {wall:.1f} "
            f"| {cpu:.1f} | ≤ {max_ratio} | {'yes' if wall <= max_ratio else 'no'} |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=30, help="data sets in the wrong-model experiment")
    parser.add_argument("--repeats", type=int, default=7, help="timed fits of each kind")
    parser.add_argument("--only", choices=["risk", "cost"])
    options = parser.parse_args()
    warnings.simplefilter("ignore", pb.FitWarning)
    if options.only != "cost":
        report_risk(options.runs)
    if options.only != "risk":
        report_cost(options.repeats)
