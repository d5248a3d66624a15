"""`Robust()`, and the advice of `check`, on awkward regressions.

Coverage is that of 95% intervals for the coefficients of the mean. Each data set is also fitted by `Bayes()` and by
`Calibrated()`; these two are checked, and their advice followed. The *gain* from advice is the
change in the share of the coefficients covered. Gross errors are 5% of the rows, raised by 10 sds of the noise.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

import postbayes as pb
from settings import DRAWS, Setting, covers

CALIBRATED = pb.Calibrated()


class Data(NamedTuple):
    """A table's predictors and response, the true coefficients, the sd of each row's noise, and the family."""

    x: np.ndarray
    y: np.ndarray
    truth: tuple[float, ...]
    sd: np.ndarray | float = 1.0
    family: str = "gaussian"


Simulator = Callable[[np.random.Generator], Data]


def normal(rng: np.random.Generator, rows: int = 100, predictors: int = 1) -> Data:
    x = rng.normal(size=(rows, predictors))
    return Data(x, 1 + x.sum(axis=1) + rng.normal(size=rows), (1.0,) * (predictors + 1))


def bad_leverage(rng: np.random.Generator, count: int, at: tuple[float, ...]) -> Data:
    data = normal(rng, predictors=len(at))
    data.x[:count] = at + rng.normal(0, 0.2, (count, len(at)))
    data.y[:count] = rng.normal(-1, 0.2, count)
    return data


def good_leverage(rng: np.random.Generator) -> Data:
    data = normal(rng)
    data.x[:10] += 8
    data.y[:10] += 8
    return data


def raised(rng: np.random.Generator, by: float) -> Data:
    data = normal(rng, 200)
    data.y[:20] += by
    return data


def gamma_noise(rng: np.random.Generator, shape: float = 2, family: str = "gaussian") -> Data:
    x = rng.uniform(0, 4, (200, 1))
    mean = 1 + x[:, 0] if family == "gaussian" else np.exp(1 + x[:, 0] / 2)
    truth = (1, 1) if family == "gaussian" else (1, 0.5)
    return Data(x, mean * rng.gamma(shape, 1 / shape, 200), truth, mean / np.sqrt(shape), family)


def lognormal_noise(rng: np.random.Generator) -> Data:
    x = rng.uniform(0, 4, (200, 1))
    mean = 1 + x[:, 0]
    return Data(x, mean * rng.lognormal(-0.32, 0.8, 200), (1, 1), 0.947 * mean)


def added_noise(rng: np.random.Generator, shape: float = 1, rows: int = 200) -> Data:
    x = rng.normal(size=(rows, 1))
    return Data(x, 1 + x[:, 0] + (rng.gamma(shape, size=rows) - shape) / np.sqrt(shape), (1, 1))


def uneven(rng: np.random.Generator) -> Data:
    x = rng.normal(size=(200, 1))
    sd = np.sqrt(0.2 + 0.8 * x[:, 0] ** 2)
    return Data(x, 1 + x[:, 0] + rng.normal(0, sd), (1, 1), sd)


def noisy_level(rng: np.random.Generator) -> Data:
    x = (np.arange(200) % 5 == 0)[:, None] * 1.0
    return Data(x, 1 + x[:, 0] + rng.normal(0, 1 + 7 * x[:, 0]), (1, 1), 1 + 7 * x[:, 0])


def noise_as_x(rng: np.random.Generator, rows: int) -> Data:
    x = rng.lognormal(size=(rows, 1))
    return Data(x, 1 + x[:, 0] + rng.normal(0, x[:, 0]), (1, 1), x[:, 0])


def counts(rng: np.random.Generator, size: float = 2) -> Data:
    x = rng.normal(size=(200, 1))
    mean = np.exp(1 + x[:, 0] / 2)
    y = rng.negative_binomial(size, size / (size + mean)) * 1.0
    return Data(x, y, (1, 0.5), np.sqrt(mean + mean**2 / size), "poisson")


def costs(rng: np.random.Generator) -> Data:
    x = rng.uniform(0, 4, (200, 1))
    mean = 1 + x[:, 0]
    return Data(x, mean * (rng.random(200) < 0.5) * rng.gamma(2, 1, 200), (1, 1), 1.41 * mean)


def binary(rng: np.random.Generator) -> Data:
    x = rng.normal(size=(200, 1))
    return Data(x, (rng.logistic(size=200) < 0.5 + x[:, 0]) * 1.0, (0.5, 1), family="bernoulli")


def with_errors(simulate: Simulator, rng: np.random.Generator) -> Data:
    data = simulate(rng)
    wrong = rng.choice(data.y.size, round(0.05 * data.y.size), replace=False)
    shift = 10 * np.broadcast_to(data.sd, data.y.shape)[wrong]
    data.y[wrong] += np.ceil(shift) if data.family == "poisson" else shift
    return data


def trial(simulate: Simulator, is_right: bool, seed: int) -> dict[str, float | bool | None]:
    data = simulate(np.random.default_rng(seed))
    names = [f"x{column}" for column in range(data.x.shape[1])]
    table = pd.DataFrame(data.x, columns=names).assign(y=data.y)
    model = pb.Regression(f"y ~ {' + '.join(names)}", family=data.family)
    truth = dict(zip(["Intercept", *names], data.truth, strict=True))
    updates = {"Bayes": pb.Bayes(), "Gibbs": CALIBRATED, "Robust": pb.Robust()}
    fits = {
        repr(each): pb.fit(model, table, each, draws=DRAWS * (1 + is_right), seed=seed)
        for each in updates.values()
    }
    covered = {
        name: [each is not False for each in covers(fit, truth).values()] for name, fit in fits.items()
    }

    robust, bayes = fits["Robust()"], fits["Bayes()"]
    found: dict[str, float | bool | None] = {
        "intercept": covered["Robust()"][0],
        "slope": covered["Robust()"][1],
        "read as the mean": robust.info["reading"] == "mean",
    }
    if is_right:
        widths = [np.mean([fit.draws[name].std() for name in names]) for fit in (robust, bayes)]
        found["width over Bayes'"] = widths[0] / widths[1]
    if is_right and data.family == "gaussian":
        found["sigma"] = covers(robust, {"sigma": 1.0})["sigma"]
        for label, fit in [("squared error", robust), ("that of Bayes", bayes)]:
            found[label] = np.mean([(fit.draws[name].mean() - truth[name]) ** 2 for name in truth])
    for position, (label, update) in enumerate(updates.items()):
        own = np.mean(covered[repr(update)])
        could_be_advised = list(covered.values())[position + 1 :]
        if not is_right and all(np.mean(each) == own for each in could_be_advised):
            advice = None  # No advice could change the coverage, so the check is spared.
        else:
            result = pb.check(fits[repr(update)])
            advice, found[f"alarms of {label}"] = result.advice, not result.ok if is_right else None
        if label != "Robust":
            found[f"gain after {label}"] = np.mean(covered[repr(advice or update)]) - own
    return {name: value for name, value in found.items() if value is not None}


def setting(name: str, simulate: Simulator, *, is_right: bool = False) -> Setting:
    targets = dict.fromkeys(["intercept", "slope", "sigma"], (0.9, 1.0)) | {"width over Bayes'": (0, 1.3)}
    for label in ("Bayes", "Gibbs", "Robust"):
        targets |= {f"gain after {label}": (0.0, 1.0), f"alarms of {label}": (0, 0.03)}
    return Setting(name, partial(trial, simulate, is_right), targets)


CLEAN = {
    "Gamma(2) noise in proportion to the mean": gamma_noise,
    "lognormal noise of log sd 0.8, in proportion to the mean": lognormal_noise,
    "exponential noise": added_noise,
    "Gamma(8) noise, a slight skew": partial(added_noise, shape=8),
    "noise variance 0.2 + 0.8 x²": uneven,
    "one level 8 times as noisy": noisy_level,
    "lognormal x, noise sd x": partial(noise_as_x, rows=200),
    "Poisson model, negative-binomial counts of size 2": counts,
    "costs, half of them 0": costs,
    "gamma model, shape 0.3": partial(gamma_noise, shape=0.3, family="gamma"),
}
SETTINGS = [
    setting("Normal noise, 100 rows", normal, is_right=True),
    setting("Normal noise, 100 rows, 5 predictors", partial(normal, predictors=5), is_right=True),
    setting("Normal noise, 50 rows, 15 predictors", partial(normal, rows=50, predictors=15), is_right=True),
    setting(
        "the same 50 rows, with gross errors", partial(with_errors, partial(normal, rows=50, predictors=15))
    ),
    setting("10% good leverage points at x = 8", good_leverage, is_right=True),
    setting("logistic model", binary, is_right=True),
    setting("10% of responses raised by 8 sds", partial(raised, by=8)),
    *(
        setting(f"{count}% bad leverage points at x = {at}", partial(bad_leverage, count=count, at=at))
        for count, at in [
            (10, (5,)),
            (15, (5,)),
            (20, (10,)),
            (10, (5, 0, 0, 0, 0)),
            (20, (5, 0, 0, 0, 0)),
            (20, (3,) * 5),
        ]
    ),
    *(setting(name, simulate) for name, simulate in CLEAN.items()),
    *(
        setting(f"{name}, with gross errors", partial(with_errors, simulate))
        for name, simulate in CLEAN.items()
    ),
    setting("lognormal x, noise sd x, 25 rows", partial(noise_as_x, rows=25)),
]
