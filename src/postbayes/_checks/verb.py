"""Run every check on a posterior."""

from dataclasses import replace

from postbayes._checks import computation, model, networks, prior
from postbayes._checks.findings import ASSUMPTIONS, Finding, inapplicable
from postbayes._checks.result import Check
from postbayes._errors import ModelError, plural
from postbayes._gibbs.shape import DISCOUNTED
from postbayes._posterior import display
from postbayes._posterior.posterior import Posterior
from postbayes._runtime.compiling import float64
from postbayes._updates.base import Fitted
from postbayes._updates.gibbs import Robust

_NO_ROWS = "it needs the fitted rows, and this fit was loaded without them: use load(path, data=rows)"
_APART = "it needs all the rows in memory, and this fit read them in partitions"
_NOT_GIBBS = "it reweights draws of prior × exp(−rate × loss), which these are not"
_NO_PROBLEM = "it is for models with a prior and a likelihood on a few parameters"


def check(posterior: Posterior) -> Check:
    """Find out whether the model (A1), the prior (A2) or the computation (A3) lets a posterior down.

    The model is judged by its ordinary log-loss fit, whatever the update was. A fault that the update already
    allows for is only a note. The same posterior always gives the same answer.

    Examples:
        >>> import postbayes as pb
        >>> result = pb.check(pb.fit("y ~ 1", {"y": [*range(30), 200]}, seed=1))
        >>> result.ok, result.outliers, result.advice
        (False, [30], Robust())
    """
    if not isinstance(posterior, Posterior):
        raise ModelError(f"check takes the Posterior that fit returns, not {type(posterior).__name__}.")
    info, fitted = posterior._info, posterior._fitted("check") if posterior._has_rows else None
    findings = computation.examine(posterior._outcome.diagnostics, info)
    findings += [
        Finding(name, each["value"], each["verdict"], each["text"], each["assumption"])
        for name, each in info.get("quality", {}).items()
    ]
    heading = display.heading(info)[0]
    if (sample := posterior._outcome.sample) is not None:
        return _on_sample(sample, findings, heading, len(info["warnings"]))
    if fitted is None:
        reason, made = _NO_PROBLEM if posterior._alone else _NO_ROWS, {each.check for each in findings}
        reason = _APART if posterior._is_apart else reason
        findings += [inapplicable(name, reason) for name in ASSUMPTIONS if name not in made]
        advice = Robust() if info.get("advice") == repr(Robust()) else None
        return Check(tuple(findings), tuple(info.get("outliers", ())), advice, heading, len(info["warnings"]))

    with float64():
        if not fitted.is_gibbs:
            findings.append(inapplicable("prior sensitivity", _NOT_GIBBS))
        elif any(each.verdict == "fail" for each in findings):
            findings.append(inapplicable("prior sensitivity", "it reads the draws, which cannot be trusted"))
        else:
            findings.append(prior.examine(fitted, posterior._outcome.draws))
        if fitted.task.problem.has_density:
            judgement = (networks if "opaque" in info else model).examine(fitted)
        else:
            discounted = posterior.weights.loc[lambda weights: weights < DISCOUNTED].index.tolist()
            judgement = replace(
                model.skipped("the model has no likelihood to judge the rows by"), outliers=discounted
            )
    findings += judgement.findings
    return Check(tuple(findings), tuple(judgement.outliers), judgement.advice, heading, len(info["warnings"]))


def _on_sample(sample: Fitted, findings: list[Finding], heading: str, warnings: int) -> Check:
    """Judge a fit by partitions from the random sample of its rows that it keeps."""
    with float64():
        judgement = model.examine(sample)
    count = sample.task.problem.count
    text = f"The model was judged on a sample of {plural(count, 'row')}, and outliers are listed only from those."
    rest = [Finding("rows checked", count, "note", text, "A1"), inapplicable("prior sensitivity", _APART)]
    found = (*findings, *judgement.findings, *rest)
    return Check(found, tuple(judgement.outliers), judgement.advice, heading, warnings)
