"""A warm fit of 5,000 rows in each family, beside the time of R's point fit.

    python benchmarks/outcomes.py [word ...]

It needs R with MASS, survival, pscl, glmmTMB and mgcv. A ratio over its target is in bold. It fails if the two
disagree on the first slope by over 0.2 standard errors.
"""

import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from designs import run_r
from mixed import ratio_cell, timed
from scipy.special import expit

import postbayes as pb

ROWS, RUNS, TARGET = 5000, 15, 3
TERMS = "a + b + c + d + g"


class Race(NamedTuple):
    """A model, R's call, and the name that R gives the slope of `a`."""

    name: str
    model: pb.Regression
    call: str
    slope: str = "a"
    update: pb.Bayes | pb.Calibrated = pb.Bayes()


def table() -> pd.DataFrame:
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(ROWS, 4)), columns=list("abcd")).assign(
        g=rng.choice(list("uvw"), ROWS)
    )
    eta = 0.5 + 0.3 * rows.a - 0.2 * rows.b
    time, watched = np.exp(eta) * rng.weibull(1.5, ROWS), rng.exponential(3, ROWS)
    is_zero = rng.random(ROWS) < expit(0.5 * rows.a - 1)
    return rows.assign(
        rating=np.digitize(eta + rng.logistic(size=ROWS), [-1, 0, 1, 2]),
        time=np.minimum(time, watched),
        event=(time <= watched).astype(int),
        floored=np.maximum(eta + rng.normal(size=ROWS), 0),
        count=rng.poisson(np.exp(eta)) * ~is_zero,
        visits=rng.negative_binomial(2, 2 / (2 + np.exp(eta + 1))) * ~is_zero,
        cost=np.exp(eta) * rng.gamma(2, 0.5, ROWS) * ~is_zero,
        successes=rng.binomial(20, rng.beta(8 * expit(eta), 8 * expit(-eta))),
        uneven=eta + np.exp(0.3 * rows.a) * rng.normal(size=ROWS),
        curved=eta + np.sin(2 * rows.c) + rng.normal(size=ROWS),
    )


def races() -> list[Race]:
    def race(family: str, left: str, call: str, slope: str = "a", **parts: str) -> Race:
        model = pb.Regression(f"{left} ~ {TERMS}", family=family, parts=parts)
        return Race(f"`{family}`", model, call.replace("X", TERMS), slope)

    def two_pieces(positive: str) -> str:
        return f"{{ glm(cost == 0 ~ a, binomial, rows); {positive}, subset(rows, cost > 0)) }}"

    negative = 'dist = "negbin"'
    return [
        race("ordinal", "rating", "polr(factor(rating) ~ X, rows, Hess = TRUE)"),
        race(
            "beta_binomial",
            "cbind(successes, 20 - successes)",
            "glmmTMB(cbind(successes, 20 - successes) ~ X, rows, betabinomial)",
        ),
        race("weibull", "Surv(time, event)", "survreg(Surv(time, event) ~ X, rows)"),
        race("lognormal", "Surv(time, event)", 'survreg(Surv(time, event) ~ X, rows, dist = "lognormal")'),
        race(
            "gaussian",
            'Surv(floored, floored > 0, type = "left")',
            'survreg(Surv(floored, floored > 0, type = "left") ~ X, rows, dist = "gaussian")',
        )._replace(name="`gaussian`, censored"),
        race("cox", "Surv(time, event)", "coxph(Surv(time, event) ~ X, rows)"),
        race("hurdle_poisson", "count", "hurdle(count ~ X | a, rows)", "count_a", zero="~ a"),
        race(
            "hurdle_negative_binomial",
            "visits",
            f"hurdle(visits ~ X | a, rows, {negative})",
            "count_a",
            zero="~ a",
        ),
        race("hurdle_gamma", "cost", two_pieces('glm(cost ~ X, Gamma("log")'), zero="~ a"),
        race("hurdle_lognormal", "cost", two_pieces("lm(log(cost) ~ X"), zero="~ a"),
        race("zero_inflated_poisson", "count", "zeroinfl(count ~ X | a, rows)", "count_a", zero="~ a"),
        race(
            "zero_inflated_negative_binomial",
            "visits",
            f"zeroinfl(visits ~ X | a, rows, {negative})",
            "count_a",
            zero="~ a",
        ),
        race(
            "poisson", "cost", "{ fit <- glm(cost ~ X, quasipoisson, rows); sandwich::vcovHC(fit); fit }"
        )._replace(name="`poisson` on amounts", update=pb.Calibrated()),
        race("gaussian", "uneven", "glmmTMB(uneven ~ X, rows, dispformula = ~a)", sigma="~ a")._replace(
            name="`sigma ~ a`"
        ),
        Race(
            "`s(c)`",
            pb.Regression("curved ~ a + b + s(c) + d + g"),
            'gam(curved ~ a + b + s(c) + d + g, data = rows, method = "REML")',
        ),
    ]


def by_r(race: Race, path: Path) -> pd.Series:
    """R's median seconds, and its estimate of the slope."""
    return run_r(f"""
        suppressMessages({{ library(MASS); library(survival); library(pscl); library(glmmTMB); library(mgcv) }})
        rows <- read.csv("{path}"); run <- function() {race.call}; fit <- run()
        seconds <- median(replicate({RUNS}, system.time(run(), gcFirst = FALSE)[[3]]))
        slopes <- if (inherits(fit, "glmmTMB")) fixef(fit)$cond else coef(fit)
        write.csv(data.frame(seconds, slope = slopes[["{race.slope}"]]), row.names = FALSE)""").iloc[0]


def main(words: list[str]) -> bool:
    print(
        "| Model | R's function | R, ms | First call, s | Warm call, ms | Over R (target) | Slope's gap, sds |"
    )
    print("|---" * 7 + "|")
    rows, all_agree = table(), True
    with tempfile.TemporaryDirectory() as folder:
        rows.to_csv(Path(folder, "rows.csv"), index=False)
        for race in races():
            if words and not any(word in race.name for word in words):
                continue
            theirs = by_r(race, Path(folder, "rows.csv"))
            first, warm, fits = timed(lambda seed: pb.fit(race.model, rows, race.update, seed=seed), RUNS)  # noqa: B023
            slope = fits[0].draws["a"]
            gap, ratio = abs(slope.mean() - theirs.slope) / slope.std(), warm / theirs.seconds
            all_agree &= gap <= 0.2
            function = race.call.removeprefix("{ ").removeprefix("fit <- ").partition("(")[0]
            print(
                f"| {race.name} | `{function}` | {1000 * theirs.seconds:.0f} | {first:.1f} | {1000 * warm:.0f} | "
                f"{ratio_cell(ratio, TARGET)} | {gap:.2f} |",
                flush=True,
            )
    return all_agree


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
