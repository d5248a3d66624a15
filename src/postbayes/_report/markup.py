"""HTML in which everything is escaped unless it was built here."""

import html
from collections.abc import Iterable, Sequence


class Html(str):
    """Markup that is safe as it stands."""


def joined(parts: Iterable[object]) -> Html:
    """The parts in turn. Any that is not `Html` is text."""
    return Html("".join(part if isinstance(part, Html) else html.escape(str(part)) for part in parts))


def tag(name: str, *children: object, **attributes: object) -> Html:
    """An element. Its name may carry classes, as in `p.muted`."""
    name, *classes = name.split(".")
    attributes = ({"class": " ".join(classes)} if classes else {}) | attributes
    opening = name + "".join(f' {key}="{html.escape(str(value))}"' for key, value in attributes.items())
    return Html(f"<{opening}>" if name == "img" else f"<{opening}>{joined(children)}</{name}>")


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> Html:
    """A table whose first column names the rows. If it is too wide it scrolls, and the page does not."""
    head = tag("tr", *(tag("th", cell, scope="col") for cell in header))
    body = [
        tag("tr", tag("th", name, scope="row"), *(tag("td", cell) for cell in cells)) for name, *cells in rows
    ]
    return tag("div.scroll", tag("table", tag("thead", head), tag("tbody", *body)), tabindex=0)


def folded(summary: str, *children: object) -> Html:
    """A part that opens on a click."""
    return tag("details", tag("summary", summary), *children)


def muted(text: str) -> Html:
    """A paragraph of small print."""
    return tag("p.muted", text)
