"""`check`: run every check that suits a fit. Those of the computation (A3) are here too."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from postbayes._checks.cox import judge_frailty, judge_hazards
from postbayes._checks.findings import ASSUMPTIONS, UNCHECKED, WARNED, Check, Finding, Judgement, inapplicable
from postbayes._checks.independence import given_design
from postbayes._checks.limits import check_limits
from postbayes._checks.mixed.fit import MixedFit
from postbayes._checks.mixed.judging import judge_mixed, judge_other_update
from postbayes._checks.model import calibrated, judge_model, judge_network, skip_model
from postbayes._checks.ordinary import draws_of_objective
from postbayes._checks.prior import check_mixed_prior, check_prior
from postbayes._engines.runtime.compiling import float64
from postbayes._engines.runtime.record import Record
from postbayes._errors import ModelError, listing, plural
from postbayes._objective.mixed.calibration import Clusters
from postbayes._results import display
from postbayes._results.fitted_rows import Info
from postbayes._results.posterior import Posterior
from postbayes._results.result import Result, Source
from postbayes._updates.base import Fitted, Update
from postbayes._updates.gibbs import Calibrated, Robust
from postbayes.losses._base import DISCOUNTED

_NO_ROWS = "it needs the fitted rows, and this fit was loaded without them: use load(path, data=rows)"
_PARTITIONED = "it needs all the rows in memory, and this fit read them in partitions"
_NOT_GIBBS = "it reweights draws of prior × exp(−rate × loss), which these are not"
_NO_PARAMETERS = "it is for models with a prior and a likelihood on a few parameters"
_UNTRUSTED = "it reads the draws, which cannot be trusted"
_BROKEN = "Do not rely on these draws: take more, and look for several modes or an improper posterior."


def check(posterior: Posterior) -> Check:
    """Find out whether the model (A1), the prior (A2) or the computation (A3) lets a posterior down.

    The model is judged by its ordinary log-loss fit, whatever the update was. A fault that the update already
    allows for is only a note. A warning of the fit itself, and a model that cannot be checked, are no pass. The
    same posterior always gives the same answer.

    Independence is tested too: along a time or the order of the rows, and within any column that looks like a unit.
    Columns that the formula does not read are searched as well. With group terms it also looks for slopes that vary
    by group, uneven noise and outlying groups.

    Examples:
        >>> import postbayes as pb
        >>> result = pb.check(pb.fit("y ~ 1", {"y": [*range(30), 200]}, seed=1))
        >>> result.ok, result.outliers, result.advice
        (False, [30], Robust())
    """
    if not isinstance(posterior, Posterior):
        raise ModelError(f"check takes the Posterior that fit returns, not {type(posterior).__name__}.")
    result = posterior._result
    findings = check_convergence(result.diagnostics, result.info)
    for name, stored in result.info.get("quality", {}).items():
        findings.append(
            Finding(name, stored["value"], stored["verdict"], stored["text"], stored["assumption"])
        )

    with float64():
        if result.rows.sample is not None:
            judgement = _judge_sample(result.rows.sample, result.source)
        elif result.rows.are_available:
            judgement = _judge_with_rows(result, findings)
        else:
            judgement = _judge_without_rows(result, findings)
    findings += judgement.findings
    findings += _alarm_if_unchecked(findings)

    already_told = " ".join(finding.text for finding in findings if finding.is_alarm)
    warnings = [text for text in result.info["warnings"] if text not in already_told]
    findings += [Finding(WARNED, math.nan, "warn", text, "A3") for text in warnings]
    advice = judgement.advice or _update_for_design(result)
    design = judgement.design or given_design(result.source.rows)
    heading = f"Checks of the {display.heading(result.info)[0]}"
    return Check(tuple(findings), tuple(judgement.outliers), advice, design, heading)


def _update_for_design(result: Result) -> Update | None:
    """The update that would use the design, if this fit was given one and has a fixed rate, which ignores it."""
    if not result.source.rows.has_design or not result.has_parameters or "calibration" in result.info:
        return None
    if not result.rows.are_available:
        return Calibrated() if result.source.update and result.source.update._is_bayes else None
    mixed = MixedFit.of(result)
    if mixed is not None:
        return Calibrated() if Clusters.of(mixed.model, mixed.task.problem.units, Record()) else None
    fitted = result.rows.fitted("check")
    can_calibrate = fitted.is_gibbs and not fitted.task.problem.has_latent_values
    return calibrated(fitted.task.loss) if can_calibrate else None


def _judge_with_rows(result: Result, earlier: list[Finding]) -> Judgement:
    """Judge the prior and the model, after the `earlier` checks of the computation."""
    has_failed = any(finding.verdict == "fail" for finding in earlier)
    has_sandwich = result.info.get("calibration", "").startswith("sandwich")
    mixed = MixedFit.of(result)
    if mixed is not None:
        prior = inapplicable("prior sensitivity", _UNTRUSTED) if has_failed else check_mixed_prior(mixed)
        model = judge_mixed(mixed.task, mixed, result.source, is_calibrated=has_sandwich)
        return model._replace(findings=[prior, *check_limits(mixed.task.problem), *model.findings])

    fitted = result.rows.fitted("check")
    # With one parameter, a sandwich may leave no trace in the objective but its rate.
    if has_sandwich:
        fitted = replace(fitted, is_calibrated=True)
    if not fitted.is_gibbs:
        prior = inapplicable("prior sensitivity", _NOT_GIBBS)
    elif has_failed:
        prior = inapplicable("prior sensitivity", _UNTRUSTED)
    else:
        prior = check_prior(fitted, draws_of_objective(fitted, result.draws))

    problem = fitted.task.problem
    if problem.is_partial and problem.has_latent_values:
        model = judge_frailty(fitted, result.draws)
    elif problem.is_partial:
        model = judge_hazards(fitted, result.source, result.rows.weights())
    elif problem.regression is not None and problem.regression.design.groups:
        model = judge_other_update(fitted, result.source)
    elif problem.has_density:
        model = judge_network(fitted) if problem.parameters.opaque else judge_model(fitted, result.source)
    else:
        weights = result.rows.weights()
        model = skip_model("the model has no likelihood to judge the rows by")
        model = model._replace(outliers=weights.loc[weights < DISCOUNTED].index.tolist())
    return model._replace(findings=[prior, *check_limits(problem), *model.findings])


def _judge_sample(sample: Fitted, source: Source) -> Judgement:
    """Judge a fit by partitions from the random sample of its rows that it keeps."""
    model, count = judge_model(sample, source), sample.task.problem.count
    text = f"The model was judged on a sample of {plural(count, 'row')}, and outliers are listed only from those."
    note = Finding("rows checked", count, "note", text, "A1", sees_rows=False)
    prior = inapplicable("prior sensitivity", _PARTITIONED)
    return model._replace(findings=[*check_limits(sample.task.problem), *model.findings, note, prior])


def _judge_without_rows(result: Result, earlier: list[Finding]) -> Judgement:
    """Say why the remaining checks cannot be made, and pass on what the fit itself recorded."""
    reason = _NO_ROWS if result.has_parameters else _NO_PARAMETERS
    if result.rows.are_partitioned:
        reason = _PARTITIONED
    made = {finding.check for finding in earlier}
    findings = [inapplicable(name, reason) for name in ASSUMPTIONS if name not in made]
    discounted = result.rows.discounted()
    if result.has_parameters and discounted is not None and discounted.rows:
        text = f"The fit discounted {discounted}."
        findings.append(Finding("discounted rows", discounted.rows, "note", text, "A1", sees_rows=False))
    advice = Robust() if result.info.get("advice") == repr(Robust()) else None
    return Judgement(findings, result.info.get("outliers", ()), advice)


def _alarm_if_unchecked(findings: list[Finding]) -> list[Finding]:
    """An alarm, if no check has compared the rows with the model."""
    about_model = [finding for finding in findings if finding.assumption == "A1"]
    if any(finding.verdict != "not applicable" and finding.sees_rows for finding in about_model):
        return []
    reasons = [finding.text for finding in about_model if finding.check == "outlying rows"]
    text = " ".join(["Nothing here shows whether the model suits the rows.", *reasons])
    return [Finding(UNCHECKED, math.nan, "warn", text, "A1")]


# A3: did the sampler converge? These checks read only what a saved fit keeps.


def check_convergence(diagnostics: pd.DataFrame, info: Info) -> list[Finding]:
    """Judge R-hat, the effective sample size and the divergences."""
    divergences = _check_divergences(info.get("sampler", {}), info["draws"])
    if "r_hat" not in diagnostics:
        reason = "these draws do not come from Markov chains"
        return [inapplicable("R-hat", reason), inapplicable("effective sample size", reason), divergences]
    # A quantity that is constant by construction has no measures, and does not count.
    varying = diagnostics.dropna(how="all")
    if varying.empty:
        return [Finding("R-hat", np.inf, "fail", f"The sampler never moved. {_BROKEN}"), divergences]
    r_hat = np.nan_to_num(varying["r_hat"].to_numpy(), nan=np.inf, posinf=np.inf)
    ess = np.nan_to_num(np.minimum(varying["ess_bulk"].to_numpy(), varying["ess_tail"].to_numpy()))
    return [_check_r_hat(varying.index, r_hat), _check_ess(varying.index, ess), divergences]


def _check_r_hat(names: pd.Index, r_hat: np.ndarray) -> Finding:
    worst = r_hat.max()
    if worst <= 1.01:
        return Finding("R-hat", worst, "pass", "The chains agree.")
    text = f"R-hat is up to {worst:.3f}, for {listing(names[r_hat > 1.01], 4)}."
    if worst > 1.05:
        return Finding("R-hat", worst, "fail", f"The chains disagree: {text} {_BROKEN}")
    return Finding("R-hat", worst, "warn" if worst > 1.02 else "note", f"{text} Ask for more draws.")


def _check_ess(names: pd.Index, ess: np.ndarray) -> Finding:
    name, least = "effective sample size", ess.min()
    if least >= 400:
        return Finding(name, least, "pass", f"The draws are worth at least {least:.0f} independent ones.")
    text = (
        f"The draws of {listing(names[ess < 400], 4)} are worth as few as {least:.0f} independent ones, "
        "and 400 are needed. Ask for more draws."
    )
    return Finding(name, least, "fail" if least < 100 else "warn", text)


def _check_divergences(sampler: Mapping[str, float], draws: int) -> Finding:
    name, cure = "divergences", "Use tighter priors, or a non-centred form of the model."
    if name not in sampler:
        return inapplicable(name, "only a Hamiltonian sampler can diverge, and none was used")
    count, e_bfmi, cut_short = sampler[name], sampler.get("e_bfmi", 1), sampler.get("share_at_max_depth", 0)
    if count:
        text = f"{count} of {draws} transitions diverged, so part of the posterior may be missed. {cure}"
        return Finding(name, count, "fail" if count > 0.01 * draws else "warn", text)
    if e_bfmi < 0.3:
        text = f"None, but the tails are explored slowly (E-BFMI {e_bfmi:.2f}). {cure}"
        return Finding(name, 0, "note", text)
    if cut_short > 0.01:
        text = f"None, but {cut_short:.0%} of the trajectories were cut short. {cure}"
        return Finding(name, 0, "note", text)
    return Finding(name, 0, "pass", "No transition diverged.")
