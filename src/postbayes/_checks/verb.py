"""Run every check on a posterior."""

import math
from dataclasses import replace

from postbayes._checks import computation, model, networks, prior
from postbayes._checks.findings import ASSUMPTIONS, UNCHECKED, WARNED, Finding, inapplicable
from postbayes._checks.model import Judgement
from postbayes._checks.result import Check
from postbayes._engines.runtime.compiling import float64
from postbayes._errors import ModelError, plural
from postbayes._results import display
from postbayes._results.posterior import Posterior
from postbayes._updates.base import Fitted
from postbayes._updates.gibbs import Robust
from postbayes.losses._base import DISCOUNTED

_NO_ROWS = "it needs the fitted rows, and this fit was loaded without them: use load(path, data=rows)"
_PARTITIONED = "it needs all the rows in memory, and this fit read them in partitions"
_NOT_GIBBS = "it reweights draws of prior × exp(−rate × loss), which these are not"
_NO_PARAMETERS = "it is for models with a prior and a likelihood on a few parameters"


def check(posterior: Posterior) -> Check:
    """Find out whether the model (A1), the prior (A2) or the computation (A3) lets a posterior down.

    The model is judged by its ordinary log-loss fit, whatever the update was. A fault that the update already
    allows for is only a note. A warning of the fit itself, and a model that cannot be checked, are no pass. The
    same posterior always gives the same answer.

    Examples:
        >>> import postbayes as pb
        >>> result = pb.check(pb.fit("y ~ 1", {"y": [*range(30), 200]}, seed=1))
        >>> result.ok, result.outliers, result.advice
        (False, [30], Robust())
    """
    if not isinstance(posterior, Posterior):
        raise ModelError(f"check takes the Posterior that fit returns, not {type(posterior).__name__}.")
    judgement = _examined(posterior)
    findings = [*judgement.findings, *_unchecked(judgement.findings)]
    told = " ".join(each.text for each in findings if each.is_alarm)
    warnings = [text for text in posterior._result.info["warnings"] if text not in told]
    findings += [Finding(WARNED, math.nan, "warn", text, "A3") for text in warnings]
    return Check(
        tuple(findings),
        tuple(judgement.outliers),
        judgement.advice,
        display.heading(posterior._result.info)[0],
    )


def _unchecked(findings: list[Finding]) -> list[Finding]:
    """An alarm, if nothing has compared the rows with the model."""
    about_model = [each for each in findings if each.assumption == "A1"]
    if any(each.verdict != "not applicable" and each.sees_rows for each in about_model):
        return []
    reasons = [each.text for each in about_model if each.check == "outlying rows"]
    text = " ".join(["Nothing here shows whether the model suits the rows.", *reasons])
    return [Finding(UNCHECKED, math.nan, "warn", text, "A1")]


def _examined(posterior: Posterior) -> Judgement:
    """The findings of every check that suits this kind of fit."""
    info, rows = posterior._result.info, posterior._result.rows
    fitted = rows.fitted("check") if rows.are_available else None
    findings = computation.examine(posterior._result.diagnostics, info)
    findings += [
        Finding(name, each["value"], each["verdict"], each["text"], each["assumption"])
        for name, each in info.get("quality", {}).items()
    ]
    if (sample := posterior._result.rows.sample) is not None:
        return _on_sample(sample, findings)
    if fitted is None:
        reason, made = (
            _NO_ROWS if posterior._result.has_parameters else _NO_PARAMETERS,
            {each.check for each in findings},
        )
        reason = _PARTITIONED if posterior._result.rows.are_partitioned else reason
        findings += [inapplicable(name, reason) for name in ASSUMPTIONS if name not in made]
        if (
            (discounted := posterior._result.rows.discounted())
            and discounted.rows
            and posterior._result.has_parameters
        ):
            text = f"The fit discounted {discounted}."
            findings.append(Finding("discounted rows", discounted.rows, "note", text, "A1", sees_rows=False))
        advice = Robust() if info.get("advice") == repr(Robust()) else None
        return Judgement(findings, list(info.get("outliers", ())), advice)

    with float64():
        if not fitted.is_gibbs:
            findings.append(inapplicable("prior sensitivity", _NOT_GIBBS))
        elif any(each.verdict == "fail" for each in findings):
            findings.append(inapplicable("prior sensitivity", "it reads the draws, which cannot be trusted"))
        else:
            findings.append(prior.examine(fitted, posterior._result.draws))
        if fitted.task.problem.has_density:
            judgement = (networks if "opaque" in info else model).examine(fitted)
        else:
            discounted = posterior.weights.loc[lambda weights: weights < DISCOUNTED].index.tolist()
            judgement = replace(
                model.skipped("the model has no likelihood to judge the rows by"), outliers=discounted
            )
    return replace(judgement, findings=[*findings, *judgement.findings])


def _on_sample(sample: Fitted, findings: list[Finding]) -> Judgement:
    """Judge a fit by partitions from the random sample of its rows that it keeps."""
    with float64():
        judgement = model.examine(sample)
    count = sample.task.problem.count
    text = f"The model was judged on a sample of {plural(count, 'row')}, and outliers are listed only from those."
    rest = [
        Finding("rows checked", count, "note", text, "A1", sees_rows=False),
        inapplicable("prior sensitivity", _PARTITIONED),
    ]
    return replace(judgement, findings=[*findings, *judgement.findings, *rest])
