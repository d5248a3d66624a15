"""A formula's left side: the response, and what is added to it after a bar, as in brms."""

from dataclasses import dataclass, replace

from postbayes._data.formulas.functions import FACTORS, literal_value, match_arguments
from postbayes._data.formulas.syntax import Node, shorten
from postbayes._errors import ModelError

_SURV_ARGUMENTS = ["time", "time2", "event", "type"]
_SURV_FORMS = (
    'write Surv(time, event), Surv(time, event, type="left"), Surv(lower, upper, type="interval2") or, for '
    "delayed entry, Surv(start, stop, event)."
)


@dataclass(frozen=True)
class Censoring:
    """How a left side says which rows are censored.

    Attributes:
        kind: `cens`, or the type of a `Surv`: `right`, `left`, `interval` or `interval2`.
        status: The event of `Surv`, or the c of `cens(c)`. None for `interval2`, whose two ends say it all.
        upper: The upper ends of intervals. The response's own value is their lower end.
        entry: The start of `Surv(start, stop, event)`.
    """

    kind: str
    status: Node | None
    upper: Node | None = None
    entry: Node | None = None


@dataclass(frozen=True)
class Response:
    """The left side of a formula.

    Attributes:
        name: Its name in output.
        value: The response itself.
        failures: The second column of `cbind(successes, failures)`.
        trials: The n of `successes | trials(n)`.
        errors: The s of `y | se(s)`.
        censoring: The rest of `Surv(time, ...)` or of `y | cens(...)`.
    """

    name: str
    value: Node
    failures: Node | None = None
    trials: Node | None = None
    errors: Node | None = None
    censoring: Censoring | None = None

    @property
    def is_binomial(self) -> bool:
        return self.failures is not None or self.trials is not None

    @property
    def is_survival(self) -> bool:
        """Whether it is a call of `Surv`, or else says how rows are censored."""
        return self.censoring is not None or self.name.startswith("Surv(")

    @property
    def expressions(self) -> list[Node]:
        """The expressions that the left side is computed from."""
        nodes = [self.value, self.failures, self.trials, self.errors]
        if self.censoring is not None:
            nodes += [self.censoring.status, self.censoring.upper, self.censoring.entry]
        return [node for node in nodes if node is not None]

    @property
    def open_ends(self) -> list[Node]:
        """Those that may be missing or infinite, since they are the ends of intervals."""
        if self.censoring is None or self.censoring.upper is None:
            return []
        if self.censoring.status is None:
            return [self.value, self.censoring.upper]
        return [self.censoring.upper]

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
    if left.calls("Surv"):
        return _read_surv(left)
    if left.joins("|", "||"):
        return _read_additions(left)
    if left.joins("+") and all(part.kind == "name" for part in left.parts):
        raise ModelError(f"A formula has one response. For the sum, write I({text}).")
    if left.calls(*FACTORS) and "levels" in left.labels and left.labels[0] == "":
        return Response(left.parts[0].name, left)  # The list of levels would make a long name.
    return Response(left.name, left)


def _read_additions(left: Node) -> Response:
    """Read `y | trials(n)`, `y | se(s)`, `y | cens(c)` or a sum of such calls after the bar."""
    value, after_bar = left.parts[:2]
    additions = after_bar.parts if after_bar.joins("+") else (after_bar,)
    are_distinct = len({addition.value for addition in additions}) == len(additions)
    if left.labels != ("|",) or not are_distinct or not all(map(_is_addition, additions)):
        raise ModelError(
            f'In "{shorten(left.text)}": a bar on the left side is for successes | trials(n), y | se(s), y | cens(c) '
            'or lower | cens(c, upper). For "or", write I(a | b).'
        )
    response = Response(left.text, value)
    for addition in additions:
        if addition.calls("trials"):
            response = replace(response, trials=addition.parts[0])
        elif addition.calls("se"):
            response = replace(response, errors=addition.parts[0])
        else:
            response = replace(response, censoring=Censoring("cens", *addition.parts))
    return response


def _is_addition(node: Node) -> bool:
    if node.calls("cens"):
        return node.labels in (("",), ("", ""), ("", "y2"))
    return node.calls("trials", "se") and node.labels == ("",)


def _read_surv(left: Node) -> Response:
    """Read a call of `Surv`, whose arguments are those of R's."""
    arguments = match_arguments(left, _SURV_ARGUMENTS)
    kind = None
    if "type" in arguments:
        kind = literal_value(arguments.pop("type")) or ""
    others = [arguments[name] for name in ("time2", "event") if name in arguments]
    match arguments.get("time"), others, kind:
        case Node() as time, [], None | "right" | "left":
            return Response(left.text, time)
        case Node() as time, [event], None | "right":
            return Response(left.text, time, censoring=Censoring("right", event))
        case Node() as time, [event], "left":
            return Response(left.text, time, censoring=Censoring("left", event))
        case Node() as lower, [upper], "interval2":
            return Response(left.text, lower, censoring=Censoring("interval2", None, upper))
        case Node() as lower, [upper, event], "interval":
            return Response(left.text, lower, censoring=Censoring("interval", event, upper))
        case Node() as start, [stop, event], None | "counting":
            return Response(left.text, stop, censoring=Censoring("right", event, entry=start))
    raise ModelError(f'In "{shorten(left.text)}": {_SURV_FORMS}')
