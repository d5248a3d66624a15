"""The error by which a rule declines."""

from collections.abc import Iterable

from postbayes._errors import FitError


class RefusedError(FitError):
    """A rule's conditions do not hold for this model and these data."""

    def __init__(
        self, rule: object, reason: str, advice: str = "Give a number as the rate, or leave it to the default"
    ) -> None:
        super().__init__(f"{rule!r} does not apply: {reason}. {advice}.")
        self.reason = reason


class UndeterminedError(RefusedError):
    """The loss alone does not determine some coordinates of the parameters."""

    def __init__(self, rule: object, reason: str, coordinates: Iterable[int]) -> None:
        super().__init__(rule, reason)
        self.coordinates = {int(each) for each in coordinates}
