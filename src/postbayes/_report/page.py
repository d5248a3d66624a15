"""One self-contained HTML file about a posterior, or about several side by side."""

import os
from dataclasses import dataclass
from importlib import metadata, resources

from postbayes._checks.compare import Comparison
from postbayes._errors import plural
from postbayes._report import gallery, repeat, tables, verdicts, wording
from postbayes._report.markup import Html, joined, muted, tag
from postbayes._results.posterior import Posterior
from postbayes._results.storage import files

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_META = Html(
    '<meta charset="utf-8">\n<meta name="viewport" content="width=device-width, initial-scale=1">\n'
    f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
)


@dataclass(frozen=True)
class Origin:
    """Where a fit's rows came from. Only the command line knows that nothing changed them on the way.

    Attributes:
        data: A Python expression that gives them.
        command: The command that makes the fit.
    """

    data: str | None = None
    command: str | None = None


def write(result: Posterior | Comparison, path: str | os.PathLike[str], origin: Origin | None = None) -> None:
    """Write the report. If that fails, a file that was there stays whole."""
    target = files.writable(path)
    files.replace(target, [_page(result, origin or Origin()).encode(errors="backslashreplace")])


def _page(result: Posterior | Comparison, origin: Origin) -> str:
    is_comparison = isinstance(result, Comparison)
    posteriors = result.posteriors if is_comparison else {result._result.info["update"]: result}
    info = next(iter(posteriors.values()))._result.info
    code = repeat.code(posteriors, is_comparison=is_comparison, data=origin.data)
    row_key = [muted(wording.row_labels(info["file"]))] if origin.command and "file" in info else []
    sections = {
        "Can it be trusted?": verdicts.verdicts(posteriors),
        "Estimates": [*tables.estimates(posteriors), *(tables.scores(result) if is_comparison else [])],
        "Plots": gallery.plots(posteriors),
        "Discounted rows": [*tables.discounted(posteriors), *row_key],
        "Every choice made": tables.choices(posteriors),
        "To repeat it": [
            muted(
                f"The same machine and versions give the same draws. This report was made with {_versions()}."
            ),
            *(tag("pre", tag("code", text)) for text in (origin.command, code) if text),
        ],
    }
    family = f" · {info['family']} family, {info['link']} link" if "link" in info else ""
    header = tag(
        "header",
        muted("A postbayes report"),
        tag("h1", info["model"]),
        tag("p", f"{' and '.join(map(str, posteriors))} · {plural(info['rows'], 'row')}{family}"),
    )
    main = tag("main", *(tag("section", tag("h2", title), *parts, "\n") for title, parts in sections.items()))
    style = Html(resources.files("postbayes._report").joinpath("report.css").read_text("utf-8"))
    head = tag("head", _META, tag("title", f"{info['model']} · postbayes"), tag("style", style))
    return joined([Html("<!DOCTYPE html>\n"), tag("html", head, tag("body", header, main), lang="en"), "\n"])


def _versions() -> str:
    return "postbayes {} and JAX {}".format(*map(metadata.version, ("postbayes", "jax")))
