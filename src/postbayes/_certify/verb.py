"""Split the rows, fit a prior and a posterior, and bound the risk."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, cast

import numpy as np
import pandas as pd

from postbayes import bounds
from postbayes._certify import split, training
from postbayes._certify.predictors import Randomised
from postbayes._certify.result import Certificate
from postbayes._certify.scores import Capped, Error, Score, capped
from postbayes._certify.split import Part
from postbayes._data.formulas import FittedFormula, Formula, without_trials
from postbayes._data.rows import Rows
from postbayes._engines.runtime.compiling import float64
from postbayes._engines.runtime.progress import Progress
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, FitWarning, ModelError, listing, plural
from postbayes._models.kinds import as_model
from postbayes._models.model import Capability, Model
from postbayes._models.network.model import Network
from postbayes._models.problem import Problem
from postbayes._models.regression.families import FAMILIES
from postbayes._models.regression.model import Regression
from postbayes._objective.values import named_values
from postbayes._validation import number, seed_or_new

_SAMPLING_SHARE = 0.2


def certify(
    model: str | Regression | Network,
    data: Any,
    *,
    delta: float = 0.05,
    seed: int | None = None,
    loss: Literal["absolute", "squared"] | Callable[[Any, Any], Any] | None = None,
    cap: float | None = None,
    prior_share: float = 0.5,
    frequency: Any = None,
    cluster: Any = None,
    dropna: bool = False,
    progress: bool | None = None,
) -> Certificate:
    """Fit a predictor, and prove a bound on its error rate or its mean loss over new rows.

    A random part of the rows sets the prior and all preprocessing. The rest train the posterior and carry the
    bound. The rows must be independent, and nothing else may have been chosen by looking at them: to report
    the best of k calls, give each `delta / k`.

    Args:
        model: A formula, a `Regression` or a `Network`. A bare formula whose response holds labels, or only 0
            and 1, is a linear classifier.
        data: A pandas or polars DataFrame, a dict of columns or a file's path.
        delta: The chance that the bound is false.
        seed: The same seed gives the same certificate. Without one, a seed is drawn and kept in `.info`.
        loss: For a regression, `"absolute"`, `"squared"`, or a function of one prediction and one response that
            is written in `jax.numpy` and never negative. A classifier's loss is its error rate.
        cap: For a regression, the value at which the loss is cut off. It must not be read off the data.
        prior_share: The share of the rows that fit the prior.
        frequency: A column's name or an array: how many independent observations each row stands for.
        cluster: A column's name or an array: the independent unit. The risk is then a new cluster's mean loss.
        dropna: Leave out rows with a missing value. The certificate is then for complete rows only.
        progress: By default it shows on a terminal or in a notebook, once the work is slow.

    Raises:
        DataError: If the data cannot be used, or are plainly not independent.
        ModelError: If the model or a setting is invalid, or would make the certificate so.

    Examples:
        >>> import postbayes as pb
        >>> homes = pb.datasets.load("boston")
        >>> certificate = pb.certify("medv ~ rm + log(lstat)", homes, loss="absolute", cap=10, seed=1)
        >>> certificate.risk < certificate.bound < 10
        True
    """
    delta = number("certify", "delta", delta, 0, 1)
    prior_share = number("certify", "prior_share", prior_share, 0, 1)
    seed = seed_or_new(seed)
    _check_model(model)
    record, rng = (
        Record({"seed": seed, "model": getattr(model, "formula", model)}),
        np.random.default_rng(seed),
    )
    with float64(), Progress(progress) as shown:
        stated = cast(Regression | Network, as_model(model))
        whole = stated._read(Rows.of(data, frequency=frequency, cluster=cluster, dropna=dropna))
        formula, reserved, used = Formula(stated.formula), whole.reserved, stated._used_columns(whole)
        rows = Part(*whole.usable(used, record, without_trials(formula, whole.data)))
        # This reading of all the rows only finds faults in them. Nothing that it learns is kept.
        design, built = FittedFormula.learn(formula, rows.table, exclude=reserved, must_vary=False)
        assert built.y is not None
        if design.groups:
            raise ModelError(
                "A group term says that rows are not independent. Leave it out, and name the group with cluster=."
            )
        split.check_distinct(rows, used)
        first, second = split.split(rows, prior_share, rng)
        family = FAMILIES[stated.family]
        if isinstance(model, str) and loss is None and cap is None:
            seen = FittedFormula.learn(formula, first.table, exclude=reserved, must_vary=False)[1]
            stated = replace(stated, family=_family_of(seen.y))
            # A third label that only the bound's rows hold is no fault: it counts as an error.
            family = FAMILIES[_family_of(built.y)]
            if not family.is_multinomial:
                family = FAMILIES[stated.family]
        family.code(built.y, built.trials, design.response, family.learn_levels(built.y, design.response))
        score = _score(stated.family, loss, cap, record)
        if getattr(stated, "module", None) is not None:
            record.note(
                "The prior was trained from the module's own weights. If they had been fitted to any of these "
                "rows, both bounds are false."
            )
        stated = replace(stated, formula=stated.formula + _without_constants(first, design, record))
        found = _certified(stated, score, (first, second), whole, delta, rng, shown, record)
    for message in record.warnings:
        warnings.warn(message, FitWarning, stacklevel=2)
    return found


def _check_model(model: Any) -> None:
    is_stated = isinstance(model, Model) and model._has_formula and Capability.PARAMETERS in model._offers
    if not (is_stated or isinstance(model, str)):
        raise ModelError(
            f"certify takes a formula, a Regression or a Network, not {type(model).__name__}. It must fit the "
            "predictor itself, to know which rows the prior has seen. For bounds on your own, use pb.bounds."
        )
    if getattr(model, "priors", None) is not None:
        raise ModelError(
            "certify fits its own Gaussian prior, whose KL divergence is exact. Leave out priors."
        )


def _family_of(y: pd.Series | None) -> str:
    assert y is not None
    if isinstance(y.dtype, pd.CategoricalDtype):
        return "bernoulli" if y.nunique() <= 2 else "categorical"
    return "bernoulli" if np.isin(y, [0, 1]).all() else "gaussian"


def _without_constants(rows: Part, design: FittedFormula, record: Record) -> str:
    """The end of a formula that removes each column from which the prior can learn nothing."""
    names = [name for name in design.columns if np.all(rows.table[name].nunique() == 1)]
    if names:
        record.note(f"Left out {listing(names)}, which did not vary in the prior's rows.")
    return "".join(f" - `{name}`" for name in names)


def _score(family: str, loss: Any, cap: Any, record: Record) -> Score:
    if not FAMILIES[family].has_levels:
        score, name = capped(loss, cap)
        record.choose(loss=name, cap=score.cap)
        return score
    if loss is not None or cap is not None:
        raise ModelError("A classifier is certified for its error rate. Leave out loss and cap.")
    record.choose(loss="error rate", cap=1.0)
    return Error()


def _certified(
    model: Regression | Network,
    score: Score,
    parts: tuple[Part, Part],
    whole: Rows,
    delta: float,
    rng: np.random.Generator,
    progress: Progress,
    record: Record,
) -> Certificate:
    (first, second), read = parts, Record()
    try:
        problem = first.bound_to(model, whole, read)
    except DataError as fault:
        raise DataError(f"Among the {plural(len(first.table), 'row')} that fit the prior: {fault}") from None
    classes = _classes(problem, first) if isinstance(score, Error) else None
    priors = training.learn_priors(problem, score, rng, progress)
    centre = Randomised(problem, score, priors.centre, np.zeros_like(priors.centre))

    # A row that the predictor cannot read counts as the largest loss, whatever the parameters.
    is_read = split.readable(problem, first, second, named_values(problem, priors.centre[None]))
    unread = float(second.units.shares[~is_read].sum())
    kept = second.keeping(second.units.frequency * is_read)
    shares = second.units.shares[is_read] / second.units.shares[is_read].sum()
    if unread:
        record.note(
            f"{plural(int((~is_read).sum()), 'row')} of the bound's had a level or value that the prior's rows "
            "lack, and counted as the largest loss. predict refuses such rows."
        )

    is_exact = not problem.parameters.opaque and FAMILIES[model.family].is_binary
    sampling, n = 0.0 if is_exact else _SAMPLING_SHARE * delta, second.units.count
    each = (delta - sampling) / training.BLURS.size
    budget = {"bound": each, "other candidate priors": delta - sampling - each}
    trained_on = split.for_training(problem, first, kept, model, whole)
    chosen, posterior = training.learn_posterior(trained_on, score, priors, (n, each), rng, progress)
    sd = priors.sds[chosen]
    covered = Randomised(problem, score, priors.centre + sd * posterior[0], sd * np.exp(posterior[1]))

    if is_exact:
        estimate = risk = min(1.0, float(shares @ covered.exact_errors(kept.table, read.choices["link"])))
    else:
        draws = int(np.clip(4e7 // covered.mean.size, 2000, 40_960))
        estimate = covered.sampled_risk(kept.table, shares, draws, rng, progress.stage("Measuring the risk"))
        risk, budget["sampled risk"] = bounds.monte_carlo(estimate, draws, sampling), sampling
        record.choose(risk_draws=draws)
    losses = np.ones(is_read.size)
    losses[is_read] = centre.losses(kept.table, rng)
    estimate, risk = (min(1.0, unread + (1 - unread) * value) for value in (estimate, risk))
    kl, cap = float(training.kl_divergence(posterior)), score.cap if isinstance(score, Capped) else 1.0
    if (bound := bounds.seeger(risk, kl, n, each)) >= 0.999:
        record.warn("The bound is the largest possible loss, so it is vacuous: it says nothing.")

    kind = f"{'network' if problem.parameters.opaque else 'linear'} {'regression' if classes is None else 'classifier'}"
    record.choose(
        **{name: read.choices[name] for name in ("family", "network") if name in read.choices},
        covers=f"the {kind} that draws fresh parameters from its posterior for every prediction",
        budget=budget,
        prior_rows=int(first.units.frequency.sum()),
        prior_sd=float(sd),
        estimated_risk=cap * estimate,
        holdout_risk=cap * float(second.units.shares @ losses),
    )
    holdout = _holdout(second, losses, delta, is_binary=classes is not None)
    return Certificate(
        cap * bound, cap * risk, kl, n, delta, cap * holdout, covered, centre, classes, record.as_info()
    )


def _holdout(rows: Part, losses: np.ndarray, delta: float, *, is_binary: bool) -> float:
    if is_binary and not rows.units.is_clustered:
        return bounds.holdout(round(float(rows.units.frequency @ losses)), rows.units.count, delta)
    return bounds.monte_carlo(min(1.0, float(rows.units.shares @ losses)), rows.units.count, delta)


def _classes(problem: Problem, rows: Part) -> pd.Index:
    """The response's own value for each class, in the order of their codes."""
    assert problem.regression is not None
    design = problem.regression.design
    y = (
        rows.table[design.response]
        if design.response in rows.table
        else design.build(rows.table, response=True).y
    )
    codes, examples = np.unique(problem.y[0], return_index=True)
    if codes.size < 2:
        raise DataError(f'The rows that fit the prior hold only one class of "{design.response}".')
    return pd.Index(np.asarray(y)[examples])
