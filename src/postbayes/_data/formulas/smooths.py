"""How a smooth is written: `s(x)`, `s(x, k=20)` and `s(x, by=g)`, with advice for the rest of mgcv's forms."""

from postbayes._data.formulas.syntax import Node, shorten
from postbayes._errors import ModelError

SMOOTH = "s"
SURFACES = ("te", "ti", "t2")
"""mgcv's smooths of several variables."""

_ONE_VARIABLE = (
    "a smooth takes one variable. Write s(x) + s(z) for curves that add up, or s(x, by=z) for an effect of z that "
    "varies with x. For a whole surface use GaussianProcess."
)


def check_smooth_call(call: Node) -> None:
    """Refuse the forms of mgcv's smooths that are not offered, and say what to write."""
    options = dict(zip(call.labels, call.parts, strict=True))
    variables = [part.text for label, part in zip(call.labels, call.parts, strict=True) if label in ("", "x")]
    unknown = [label for label in call.labels if label not in ("", "x", "k", "by")]
    basis = options["bs"].value if "bs" in options else None
    if basis == "re" and variables:
        *slopes, group = variables
        effects = f"0 + {':'.join(slopes)}" if slopes else "1"
        problem = f"write random effects as a group term: ({effects}|{group})."
    elif call.labels.count("by") > 1:
        problem = "by is given twice."
    elif len(variables) == 2 and call.parts[1].kind == "number":
        problem = f"name the size of the basis, as in s({variables[0]}, k={variables[1]})."
    elif call.calls(*SURFACES) or len(variables) > 1:
        problem = _ONE_VARIABLE
    elif basis in ("cc", "cp"):
        problem = "there is no cyclic smooth. Add sin(2 * pi * x / period) and cos(2 * pi * x / period), or use s(x)."
    elif unknown:
        problem = (
            f's() takes only k and by, so leave out "{shorten(unknown[0])}". It is always a thin plate spline whose '
            "smoothness is chosen by REML. For a fixed number of degrees of freedom use ns(x, df)."
        )
    else:
        return
    raise ModelError(f'In "{shorten(call.text)}": {problem}')


def split_by(call: Node) -> tuple[Node, Node | None]:
    """A smooth without its `by`, and the variable that `by` names."""
    if "by" not in call.labels:
        return call, None
    position = call.labels.index("by")
    labels = call.labels[:position] + call.labels[position + 1 :]
    parts = call.parts[:position] + call.parts[position + 1 :]
    arguments = [f"{label}={part.text}".lstrip("=") for label, part in zip(labels, parts, strict=True)]
    return Node("call", f"{SMOOTH}({', '.join(arguments)})", SMOOTH, parts, labels), call.parts[position]
