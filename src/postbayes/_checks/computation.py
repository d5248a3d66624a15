"""A3: did the sampler converge? It reads only what a saved fit keeps."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from postbayes._checks.findings import Finding, inapplicable
from postbayes._errors import listing

_BROKEN = "Do not rely on these draws: take more, and look for several modes or an improper posterior."


def examine(diagnostics: pd.DataFrame, info: Mapping[str, Any]) -> list[Finding]:
    """Judge R-hat, the effective sample size and the divergences."""
    divergences = _divergences(info.get("sampler", {}), info["draws"])
    if "r_hat" not in diagnostics:
        reason = "these draws do not come from Markov chains"
        return [inapplicable("R-hat", reason), inapplicable("effective sample size", reason), divergences]
    # A quantity that is constant by construction has no measures, and does not count.
    varying = diagnostics.dropna(how="all")
    if varying.empty:
        return [Finding("R-hat", np.inf, "fail", f"The sampler never moved. {_BROKEN}"), divergences]
    sizes = np.minimum(varying["ess_bulk"].to_numpy(), varying["ess_tail"].to_numpy())
    return [
        _r_hat(varying.index, np.nan_to_num(varying["r_hat"].to_numpy(), nan=np.inf, posinf=np.inf)),
        _size(varying.index, np.nan_to_num(sizes)),
        divergences,
    ]


def _r_hat(names: pd.Index, values: np.ndarray) -> Finding:
    worst = values.max()
    if worst <= 1.01:
        return Finding("R-hat", worst, "pass", "The chains agree.")
    found = f"R-hat is up to {worst:.3f}, for {listing(names[values > 1.01], 4)}."
    if worst > 1.05:
        return Finding("R-hat", worst, "fail", f"The chains disagree: {found} {_BROKEN}")
    return Finding("R-hat", worst, "warn" if worst > 1.02 else "note", f"{found} Ask for more draws.")


def _size(names: pd.Index, values: np.ndarray) -> Finding:
    name, least = "effective sample size", values.min()
    if least >= 400:
        return Finding(name, least, "pass", f"The draws are worth at least {least:.0f} independent ones.")
    text = (
        f"The draws of {listing(names[values < 400], 4)} are worth as few as {least:.0f} independent ones, "
        "and 400 are needed. Ask for more draws."
    )
    return Finding(name, least, "fail" if least < 100 else "warn", text)


def _divergences(sampler: Mapping[str, Any], draws: int) -> Finding:
    name, cure = "divergences", "Use tighter priors, or a non-centred form of the model."
    if name not in sampler:
        return inapplicable(name, "only NUTS can diverge, and it was not used")
    if count := sampler[name]:
        text = f"{count} of {draws} transitions diverged, so part of the posterior may be missed. {cure}"
        return Finding(name, count, "fail" if count > 0.01 * draws else "warn", text)
    if (energy := sampler.get("e_bfmi", 1)) < 0.3:
        return Finding(
            name, 0, "note", f"None, but the tails are explored slowly (E-BFMI {energy:.2f}). {cure}"
        )
    if (share := sampler.get("share_at_max_depth", 0)) > 0.01:
        return Finding(name, 0, "note", f"None, but {share:.0%} of the trajectories were cut short. {cure}")
    return Finding(name, 0, "pass", "No transition diverged.")
