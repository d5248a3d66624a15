"""Every kind of model and every update, and which pairs are refused.

`python tests/combinations.py` rewrites the table in docs/combinations.md.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import postbayes as pb
from postbayes._models.kinds import as_model
from postbayes._updates.base import refusal

PAGE = Path(__file__).parent.parent / "docs" / "combinations.md"

_rng = np.random.default_rng(0)
X = _rng.normal(size=64)
Y = 1 + 0.5 * X + _rng.normal(size=64)
TABLE = pd.DataFrame({"x": X, "y": Y})
SKEWED = pd.DataFrame({"x": X, "y": X + np.exp(Y - 0.5 * X) + 300 * (np.arange(64) < 3)})
PRIOR = {"mean": dist.Normal(0.0, 5.0)}


def program(x, y=None):
    numpyro.sample("y", dist.Normal(1 + numpyro.sample("slope", dist.Normal(0, 5)) * x, 1), obs=y)


def pymc_model():
    import pymc as pm

    with pm.Model() as model:
        pm.Normal("y", 1 + pm.Normal("slope", 0, 5) * pm.Data("x", X), 1, observed=pm.Data("seen", Y))
    return model


def simulate(key, params):
    return params["mean"] + jax.random.normal(key)


def log_density(params, y):
    return -((y - params["mean"]) ** 2) / 2


@dataclass(frozen=True)
class Kind:
    """A model, its data, new rows if it predicts, the loss that suits it, and the updates that it refuses."""

    model: Callable[[], Any]
    data: Any
    new: Any
    loss: Any = field(default_factory=pb.losses.Log)
    refuses: str = ""
    holds_code: bool = False
    in_bags: Any = field(default_factory=pb.Bayes)


KINDS = {
    "formula": Kind(lambda: "y ~ x", TABLE, TABLE.head(3)),
    "NumPyro": Kind(lambda: program, {"x": X, "y": Y}, {"x": X[:3]}, holds_code=True),
    "PyMC": Kind(pymc_model, None, {"x": X[:3]}, holds_code=True),
    "Network": Kind(
        lambda: pb.Network("y ~ x", hidden=(4,)),
        TABLE,
        TABLE.head(3),
        refuses="Bayes Power Gibbs Calibrated Robust Bootstrap Martingale",
        in_bags=pb.Ensemble(members=2),
    ),
    "GaussianProcess": Kind(
        lambda: pb.GaussianProcess("y ~ x"),
        TABLE,
        TABLE.head(3),
        refuses="Gibbs Calibrated Variational Flow Ensemble Bootstrap Bagged Martingale",
    ),
    "Simulator": Kind(
        lambda: pb.Simulator(PRIOR, simulate),
        Y[:16],  # More rows need more simulations, and each is compared with every row.
        3,
        pb.losses.MMD(),
        refuses="Bayes Power Calibrated",
        holds_code=True,
        in_bags=pb.Gibbs(pb.losses.MMD(), 1),
    ),
    "Unnormalised": Kind(
        lambda: pb.Unnormalised(PRIOR, log_density),
        Y,
        None,
        pb.losses.ScoreMatching(),
        refuses="Bayes Power Calibrated",
        in_bags=pb.Gibbs(pb.losses.ScoreMatching(), 1),
        holds_code=True,
    ),
    "None": Kind(
        lambda: None,
        Y,
        None,
        refuses="Bayes Power Gibbs Calibrated Robust Variational Flow Ensemble",
        in_bags=pb.Bootstrap(),
    ),
}

UPDATES = {
    "Bayes": lambda kind: pb.Bayes(),
    "Power": lambda kind: pb.Power(0.5),
    "Gibbs": lambda kind: pb.Gibbs(kind.loss),
    "Calibrated": lambda kind: pb.Calibrated(),
    "Robust": lambda kind: pb.Robust(),
    "Variational": lambda kind: pb.Variational(kind.loss),
    "Flow": lambda kind: pb.Flow(kind.loss),
    "Ensemble": lambda kind: pb.Ensemble(kind.loss, members=4),
    "Bootstrap": lambda kind: pb.Bootstrap(kind.loss),
    "Bagged": lambda kind: pb.Bagged(kind.in_bags, bags=3),
    "Martingale": lambda kind: pb.Martingale(
        loss=None if isinstance(kind.loss, pb.losses.Log) else kind.loss
    ),
}


def is_refused(kind: str, update: str) -> bool:
    """What the tests expect, which is stated here and owes nothing to the package's declarations."""
    return update in KINDS[kind].refuses.split()


def table() -> str:
    """What combines, as Markdown, from what the models offer and the updates require."""
    models = {name: as_model(kind.model()) for name, kind in KINDS.items()}

    def cell(name: str, update: str) -> str:
        return "–" if refusal(models[name], UPDATES[update](KINDS[name])) else "yes"

    names = [name if name in ("formula", "NumPyro", "PyMC") else f"`{name}`" for name in KINDS]
    lines = [
        ["Update", *names],
        ["---"] * (len(KINDS) + 1),
        *([f"`{update}`", *(cell(kind, update) for kind in KINDS)] for update in UPDATES),
    ]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


if __name__ == "__main__":
    text = PAGE.read_text("utf-8")
    PAGE.write_text(text[: text.index("| Update")] + table(), "utf-8")
