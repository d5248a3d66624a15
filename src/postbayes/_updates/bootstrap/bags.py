"""What the fits of a bagged posterior's resamples say when taken together."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from postbayes._engines.runtime.record import Record
from postbayes._errors import listing

_FIGURES = re.compile(r'[-+\d.,%]+|"[^"]*"|\band\b|\s')


@dataclass(frozen=True)
class Bag:
    """What is kept of one bag's fit.

    Attributes:
        draws: Some of them, by name.
        theta: The same ones unconstrained; None if there is no model.
        mean: Of each scalar, over all the draws.
        variance: Likewise.
        r_hat: The largest; NaN if the draws are no Markov chains.
        warnings: Those of the fit.
    """

    draws: dict[str, np.ndarray]
    theta: np.ndarray | None
    mean: np.ndarray
    variance: np.ndarray
    r_hat: float
    warnings: list[str]


def spaced(length: int, count: int) -> np.ndarray:
    """Up to `count` evenly spaced positions."""
    return np.linspace(0, length, min(count, length), endpoint=False).astype(int)


def pooled(bags: Sequence[Bag], total: int) -> tuple[dict[str, np.ndarray], np.ndarray | None]:
    """The draws by name and unconstrained, one from each bag in turn, so that any run of them is a fair part."""
    lengths = [len(next(iter(bag.draws.values()))) for bag in bags]
    picks = [spaced(length, min(-(-total // len(bags)), *lengths)) for length in lengths]

    def dealt(arrays: Sequence[Any]) -> np.ndarray:
        stacked = np.stack([each[at] for each, at in zip(arrays, picks, strict=True)], axis=1)
        return stacked.reshape(-1, *stacked.shape[2:])[:total]

    draws = {name: dealt([bag.draws[name] for bag in bags]) for name in bags[0].draws}
    return draws, None if bags[0].theta is None else dealt([bag.theta for bag in bags])


def pass_on_warnings(bags: Sequence[Bag], record: Record) -> None:
    """Repeat once each warning of the bags that the fit to all the rows did not give. A rare one is a note."""
    known, warnings = {_kind(each) for each in record.warnings}, [bag.warnings for bag in bags]
    examples = {_kind(each): each for own in reversed(warnings) for each in own}
    counts = Counter(kind for own in warnings for kind in dict.fromkeys(map(_kind, own)) if kind not in known)
    for kind, count in counts.items():
        tell = record.warn if count > 0.25 * len(warnings) else record.note
        tell(f"In {count} of {len(warnings)} bags: {examples[kind]}")


def report_mixing(bags: Sequence[Bag], record: Record) -> None:
    """Judge the largest R-hat within each bag. Across bags it would mean nothing."""
    if not (r_hats := [bag.r_hat for bag in bags if not np.isnan(bag.r_hat)]):
        return
    worst, stuck = max(r_hats), int(np.sum(np.array(r_hats) > 1.1))
    if not stuck:
        record.assess("R-hat within bags", worst, "pass", "The chains agree within every bag.")
        return
    text = f"The chains disagree within {stuck} of {len(r_hats)} bags: R-hat is up to {worst:.3g}."
    record.assess("R-hat within bags", worst, "fail" if stuck > 0.1 * len(r_hats) else "warn", text)
    record.warn(text)


def report_mismatch(
    names: Sequence[str], bags: Sequence[Bag], count: int, record: Record, *, are_halves: bool
) -> None:
    """Compare Bayes' variance with the variance of its mean over the bags, which are equal if the model is right."""
    within = np.mean([bag.variance for bag in bags], axis=0) / (2 if are_halves else 1)
    between = np.var([bag.mean for bag in bags], axis=0, ddof=1)
    varies = (within > 0) & (between > 0)
    total, kept = (within + between)[varies], np.array(names)[varies].tolist()
    index = 1 - 2 * within[varies] / total
    record.choose(
        mismatch=dict(zip(kept, index.tolist(), strict=True)),
        calibrating_size=dict(zip(kept, np.round(count * total / between[varies]).tolist(), strict=True)),
    )
    if (over := np.flatnonzero(index > 0.25 + 1.5 / np.sqrt(len(bags)))).size:
        record.note(
            f"Bayes is overconfident about {listing([kept[at] for at in over], 4)}: the mismatch index is up to "
            f"{index.max():.2f}, where a right model gives 0."
        )


def doubt_absences(names: Sequence[str], whole: np.ndarray, bags: Sequence[Bag], record: Record) -> None:
    """Warn where the variance within the bags is far above `whole`, which a bag's size would lead one to expect."""
    within = np.mean([bag.variance for bag in bags], axis=0)
    between = np.var([bag.mean for bag in bags], axis=0)
    if (widened := (within > 3 * whole) & (within > between / 4)).any():
        record.warn(
            f"Some bags lack the few rows that determine {listing(np.array(names)[widened], 4)}, as happens with a "
            "rare level. There the prior decides, so it widens and shifts the pooled draws. Merge rare levels, or "
            "use the update without Bagged."
        )


def doubt_groups(record: Record) -> None:
    """Warn that rows were repeated, in a program whose groups cannot be."""
    record.warn(
        "Repeating rows makes groups differ more than they do, which inflates the group sds where groups "
        "are small. Leave out size, and no row is repeated."
    )


def _kind(message: str) -> str:
    """A message without its numbers and names."""
    return _FIGURES.sub("", message)
