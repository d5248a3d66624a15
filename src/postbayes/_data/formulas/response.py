"""A formula's left side: the response, and what is added to it after a bar, as in brms."""

from dataclasses import dataclass

from postbayes._data.formulas.syntax import Node, shorten
from postbayes._errors import ModelError

_ADDITIONS = {"trials": "trials", "se": "errors"}
"""The calls that may follow the bar, and the field of `Response` that each fills."""


@dataclass(frozen=True)
class Response:
    """The left side of a formula.

    Attributes:
        name: Its name in output.
        value: The response itself.
        failures: The second column of `cbind(successes, failures)`.
        trials: The n of `successes | trials(n)`.
        errors: The s of `y | se(s)`.
    """

    name: str
    value: Node
    failures: Node | None = None
    trials: Node | None = None
    errors: Node | None = None

    @property
    def is_binomial(self) -> bool:
        return self.failures is not None or self.trials is not None

    @property
    def expressions(self) -> list[Node]:
        """The expressions that the left side is computed from."""
        return [node for node in (self.value, self.failures, self.trials, self.errors) if node is not None]

    @property
    def conditions(self) -> list[Node]:
        """Those on which a new row's distribution depends, and which a prediction therefore reads if it can."""
        if self.failures is not None:
            return [self.value, self.failures]
        return [node for node in (self.trials, self.errors) if node is not None]


def read_response(left: Node) -> Response:
    """Check a left side, and take it apart."""
    text = shorten(left.text)
    if left.calls("cbind"):
        if len(left.parts) != 2:
            raise ModelError(f'In "{text}": write cbind(successes, failures).')
        return Response(left.text, left.parts[0], failures=left.parts[1])
    if left.joins("|", "||"):
        value, addition = left.parts[:2]
        if left.labels != ("|",) or not addition.calls(*_ADDITIONS) or addition.labels != ("",):
            raise ModelError(
                f'In "{text}": a bar on the left side is for successes | trials(n), or for y | se(s). For "or", '
                "write I(a | b)."
            )
        return Response(left.text, value, **{_ADDITIONS[addition.value]: addition.parts[0]})
    if left.joins("+") and all(part.kind == "name" for part in left.parts):
        raise ModelError(f"A formula has one response. For the sum, write I({text}).")
    return Response(left.name, left)
