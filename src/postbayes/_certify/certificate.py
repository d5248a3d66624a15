"""`certify` splits the rows, fits a prior and a posterior, and bounds the risk in a `Certificate`."""

import copy
import decimal
import warnings
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import numpy as np
import pandas as pd

from postbayes import bounds
from postbayes._certify import training
from postbayes._certify.predictors import BoundedLoss, RandomisedPredictor, choose_loss
from postbayes._certify.split import Part, Split, check_distinct
from postbayes._data.design_limits import DesignLimit
from postbayes._data.formulas import FittedFormula, without_trials
from postbayes._data.rows import Rows
from postbayes._engines.runtime.compiling import float64
from postbayes._engines.runtime.progress import Progress
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, FitWarning, ModelError, listing, plural
from postbayes._models.model import Capability
from postbayes._models.network.model import Network
from postbayes._models.regression.families import FAMILIES
from postbayes._models.regression.model import Regression
from postbayes._results import display
from postbayes._results.fitted_rows import Info
from postbayes._validation import checked_seed, number, seed_or_new

_SAMPLING_SHARE = 0.2
"""The share of delta that pays for the Monte Carlo error, where the empirical risk is found by sampling."""


@dataclass(frozen=True, eq=False, repr=False)
class Certificate:
    """A randomised predictor, and a bound on its mean loss over new rows from the same source.

    It is made by `certify`. For a classifier, `bound` is `bounds.seeger(risk, kl, n, budget["bound"])`; for a
    regression the same holds of both over the cap.

    Attributes:
        bound: With probability at least `1 - delta`, the predictor's true risk is at most this.
        risk: Its risk on the bound's rows or, where that is found by sampling, an upper bound on it.
        kl: The exact KL divergence from its posterior to its prior, in nats.
        n: The number of independent rows or clusters behind the bound, none of which the prior saw.
        delta: The chance that the bound is false.
        holdout_bound: A plain test-set bound, at the same `delta`, for another predictor: the prior's centre.
            It is often the lower of the two.
    """

    bound: float
    risk: float
    kl: float
    n: int
    delta: float
    holdout_bound: float
    _covered: RandomisedPredictor
    _centre: RandomisedPredictor
    _classes: pd.Index | None
    _info: Info

    @property
    def budget(self) -> dict[str, float]:
        """What each part of `delta` pays for."""
        return dict(self._info["budget"])

    @property
    def is_vacuous(self) -> bool:
        """Whether the bound is the largest possible loss, to three digits, and so says nothing."""
        return self.bound >= 0.999 * self._info["cap"]

    @property
    def info(self) -> dict[str, Any]:
        """The predictor that is covered, every choice that was made for the user, and every note and warning."""
        return copy.deepcopy(dict(self._info))

    def predict(self, new: Any, *, holdout: bool = False, seed: int | None = None) -> pd.Series:
        """The certified predictor's class or number for each row, from a fresh draw of its parameters.

        Averaging or voting over several calls gives a predictor that the certificate does not cover.

        Args:
            new: Rows in any form that `certify` takes. They need not hold the response.
            holdout: Use the deterministic predictor that `holdout_bound` covers.
            seed: By default it comes from the certificate's seed and the rows, so that a call can be repeated
                and yet other rows meet other draws.
        """
        predictor, table = self._centre if holdout else self._covered, read_new_rows(self, new)
        if not len(table):
            raise DataError("The table has no rows.")
        with float64():
            arrays = jax.tree.leaves(predictor.forecast(table, response=False).rows)
            checksum = zlib.crc32(b"".join(array.tobytes() for array in arrays))
            entropy = [self._info["seed"], checksum] if seed is None else checked_seed(seed)
            predictions = predictor.predict(table, np.random.default_rng(entropy))
        values = predictions if self._classes is None else self._classes.take(predictions)
        return pd.Series(values, table.index, name=predictor.regression.design.response)

    def __repr__(self) -> str:
        return describe_certificate(self)


def read_new_rows(certificate: Certificate, new: Any) -> pd.DataFrame:
    """The columns of new rows that a certificate's predictor reads."""
    return certificate._covered.regression.design.read(new, response=False)


def describe_certificate(certificate: Certificate, *, with_warnings: bool = True) -> str:
    """What a certificate claims, and what the claim rests on."""
    info, confidence = certificate.info, f"{100 * (1 - certificate.delta):.10g}%"
    spent = ", ".join(f"{share:.3g} for the {purpose}" for purpose, share in certificate.budget.items())
    lines = [
        f"With {confidence} confidence, the {info['loss']} on new rows is at most {_round_up(certificate.bound)}.",
        f"It covers {info['covers']}, as predict does. It does not cover their mean or their vote.",
        f"Risk on the bound's rows {_round_up(certificate.risk)}; KL {certificate.kl:.3g}; n = {certificate.n:,}. "
        f"The prior was fitted to {info['prior_rows']:,} other rows.",
        f"delta = {certificate.delta:g}: {spent}.",
        f"Holdout bound {_round_up(certificate.holdout_bound)}, at its own {confidence}, for the prior's centre: "
        "predict(new, holdout=True).",
        "Both assume independent rows from the source that new rows will come from, and that this was the "
        "only model and seed tried.",
        *display.remarks(None, info if with_warnings else {**info, "warnings": []}),
    ]
    heading = f"PAC-Bayes certificate for {info['model']} ({info['family']}); seed {info['seed']}"
    return f"{heading}\n\n{display.wrapped(lines)}"


def _round_up(value: float) -> str:
    """A value to three digits, rounded up, since a bound that is rounded down is no bound."""
    return f"{float(decimal.Context(3, decimal.ROUND_CEILING).create_decimal(repr(value))):g}"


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
    stated = _checked_model(model)
    unread = Rows.of(data, frequency=frequency, cluster=cluster, dropna=dropna)
    advice = "The bound needs independent units, so give the one column that separates them."
    if reason := DesignLimit("certify", ("cluster",), advice).refusal(unread.side):
        raise ModelError(reason)
    record, rng = Record({"seed": seed, "model": stated.formula}), np.random.default_rng(seed)
    with float64(), Progress(progress) as shown:
        given = stated._read(unread)
        formula, used = stated._parsed, stated._used_columns(given)
        formula.refuse_fixed_effects("certify")
        formula.refuse_smooths("certify")
        if FAMILIES[stated.family].is_partial:
            raise ModelError('certify bounds the loss of one new row, which has none under family "cox".')
        if not formula.is_plain:
            raise ModelError(
                "certify scores plain responses: it takes no parts, standard errors or censoring."
            )
        if FAMILIES[stated.family].is_ordinal:
            raise ModelError('certify bounds an error rate, which knows no order. Use family="categorical".')
        rows = Part(*given.usable(used, record, without_trials(formula, given.data)))
        # This reading of all the rows only finds faults in them. Nothing that it learns is kept.
        design, built = FittedFormula.learn(formula, rows.table, exclude=given.reserved, must_vary=False)
        assert built.y is not None
        if design.groups:
            raise ModelError(
                "A group term says that rows are not independent. Leave it out, and name the group with cluster=."
            )
        check_distinct(rows, used)
        split = Split.at_random(given, rows, prior_share, rng)

        family = FAMILIES[stated.family]
        if isinstance(model, str) and loss is None and cap is None:
            _, seen = FittedFormula.learn(formula, split.prior.table, exclude=given.reserved, must_vary=False)
            stated = replace(stated, family=_guess_family(seen.y))
            # A third label that only the bound's rows hold is no fault: it counts as an error.
            of_all_rows = FAMILIES[_guess_family(built.y)]
            family = of_all_rows if of_all_rows.is_multinomial else FAMILIES[stated.family]
        family.code(built.y, built.known, design.response, family.learn_levels(built.y, design.response))
        bounded_loss = choose_loss(FAMILIES[stated.family], loss, cap, record)
        if getattr(stated, "module", None) is not None:
            record.note(
                "The prior was trained from the module's own weights. If they had been fitted to any of these "
                "rows, both bounds are false."
            )
        stated = replace(stated, formula=_without_constants(stated.formula, design, split.prior, record))
        certificate = _fit_and_bound(stated, bounded_loss, split, delta, rng, shown, record)
    for message in record.warnings:
        warnings.warn(message, FitWarning, stacklevel=2)
    return certificate


def _checked_model(model: Any) -> Regression | Network:
    if isinstance(model, str):
        return Regression(model)
    if not (getattr(type(model), "_has_formula", False) and Capability.PARAMETERS in model._offers):
        raise ModelError(
            f"certify takes a formula, a Regression or a Network, not {type(model).__name__}. It must fit the "
            "predictor itself, to know which rows the prior has seen. For bounds on your own, use pb.bounds."
        )
    if getattr(model, "priors", None) is not None:
        raise ModelError(
            "certify fits its own Gaussian prior, whose KL divergence is exact. Leave out priors."
        )
    return model


def _guess_family(y: pd.Series | None) -> str:
    assert y is not None
    if isinstance(y.dtype, pd.CategoricalDtype):
        return "bernoulli" if y.nunique() <= 2 else "categorical"
    return "bernoulli" if np.isin(y, [0, 1]).all() else "gaussian"


def _without_constants(formula: str, design: FittedFormula, rows: Part, record: Record) -> str:
    """The formula less each column that is constant in the prior's rows, which can teach nothing of it."""
    names = [name for name in design.columns if np.all(rows.table[name].nunique() == 1)]
    if names:
        record.note(f"Left out {listing(names)}, which did not vary in the prior's rows.")
    return formula + "".join(f" - `{name}`" for name in names)


def _fit_and_bound(
    model: Regression | Network,
    loss: BoundedLoss,
    split: Split,
    delta: float,
    rng: np.random.Generator,
    progress: Progress,
    record: Record,
) -> Certificate:
    """Fit the prior and the posterior, and apply Seeger's bound. Risks are in units of the cap until the end."""
    family, units, binding = FAMILIES[model.family], split.bound.units, Record()
    problem, n = split.bind_prior_rows(model, binding), units.count
    classes = split.classes(problem) if family.has_levels else None
    priors = training.learn_priors(problem, loss, rng, progress)
    centre = RandomisedPredictor(problem, loss, priors.centre, np.zeros_like(priors.centre))

    # A row that the predictor cannot read counts as the largest loss, whatever the parameters.
    is_read = split.readable_rows(centre)
    readable = split.bound.with_frequency(units.frequency * is_read)
    shares, unread_share = units.shares[is_read] / units.shares[is_read].sum(), units.shares[~is_read].sum()
    if unread_share:
        record.note(
            f"{plural(int((~is_read).sum()), 'row')} of the bound's had a level or value that the prior's rows "
            "lack, and counted as the largest loss. predict refuses such rows."
        )

    # By the union bound, each candidate prior and a sampled risk take a part of delta.
    has_exact_risk = family.is_binary and not problem.parameters.opaque
    sampling_delta = 0.0 if has_exact_risk else _SAMPLING_SHARE * delta
    bound_delta = (delta - sampling_delta) / training.OUTPUT_SDS.size
    budget = {"bound": bound_delta, "other candidate priors": delta - sampling_delta - bound_delta}
    bound_problem = split.bind_for_training(model, problem, readable)
    sd, posterior = training.learn_posterior(bound_problem, loss, priors, n, bound_delta, rng, progress)
    shift, log_sd = posterior
    covered = RandomisedPredictor(problem, loss, priors.centre + sd * shift, sd * np.exp(log_sd))

    if has_exact_risk:
        estimate = risk = min(1.0, float(shares @ covered.exact_errors(readable.table)))
    else:
        draws = int(np.clip(4e7 // covered.mean.size, 2000, 40_960))
        estimate = covered.sampled_risk(readable.table, shares, draws, rng, progress)
        risk, budget["sampled risk"] = bounds.monte_carlo(estimate, draws, sampling_delta), sampling_delta
        record.choose(risk_draws=draws)
    estimate, risk = (min(1.0, float(unread_share + (1 - unread_share) * part)) for part in (estimate, risk))
    kl = float(training.kl_divergence(posterior))
    bound = bounds.seeger(risk, kl, n, bound_delta)
    if bound >= 0.999:
        record.warn("The bound is the largest possible loss, so it is vacuous: it says nothing.")

    holdout_losses = np.ones(is_read.size)
    holdout_losses[is_read] = centre.losses(readable.table, rng)
    holdout_risk = float(units.shares @ holdout_losses)
    if family.has_levels and not units.is_clustered:  # The number of errors is then binomial.
        holdout = bounds.holdout(round(float(units.frequency @ holdout_losses)), n, delta)
    else:
        holdout = bounds.monte_carlo(min(1.0, holdout_risk), n, delta)

    form = "network" if problem.parameters.opaque else "linear"
    purpose = "classifier" if family.has_levels else "regression"
    record.choose(
        **{name: binding.choices[name] for name in ("family", "network") if name in binding.choices},
        covers=f"the {form} {purpose} that draws fresh parameters from its posterior for every prediction",
        budget=budget,
        prior_rows=split.prior.units.observations,
        prior_sd=float(sd),
        estimated_risk=loss.cap * estimate,
        holdout_risk=loss.cap * holdout_risk,
    )
    bound, risk, holdout = loss.cap * bound, loss.cap * risk, loss.cap * holdout
    return Certificate(bound, risk, kl, n, delta, holdout, covered, centre, classes, record.as_info())
