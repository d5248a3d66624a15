"""Whatever the bytes, the reader gives the right table or a DataError."""

import contextlib
import csv
import io
import json
from unittest import mock

import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

from postbayes import DataError
from postbayes._data.tables import layout, plain_column

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)

WORDS = "1|2|-3|2.5|0,5|1,234|1.234|1 234|1e3|1e|inf|NA|-|#N/A|a|b|Total|Mean|Note:|TRUE|$5|5%|(5)|é|²|"
ODDITIES = ["9" * 20, "9" * 400, " 1 ", '"', '""', '"a"', '"1,5"', '"a\nb"', *"\0\ufeff\xa0\x1f\r"]
CELLS = st.sampled_from(WORDS.split("|") + ODDITIES)
SEPARATORS = st.sampled_from(",;\t| ")
OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "sep": SEPARATORS | st.sampled_from(".-^]\\"),
        "decimal": st.sampled_from(".,"),
        "header": st.integers(0, 2),
        "skip": st.integers(1, 3),
        "missing": CELLS,
        "text": st.just("a"),
        "columns": st.just(lambda names: names[:1]),
    },
)


@st.composite
def messy_files(draw):
    width, sep = draw(st.integers(1, 4)), draw(SEPARATORS)
    row = st.lists(CELLS | st.integers(0, 9).map(str), min_size=width, max_size=width)
    rows = draw(st.lists(st.one_of(row, row, row, st.lists(CELLS, max_size=5)), max_size=8))
    return "\n".join(map(sep.join, [list("abcd"[:width])] * draw(st.integers(0, 1)) + rows)).encode()


@settings(seeded, max_examples=600)
@given(st.binary(max_size=60) | messy_files(), st.just({}) | OPTIONS)
def test_any_bytes_give_a_usable_table_or_a_data_error(read, content, options):
    try:
        table = read(content, **options)
    except DataError:
        return
    notes = json.loads(json.dumps(table.attrs["postbayes.read"]))
    assert notes["rows"] == len(table) > 0
    for name in table:
        with contextlib.suppress(DataError):
            assert str(plain_column(table[name]).dtype) in ("float64", "bool", "boolean", "category")
    if not set(content) & set(b'"\r') and notes["encoding"] == "utf-8" and not {"skip", "sep"} & set(options):
        left_out = len(notes.get("above_header", []) + notes.get("below_table", [])) + ("header" in notes)
        lines = content.splitlines()
        assert len(table) + left_out + notes.get("blank_rows", 0) == len(lines)


LABELS = st.text("abé ,;|\"'\nü", max_size=5).map(lambda text: f"k{text}z")
NUMBERS = st.none() | st.integers(-(10**9), 10**9).map(lambda hundredths: hundredths / 100)


@seeded
@given(
    rows=st.lists(st.tuples(LABELS, NUMBERS, st.integers(-99, 99)), min_size=2, max_size=8).filter(
        lambda rows: any(y is not None for _, y, _ in rows)
    ),
    sep=st.sampled_from(",;\t|"),
    marks=st.sampled_from([("", "."), (",", "."), ("'", "."), ("", ","), (".", ","), ("\xa0", ",")]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    line_end=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    missing=st.sampled_from(["", "NA", "#N/A", "-"]),
    title=st.sampled_from([[], [["Harvest 2024"], []], [["Harvest", "", ""]]]),
)
def test_every_dialect_gives_the_same_table(
    read, rows, sep, marks, quoting, line_end, encoding, missing, title
):
    def spell(number):
        return missing if number is None else f"{number:,.2f}".translate(dict(zip(b",.", marks, strict=True)))

    writer = csv.writer(file := io.StringIO(), delimiter=sep, quoting=quoting, lineterminator=line_end)
    writer.writerows([*title, ["label", "y", "n"], *([label, spell(y), n] for label, y, n in rows)])

    table = read(file.getvalue().encode(encoding))

    labels, y, n = map(list, zip(*rows, strict=True))
    assert (list(table), table["label"].tolist(), table["n"].tolist()) == (["label", "y", "n"], labels, n)
    np.testing.assert_array_equal(table["y"], np.array(y, dtype=float))


@seeded
@given(
    st.text("0123456789.,+-eE _xdinf", max_size=6),
    st.sampled_from(["1", "1.5", "1,5"]),
    st.sampled_from(";\t"),
)
def test_the_fast_parser_agrees_with_a_look_at_each_cell(read, late, early, sep):
    content = "".join(f"{x}{sep}{y}\n" for x, y in [("x", "y"), *[(1, early)] * 4, (2, late)])

    def outcome(content):
        try:
            return read(content)["y"].astype(float)
        except DataError:
            return pd.Series(["refused"])

    with mock.patch.object(layout, "SAMPLE_ROWS", 3):
        # pandas cannot read a no-break space, so padding with one forces the slow path.
        pd.testing.assert_series_equal(
            outcome(content), outcome(content.replace(early + "\n", early + "\xa0\n"))
        )
