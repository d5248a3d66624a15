"""The report as Chromium lays it out."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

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

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="There is no chromium on PATH.")


@pytest.fixture(scope="module")
def layouts(page, tmp_path_factory):
    """What the browser measured at each width. Names with nowhere to break are the hard case."""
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
