"""The settings of `defaults.py`. Each module here has a docstring that describes its data, and a list `SETTINGS`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import postbayes as pb

DRAWS = 1000


@dataclass(frozen=True)
class Setting:
    """One row of the benchmark.

    Attributes:
        name: The data and the update, in words.
        trial: Simulates and fits the data set of one seed, and gives its measures by name. Each is averaged over
            the data sets. A boolean is shown as a percentage, and None is left out of the average. It is sent to
            other processes, so it is a module's function or a `partial` of one.
        targets: The least and the greatest average that will do, for some of the measures.
        count: A fixed number of trials, for a setting whose trials are real tables and not simulations.
    """

    name: str
    trial: Callable[[int], Mapping[str, float | bool | None]]
    targets: Mapping[str, tuple[float, float]]
    count: int | None = None


def covers(posterior: pb.Posterior, truth: Mapping[str, float]) -> dict[str, bool | None]:
    """Whether each 95% interval holds the truth; None where the fit gives no interval."""
    summary = posterior.summary().loc[list(truth)]
    inside = (summary["lower"] <= list(truth.values())) & (summary["upper"] >= list(truth.values()))
    return {name: bool(inside[name]) if summary["lower"].notna()[name] else None for name in truth}
