"""Agreement with four reference posteriors of posteriordb (https://github.com/stan-dev/posteriordb).

    python benchmarks/posteriordb.py FOLDER

FOLDER holds one JSON file for each, named as in posteriordb, with `data` and `reference.parameters`. Each
parameter has its `exact_mean` and `exact_sd`, and its `term` in the formula if there is one.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpyro
import numpyro.distributions as dist

import postbayes as pb


def eight_schools(y: Any, sigma: Any) -> None:
    mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("school", len(y)):
        theta = numpyro.deterministic("theta", mu + tau * numpyro.sample("z", dist.Normal()))
        numpyro.sample("y", dist.Normal(theta, sigma), obs=y)


KIDIQ = dict.fromkeys(["Intercept", "mom_hs", "mom_iq", "mom_hs:mom_iq"], "flat") | {
    "sigma": dist.HalfCauchy(2.5)
}
KILPISJARVI = {"Intercept": dist.Normal(9.31290322580645, 100), "x": dist.Normal(0, 1 / 30), "sigma": "flat"}
MESQUITE = (
    "log(weight) ~ log(diam1) + log(diam2) + log(canopy_height) + log(total_height) + log(density) + group"
)
MODELS = {
    "kidiq-kidscore_interaction": pb.Regression("kid_score ~ mom_hs * mom_iq", priors=KIDIQ),
    "mesquite-logmesquite": pb.Regression(MESQUITE, priors="flat"),
    "kilpisjarvi_mod-kilpisjarvi": pb.Regression("y ~ x", priors=KILPISJARVI),
    "eight_schools-eight_schools_noncentered": eight_schools,
}

if __name__ == "__main__":
    print("| Posterior | Engine | Worst mean, in sds | Worst sd |\n|---|---|---|---|")
    worst = 0.0
    for name, model in MODELS.items():
        stored = json.loads(Path(sys.argv[1], f"{name}.json").read_text())
        posterior = pb.fit(model, stored["data"], seed=0)
        summary = posterior.summary().rename(index={f"theta[{j}]": f"theta[{j + 1}]" for j in range(8)})
        pairs = [
            (summary.loc[each.get("term", key)], each)
            for key, each in stored["reference"]["parameters"].items()
        ]
        means = max(abs(ours["mean"] - exact["exact_mean"]) / exact["exact_sd"] for ours, exact in pairs)
        sds = max(abs(ours["sd"] / exact["exact_sd"] - 1) for ours, exact in pairs)
        print(f"| {name} | {posterior.info['engine']} | {means:.3f} | {sds:.1%} |")
        worst = max(worst, means, sds)
    print(f"\nThe target of 0.1 sd and 10% is {'met' if worst < 0.1 else 'MISSED'}.")
