"""The error by which a rule declines."""

from postbayes._errors import FitError


class RefusedError(FitError):
    """A rule's conditions do not hold for this model and these data."""

    def __init__(
        self, rule: object, reason: str, advice: str = "Give a number as the rate, or leave it to the default"
    ) -> None:
        super().__init__(f"{rule!r} does not apply: {reason}. {advice}.")
        self.reason = reason
