"""Check a response against its family, and code it as numbers."""

import numpy as np
import pandas as pd

from postbayes._data.units import other_values
from postbayes._errors import DataError, ModelError, listing
from postbayes._models.regression.families import FAMILIES, LINKS

MOST_CATEGORIES = 100

_NO_YES = {"no": "yes", "n": "y", "false": "true", "f": "t", "failure": "success", "negative": "positive"}


def learn_levels(y: pd.Series, family: str, label: str) -> tuple[str, ...]:
    """The categories of a binary or categorical response, the baseline first; otherwise none."""
    kind = FAMILIES[family].response
    if kind not in ("binary", "category"):
        return ()
    found = tuple(_labels(y).remove_unused_categories().categories)
    if kind == "category":
        if not 2 <= len(found) <= MOST_CATEGORIES:
            raise DataError(
                f'Family "categorical" needs 2 to {MOST_CATEGORIES} categories, but "{label}" has '
                f"{len(found)}: {listing(found)}."
            )
        return found
    if not isinstance(y.dtype, pd.CategoricalDtype):
        return ("False", "True") if pd.api.types.is_bool_dtype(y) else ("0", "1")
    if len(found) == 1 and len(y.cat.categories) == 2:
        found = tuple(_labels(y).categories)
    if len(found) != 2:
        advice = 'Use family="categorical".' if len(found) > 2 else "Code it as 0 or 1."
        raise DataError(f'Family "{family}" needs two labels, but "{label}" has {listing(found)}. {advice}')
    return found[::-1] if _NO_YES.get(found[1].casefold()) == found[0].casefold() else found


def code(
    y: pd.Series, trials: np.ndarray | None, family: str, label: str, levels: tuple[str, ...]
) -> np.ndarray:
    """The response as the numbers that its distribution scores."""
    kind = FAMILIES[family].response
    if (trials is not None) != (kind == "successes"):
        raise ModelError(
            'Family "binomial" goes with a left side such as cbind(successes, failures) or '
            f'successes | trials(n), but the family is "{family}" and the left side is "{label}". '
            'For a response of 0 and 1 use family="bernoulli".'
        )
    is_text = isinstance(y.dtype, pd.CategoricalDtype)
    if kind == "category" or (
        kind == "binary" and (is_text or levels not in [("0", "1"), ("False", "True")])
    ):
        codes = pd.Index(levels).get_indexer(np.asarray(_labels(y)))
        _require(codes >= 0, y, family, label, f"one of {listing(levels)}")
        return codes.astype(np.int64 if kind == "category" else float)
    if is_text:
        better = "bernoulli" if y.nunique() == 2 else "categorical"
        raise DataError(
            f'Family "{family}" needs numbers, but "{label}" holds the labels {listing(y.cat.categories)}. '
            f'Use Regression(formula, family="{better}") (--family {better}).'
        )
    values = y.to_numpy(dtype=float)
    whole = (values >= 0) & (values == np.floor(values))
    if kind == "positive":
        _require(values > 0, y, family, label, "positive values")
    elif kind == "binary":
        _require(whole & (values <= 1), y, family, label, "0 and 1, False and True, or two labels")
    elif kind == "count":
        advice = " If these are rates, model the count and add offset(log(exposure))."
        _require(whole, y, family, label, "whole counts of 0 or more", advice)
    elif trials is not None:
        check_trials(trials, y.index, label)
        _require(whole & (values <= trials), y, family, label, "whole counts from 0 to the number of trials")
    return values


def check_trials(trials: np.ndarray, index: pd.Index, label: str) -> None:
    """Refuse numbers of trials that are not whole."""
    whole = (trials >= 0) & (trials == np.floor(trials))
    _require(whole, pd.Series(trials, index), "binomial", label, "whole numbers of trials")


def linearised(y: np.ndarray, trials: np.ndarray | None, family: str, link: str) -> np.ndarray:
    """A rough image of the response on the scale of the linear predictor, for starts and default priors."""
    kind = FAMILIES[family].response
    if family == "lognormal":
        return np.log(y)
    if kind in ("binary", "successes"):
        y = (y + 0.25) / ((1 if trials is None else trials) + 0.5)
    elif kind == "count":
        y = y + 0.5
    elif kind == "real" and link != "identity":
        if not (y > 0).any():
            raise DataError(f'The link "{link}" needs a positive mean, but no response is positive.')
        y = np.maximum(y, np.quantile(y[y > 0], 0.05))
    return LINKS[link].predictor(y)


def _labels(y: pd.Series) -> pd.Categorical:
    labels = pd.Categorical(y)
    return labels.rename_categories(lambda level: f"{level:.15g}" if isinstance(level, float) else str(level))


def _require(fine: np.ndarray, y: pd.Series, family: str, label: str, needs: str, advice: str = "") -> None:
    if not fine.all():
        raise DataError(
            f'Family "{family}" needs {needs}, but "{label}" has {other_values(y, ~fine)}.{advice}'
        )
