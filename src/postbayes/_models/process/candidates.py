"""Choose between robust fits that disagree about which rows are outliers."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

from postbayes._models.process.kernel import Kernel
from postbayes._models.process.observations import Observations
from postbayes._models.process.recentring import Weighed

_CLEAR_GAIN, _RIVAL_GAIN = 2.0, 10.0
"""In log score: to displace the first candidate, and to be worth a warning."""


class Candidate:
    """Hyperparameters, and how well the rows predict one another under them.

    Attributes:
        kernel: The hyperparameters.
        count: The copies of each row, over all the blocks.
        scores: Each row's leave-one-out log score.
        is_believed: Whether it has any weight.
        tolerant: The total score if a tenth of the rows could lie anywhere.
        bulk: The total score of the three quarters of the rows that are predicted best.
    """

    def __init__(self, kernel: Kernel, blocks: Sequence[Observations], fits: Sequence[Weighed]) -> None:
        self.kernel = kernel
        self.count = np.concatenate([each.count for each in blocks])
        self.scores = np.concatenate([each.log_scores for each in fits])
        self.is_believed = np.concatenate([each.weights > 0 for each in fits])

        anywhere = stats.cauchy.logpdf(np.concatenate([each.y for each in blocks]).clip(-1e6, 1e6), scale=3)
        self.tolerant = float(self.count @ np.logaddexp(np.log(0.9) + self.scores, np.log(0.1) + anywhere))
        order = np.argsort(-self.scores)
        taken = np.diff(np.minimum(np.cumsum(self.count[order]), 0.75 * self.count.sum()), prepend=0)
        self.bulk = float(taken @ self.scores[order])


def choose(candidates: Sequence[Candidate]) -> tuple[Kernel, Kernel | None]:
    """The best kernel, and any rival: one that gives up a few rows and predicts the rest much better.

    A run of faults and a narrow peak look alike, so the user is told when both readings were found.
    """
    best = max(candidates, key=lambda each: each.tolerant + _CLEAR_GAIN * (each is candidates[0]))
    for other in candidates:
        gain = (best.count * (best.is_believed & other.is_believed)) @ (other.scores - best.scores)
        if gain > _RIVAL_GAIN and (best.is_believed & ~other.is_believed).sum() >= 3:
            return best.kernel, other.kernel
    return best.kernel, None
