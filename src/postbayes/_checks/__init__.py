"""What can be asked of a finished fit: `check`, `compare` and `influence`.

`checking` runs the checks, which answer with `findings`. Each tests one assumption of Bayes' rule:

- A1, the model: `model` joins the tests in `information` and `predictive`, which are made on the `ordinary` fit.
  So are those of `independence`, which takes likely times and units from `columns`, and applies the tests in
  `correlation` to the `linearised` fit. `curves` stands in for a smooth's coefficients.
  `slopes_by_level` tests an ordinal response's proportional odds.
  `zeros` and `limits` look for piles of responses, and `event_times` tests a censored fit's events over time.
  A regression with group terms has tests of its own, in `mixed`, and so has Cox's model, in `cox`.
- A2, the prior: `prior`.
- A3, the computation: in `checking` itself, since it reads only the fit's diagnostics.

`compare` lays fits side by side, with their `scores`.
"""

from postbayes._checks.checking import check
from postbayes._checks.findings import Check

__all__ = ["Check", "check"]
