"""The Python in the README and the manual runs as written, each page's blocks in order."""

import re
from pathlib import Path

import pytest
from oracles import warnings_ignored

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if BLOCK.search(page.read_text("utf-8"))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.slow
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text("utf-8"), {"__name__": "manual"}
    with warnings_ignored():
        for block in BLOCK.finditer(text):
            lines_before = "\n" * text.count(
                "\n", 0, block.start(1)
            )  # So that a traceback names the page's line.
            exec(compile(lines_before + block[1], str(page), "exec"), namespace)
