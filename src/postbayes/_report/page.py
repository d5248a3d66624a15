"""One self-contained HTML file about a posterior, or about several side by side."""

import os
from collections.abc import Mapping
from importlib import metadata, resources
from pathlib import Path

from postbayes._compare import Comparison
from postbayes._errors import plural
from postbayes._posterior.posterior import Posterior
from postbayes._report import gallery, tables
from postbayes._report.markup import Html, joined, muted, tag

_HEAD = """<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
"""


def write(result: Posterior | Comparison, path: str | os.PathLike[str]) -> None:
    posteriors = result.posteriors if isinstance(result, Comparison) else {result.info["update"]: result}
    Path(path).write_text(str(joined([*tables.estimates(posteriors), *gallery.plots(posteriors)])))
