"""The report's contents, read back with the standard library's HTML parser, and its layout in Chromium."""

import html
import json
import os
import re
import shutil
import subprocess
import sys
import warnings
from html.parser import HTMLParser

import numpy as np
import numpyro.distributions as dist
import pytest

import postbayes as pb


class Parsed(HTMLParser):
    """A page's tags, its text, its code blocks and its table rows."""

    def __init__(self, page):
        super().__init__()
        self.tags, self.pieces, self.code, self.rows = [], [], [], []
        self.feed(page)
        self.text = " ".join(self.pieces)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "tr":
            self.rows.append([])

    def handle_data(self, data):
        self.pieces.append(data)
        if self.lasttag == "code" and data.strip():
            self.code.append(data)
        if self.lasttag in ("th", "td") and data.strip():
            self.rows[-1].append(data)


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Write a report without plots, which are the slow part, and parse it."""
    monkeypatch.setitem(sys.modules, "matplotlib", None)

    def report(result):
        result.report(tmp_path / "report.html")
        return Parsed((tmp_path / "report.html").read_text("utf-8"))

    return report


def assert_same_draws(first, second):
    assert list(first.draws) == list(second.draws)
    for name, values in first.draws.items():
        np.testing.assert_array_equal(values, second.draws[name])


def test_it_needs_no_other_file_and_runs_nothing(page, hostile):
    parsed = Parsed(page)
    assert hostile in parsed.text
    assert not {tag for tag, _ in parsed.tags} & {"script", "link", "iframe", "i", "a"}
    sources = [attributes["src"] for _, attributes in parsed.tags if "src" in attributes]
    assert len(sources) >= 7
    assert all(source.startswith("data:image/png;base64,") for source in sources)
    assert "url(" not in page
    assert "Left out" not in parsed.text
    assert len(page) < 1_000_000


def test_it_gives_the_verdicts_the_estimates_and_every_choice(page, comparison):
    parsed = Parsed(page)
    assert "Fit Robust() instead." in parsed.text
    (cells,) = (row[1:] for row in parsed.rows if row[0] == "sigma")
    for cell, posterior in zip(cells, comparison.posteriors.values(), strict=True):
        assert float(cell.split("±")[0]) == pytest.approx(posterior.draws["sigma"].mean(), abs=1e-3)
        assert all(advice in parsed.text for advice in pb.check(posterior).table["advice"])
        assert all(prior in parsed.pieces for prior in posterior.info["priors"].values())
        assert {key.replace("_", " ") for key in posterior.info} - {"notes", "warnings"} <= set(parsed.pieces)


def test_discounted_rows_keep_their_own_values_when_others_are_dropped(read, table, hostile):
    gaps = table.iloc[[0, 1, *range(120)]].assign(n=[1, 0] + [1] * 120)
    gaps.iloc[0, 0] = np.nan
    gaps.index = ["twin"] * len(gaps)
    posterior = pb.fit(f"y ~ `{hostile}` + group", gaps, pb.Robust(), seed=1, dropna=True, frequency="n")
    parsed = read(posterior)
    rows = sorted((float(row[2]), row[4]) for row in parsed.rows if row[0] == "twin")
    expected = table.iloc[[3, 40]].sort_values("y")
    np.testing.assert_allclose([y for y, _ in rows], expected["y"])
    assert [group for _, group in rows] == list(expected["group"])
    assert "Dropped 1 row" in parsed.text
    assert "matplotlib was not installed" in parsed.text


def test_its_call_repeats_a_comparison(page, comparison, table):
    names = {"data": table}
    exec(Parsed(page).code[-1], names)
    for name, posterior in comparison.posteriors.items():
        assert_same_draws(posterior, names["comparison"].posteriors[name])


def test_its_call_repeats_a_fit_with_priors_options_and_a_drawn_seed(read, table, hostile):
    model = pb.Regression(f"y ~ `{hostile}` + group", priors={"Intercept": dist.Normal(0.1, 1 / 3)})
    clusters = np.arange(120) // 2
    with pytest.warns(pb.FitWarning, match="cluster has no effect"):
        posterior = pb.fit(model, table, pb.Power(1 / 3), draws=3000, engine="independence", cluster=clusters)
    parsed, names = read(posterior), {"data": table, "cluster": clusters}
    assert "cluster has no effect" in parsed.text
    with pytest.warns(pb.FitWarning, match="cluster has no effect"):
        exec(parsed.code[-1], names)
    assert_same_draws(posterior, names["posterior"])


def test_a_numpyro_fit_has_a_report(read, numpyro_fit, line_data):
    parsed = read(numpyro_fit)
    assert [row[-1] for row in parsed.rows if row[0] == "7"] == ["90.5"]
    names = {"model": numpyro_fit._result.source.model, "data": line_data}
    assert "# model: line" in parsed.code[-1]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pb.FitWarning)
        exec(parsed.code[-1], names)
    assert_same_draws(numpyro_fit, names["posterior"])


def test_a_fit_loaded_without_its_rows_says_what_is_left_out(robust, tmp_path):
    robust.save(tmp_path / "fit.nc")
    pb.load(tmp_path / "fit.nc").report(tmp_path / "report.html")
    parsed = Parsed((tmp_path / "report.html").read_text("utf-8"))
    assert parsed.text.count("as the fit was loaded without its rows") == 2
    assert "model unchecked" in parsed.text
    assert f"discounted {(robust.weights < 0.1).sum()} of {len(robust.weights)} rows" in parsed.text
    assert "<b>40" not in parsed.text
    assert "pb.Robust()" in parsed.code[-1]


def test_a_fit_loaded_with_its_rows_has_the_same_report(read, robust, tmp_path):
    robust.save(tmp_path / "fit.nc", data=True)
    assert read(pb.load(tmp_path / "fit.nc")).pieces == read(robust).pieces


def test_a_failed_write_leaves_the_old_report_whole(read, robust, tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "report.html").write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(pb.DataError, match="No space"):
        read(robust)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("report.html", "old")]


# The layout. These tests share a file with those above so that one worker draws the page, once.

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
WIDTHS = (320, 1280)
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
]
# A window cannot be as narrow as a phone, and the report admits no script, so a page measures it in frames.
MEASURE = """<script>
onload = () => {
  const found = [...document.querySelectorAll("iframe")].map(frame => {
    const page = frame.contentDocument, root = page.documentElement;
    page.querySelectorAll("details").forEach(each => each.open = true);
    return {
      overflow: root.scrollWidth - root.clientWidth,
      scripts: page.scripts.length,
      heading: page.querySelector("h1").innerText,
      images: [...page.images].map(each => each.naturalWidth && each.clientWidth),
      cards: [...page.querySelector(".cards").children].map(each => each.offsetLeft),
    };
  });
  document.body.textContent = JSON.stringify(found);
};
</script>"""


@pytest.fixture(scope="module")
def layouts(page, tmp_path_factory):
    """What the browser measured at each width. Names with nowhere to break are the hard case."""
    if CHROMIUM is None:
        pytest.skip("There is no chromium on PATH.")
    folder, long = tmp_path_factory.mktemp("browser"), page.replace("sigma", "sigma" * 30)
    frames = [
        f'<iframe width="{width}" height="800" srcdoc="{html.escape(long)}"></iframe>' for width in WIDTHS
    ]
    (folder / "frames.html").write_text(f'<meta charset="utf-8">{MEASURE}<body>{"".join(frames)}', "utf-8")
    command = [CHROMIUM, *FLAGS, f"--user-data-dir={folder / 'profile'}", "--dump-dom"]
    done = subprocess.run(
        [*command, (folder / "frames.html").as_uri()], capture_output=True, text=True, check=True, timeout=300
    )
    return dict(
        zip(WIDTHS, json.loads(html.unescape(re.search("<body>(.*)</body>", done.stdout)[1])), strict=True)
    )


@pytest.mark.parametrize("width", WIDTHS)
def test_the_page_fits_and_its_plots_load_at_a_readable_size(layouts, width):
    assert layouts[width]["overflow"] == 0
    assert layouts[width]["images"]
    assert all(250 <= each <= width for each in layouts[width]["images"])


def test_the_posteriors_stack_on_a_phone_and_stand_side_by_side_on_a_desktop(layouts):
    assert [len(set(layouts[width]["cards"])) for width in WIDTHS] == [1, 2]


def test_a_column_named_script_stays_text(layouts, hostile):
    assert layouts[320]["scripts"] == 0
    assert hostile in layouts[320]["heading"]
