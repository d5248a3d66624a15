import gzip
import io
import json
import sys

import numpy as np
import pandas as pd
import pytest

from postbayes import DataError
from postbayes._data.tables import decoding, plain_column, read_table, records

CLEAN = "farm,y,n\nMüller,1.5,1200\nLee,-2.25,30\nNg,3,4\n"
EXPECTED = {"farm": ["Müller", "Lee", "Ng"], "y": [1.5, -2.25, 3], "n": [1200, 30, 4]}

SAME_TABLE = {
    "clean": CLEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no mark": CLEAN.encode("utf-16-be"),
    "cp1252": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "separate accents": CLEAN.replace("ü", "u\u0308"),
    "bars": CLEAN.replace(",", " | "),
    "aligned by spaces": "  " + CLEAN.replace(",", "   "),
    "padded quotes": CLEAN.replace("Lee", ' "Lee" ').replace("30", ' "30"'),
    "NUL padding": CLEAN.replace("Lee", "Lee\0\0"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "thousands points": CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
    "thousands commas": CLEAN.replace("1200", '"1,200"'),
    "thousands spaces": CLEAN.replace("1200", "1\u202f200"),
    "thousands apostrophes": CLEAN.replace("1200", "1’200"),
    "currency": CLEAN.replace("-2.25", "-$2.25").replace("1.5", "$1.50"),
    "typographic minus": CLEAN.replace("-", "−"),
    "Excel's separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "title": "Harvest, by farm\n\n" + CLEAN,
    "padded title": "Harvest,,\n,,\n" + CLEAN,
    "export details": "Report\nExported by,Ann\nRows,3\n\n" + CLEAN,
    "long preamble": "# made by a script\n" * 9 + CLEAN,
    "group names": "Place,Harvest,\n" + CLEAN,
    "blank rows": CLEAN.replace("Lee", "\n , ,\n  \nLee") + ",,\n\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below the header": CLEAN.replace("0\n", "0,\n").replace("4\n", "4,\n"),
    "empty first column": "".join("," + line for line in CLEAN.splitlines(keepends=True)),
    "notes": CLEAN + "\nProvisional figures\nSource: a survey, by post\n",
    "totals": CLEAN + "Total,2.25,1234\n",
    "code fence": "```csv\n" + CLEAN + "```\n",
}


@pytest.mark.parametrize("kind", SAME_TABLE)
@pytest.mark.quick
def test_an_ordinary_file_gives_the_clean_table(read, kind):
    assert read(SAME_TABLE[kind]).to_dict("list") == EXPECTED


# The file, what its message must say, the option that it names, and the column "y" with that option.
AMBIGUOUS = [
    ('x,y\n1,"1,234"\n2,5\n', r'"1,234" on line 2.*1234 or 1.234', {"decimal": "."}, [1234, 5]),
    ("x;y\n1;1.234\n2;5.678\n", r'"1.234" on line 2', {"decimal": ","}, [1234, 5678]),
    ("x\ty\n1\t1.234\n2\t980\n", r'"1.234" on line 2', {"decimal": "."}, [1.234, 980]),
    ('x,y\n"1,2",1.234\n"2,5",2.345\n', r'"1.234" on line 2', {"decimal": "."}, None),
    ("x,y\n1,2\n\n3,oops\n5,6\n", r'"y".*line 4 holds "oops"', {"missing": "oops"}, [2, np.nan, 6]),
    ("x,y\n1,1\n2,2\n3,3+\n", r'line 4 holds "3\+"', {"text": "y"}, ["1", "2", "3+"]),
    ("x,y\n1,NA\n2,EU\nNA,AS\n", r'"NA" on line 2', {"text": "y"}, ["NA", "EU", "AS"]),
    ("x,y\n1,NA\n2,clay\n", r'"NA" on line 2', {"missing": "NA"}, [np.nan, "clay"]),
    ("x,y\nm,kg\n1,2\n3,4\n", r'line 2 holds "m"', {"skip": 2}, [2, 4]),
    ("x,y\n1,2\n3\n5,6\n", r"Line 3 has 1 cell,", {"skip": 3}, [2, 6]),
    ("x,y\n1,2\n3,4,5\n5,6\n", r"Line 3 has 3 cells", {"skip": 3}, [2, 6]),
    ("x,y\na,2\nb,4\nTotal,7\n", r'line 4, starts with "Total"', {"text": "x"}, [2, 4, 7]),
    ("x,y\na,2\nb,4\nMean,3\n", r'line 4, starts with "Mean"', {"skip": 4}, [2, 4]),
    ("x,y\na,2\nb,4\nc,5\n,11\n", r"line 5, has no label", {"skip": 5}, [2, 4, 5]),
    ("y,2020\na,1\nb,2\n", r"line 1 looks like data", {"header": 1}, ["a", "b"]),
    ("x,y\n1,é\n".encode() + b"2,\xe9\n", r"Line 3 is not utf-8", {"encoding": "latin-1"}, ["Ã©", "é"]),
]


@pytest.mark.parametrize(("content", "cause", "options", "expected"), AMBIGUOUS)
@pytest.mark.quick
def test_an_ambiguous_file_names_the_option_that_settles_it(read, content, cause, options, expected):
    with pytest.raises(DataError, match=cause) as raised:
        read(content)

    [(name, value)] = options.items()
    assert f"{name}={json.dumps(value)} (--{name} {json.dumps(value)})" in str(raised.value)
    if expected is None:
        assert read(content, columns="y", **options)["y"].tolist() == [1.234, 2.345]
    else:
        np.testing.assert_equal(read(content, **options)["y"].tolist(), expected)


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ("", {}, "empty"),
        ("x,y\n", {}, "no rows"),
        ("x,x\n1,2\n", {}, 'named "x"'),
        ("x,y\n1,2,5\n3,4,5\n", {}, "Line 2 has 3 cells"),
        ('x,y\n1,"a\n2,b\n3,"c\n', {}, "line 2 opens with a quote"),
        ('x,y,z\n1,a,2\n2,",3\n3,",4\n', {}, "line 3 opens with a quote"),
        ("x;y\n1;1,5\n2;2.5\n", {}, "mixes decimal points and commas"),
        ("x,y\n1,$5\n2,€6\n", {}, "one unit"),
        ("x,y\n1,5%\n2,0.06\n", {}, "one unit"),
        ("x,y\n1,5 kg\n2,6 kg\n3,7.5 kg\n4,8 kg\n", {}, "without units"),
        ("x,y\n1,(5)\n2,6\n", {}, "minus sign in front"),
        ("x,y\n1,2\n3,4\nx,y\n5,6\n", {}, 'line 4 holds "x"'),
        ('[{"x": 1}, {"x": 2}]', {}, "JSON"),
        (b"\x89PNG\r\n\x1a\n" + bytes(range(256)), {"encoding": "latin-1"}, "not a text table"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], {}, "cannot be read"),
        (CLEAN, {"decimal": ","}, "not a number with"),
        (CLEAN, {"columns": ["Farm"]}, 'Did you mean "farm"'),
        (CLEAN, {"text": "z"}, 'no column "z"'),
        (CLEAN, {"sheet": 1}, "does not apply"),
        (CLEAN, {"sep": ";;"}, "one character"),
        (CLEAN, {"header": -1}, "line number"),
        (CLEAN, {"header": 9}, "past the end"),
        (CLEAN, {"skip": 9}, "no row starts"),
        (CLEAN, {"encoding": "klingon"}, "not an encoding"),
        ("x," * 30_000 + "\n" + "1," * 30_000, {}, "20,000 columns"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_faulty_file_is_refused_with_its_cause(read, content, options, cause):
    with pytest.raises(DataError, match=cause):
        read(content, **options)


def long_file(last_cell, sep=","):
    """A file whose last row lies far beyond the rows that the reader samples."""
    return f"x{sep}y\n" + "".join(f"{i}{sep}{i}\n" for i in range(3000)) + f"7{sep}{last_cell}\n"


@pytest.mark.parametrize(
    ("cell", "value"),
    [("2.5", 2.5), ('"1,234.5"', 1234.5), (" NA ", np.nan), ("#DIV/0!", np.nan), ("−3", -3)],
)
def test_a_late_cell_is_read_like_an_early_one(read, cell, value):
    np.testing.assert_equal(read(long_file(cell))["y"].to_numpy(), [*range(3000), value])


@pytest.mark.parametrize(("cell", "sep"), [("oops", ","), ("TRUE", ","), ("1,2", ","), ("1.000", ";")])
def test_a_late_fault_is_found(read, cell, sep):
    with pytest.raises(DataError, match="ine 3002"):
        read(long_file(cell, sep))


def test_faults_in_unwanted_columns_are_ignored_but_shifted_rows_are_not(read):
    assert list(read(long_file("oops"), columns=lambda names: names[:1])) == ["x"]
    assert read(long_file("oops"), columns=[]).shape == (3001, 0)
    with pytest.raises(DataError, match="3 cells"):
        read(long_file("1,2"), columns="x")


def test_line_numbers_count_the_lines_inside_cells(read):
    with pytest.raises(DataError, match='line 5 holds "oops"'):
        read('note,y\n"two\nlines",1\nb,2\nc,oops\n')


def test_labels_stay_labels(read):
    table = read('pain,sign,pipe,y\nNone,-,5" wide,None\nmild,+,"a, ""b""",2\n')

    assert table.iloc[:, :3].to_numpy().tolist() == [["None", "-", '5" wide'], ["mild", "+", 'a, "b"']]
    assert table["y"].isna().tolist() == [True, False]


def test_na_in_text_is_missing_if_the_numbers_use_it_too(read):
    table = read("sex,mass\nmale,3750\nNA,NA\nfemale,3250\n")

    assert table["sex"].isna().tolist() == [False, True, False]
    assert table.attrs["postbayes.read"]["labels_read_as_missing"] == {"sex": ["NA"]}


def test_a_row_of_missing_values_is_kept(read):
    assert read("x,y\n1,2\n#DIV/0!,NA\n3,4\nNA,\n").isna().all(axis=1).tolist() == [False, True, False, True]


def test_declared_numbers_are_missing_in_any_spelling(read):
    assert read("x;y\n-999;-999,0\n1;2,5\n", missing=-999).isna().to_numpy().tolist() == [[1, 1], [0, 0]]


def test_a_declared_number_is_read_under_the_files_decimal_mark(read):
    found = read("x;y\n1;9,999\n2;2,5\n3;9999\n", missing="9,999")["y"]

    np.testing.assert_equal(found.tolist(), [np.nan, 2.5, 9999])


def test_cells_that_repeat_are_read_like_any_others(read, monkeypatch):
    monkeypatch.setattr(records, "_PARSE_BYTES", 500)
    table = read("code,wet,deck\n" + "007,TRUE,A\n07,FALSE,B\n" * 200 + "007,TRUE,1\n" * 100, text="code")

    assert table["code"].tolist() == ["007", "07"] * 200 + ["007"] * 100
    assert table["wet"].dtype == bool
    assert table["deck"].tolist() == ["A", "B"] * 200 + ["1"] * 100
    with pytest.raises(DataError, match=r"could be 1\.234 or 1234"):
        read("x;y\n" + "1;1.234\n2;5.678\n" * 10)


@pytest.mark.parametrize("content", ["y\n1,5\n\n2,25\n\n", 'y\n1.5\n""\n2.25\n', "Level\n\ny\n1.5\nNA\n2.25"])
def test_a_single_column_keeps_its_gaps(read, content):
    np.testing.assert_equal(read(content)["y"].tolist(), [1.5, np.nan, 2.25])


def test_a_file_without_names(read):
    assert read("1,2\n3,4\n", header=0).to_dict("list") == {"V1": [1, 3], "V2": [2, 4]}


@pytest.mark.parametrize("content", ['"","x","y"\n"1",5,6\n"2",7,8\n', '"x" "y"\n"1" 5 6\n"2" 7 8\n'])
def test_row_names_from_r_become_the_index(read, content):
    pd.testing.assert_frame_equal(read(content), pd.DataFrame({"x": [5, 7], "y": [6, 8]}, index=[1, 2]))


def test_booleans(read):
    table = read("a,b\nTRUE,false\nFalse,NA\n")

    assert (table["a"].dtype, table["b"].dtype) == (bool, "boolean")
    assert table["a"].tolist() == [True, False]


def test_long_identifiers_are_not_rounded(read):
    table = read(f"id,y\n{2**60},1\n{2**60 + 1},2\n,3\n")

    assert table["id"].tolist()[:2] == [2**60, 2**60 + 1]
    with pytest.raises(DataError, match="round to the same value"):
        plain_column(table["id"])


def test_codes_and_dates_are_text(read):
    rows = [f"{i if i % 3 else f'PC/{i}'},{i % 28 + 1}.03.2024,{i % 3} mg" for i in range(90)]

    assert read("\n".join(["ticket,day,dose", *rows]), header=1).iloc[1].tolist() == [
        "1",
        "2.03.2024",
        "1 mg",
    ]


def test_decisions_are_recorded(read):
    content = "Härvest\n\nfarm;y\na;1,5%\n;\nb;2%\nTotal;3,5%\nSource: us\n".encode("cp1252")

    notes = json.loads(json.dumps(read(content).attrs["postbayes.read"]))

    assert notes.pop("source").endswith("table.csv")
    assert notes == {
        "format": "text",
        "encoding": "cp1252",
        "sep": ";",
        "decimal": ",",
        "rows": 2,
        "header": 3,
        "blank_rows": 2,
        "units": {"y": "%"},
        "above_header": [{"line": 1, "text": "Härvest"}],
        "below_table": [{"line": 7, "text": "Total | 3,5%"}, {"line": 8, "text": "Source: us"}],
    }


def test_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(CLEAN.encode("utf-16"))))

    assert read_table("-").to_dict("list") == EXPECTED


def test_paths_that_are_not_files(tmp_path):
    with pytest.raises(DataError, match=r"absent\.csv: There is no such file"):
        read_table(tmp_path / "absent.csv")
    with pytest.raises(DataError, match="cannot be read"):
        read_table(tmp_path)


def test_size_limit_also_holds_after_unpacking(read, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_BYTES", 1000)
    for content in (b"1\n" * 1000, gzip.compress(b"1\n" * 1000)):
        with pytest.raises(DataError, match="fewer rows"):
            read(content)


def test_a_large_file_with_quoted_separators_and_line_breaks(read, monkeypatch):
    monkeypatch.setattr(records, "_SCAN_BYTES", 1 << 14)
    monkeypatch.setattr(records, "_THREAD_BYTES", 1 << 17)
    rng = np.random.default_rng(0)
    labels = rng.choice(["a", "b, c", 'd "e"', "f,\ng,,"], 40_000)
    frame = pd.DataFrame({"g": labels, "y": rng.normal(size=40_000).round(6), "h": labels[::-1]})

    pd.testing.assert_frame_equal(read(frame.to_csv(index=False, lineterminator="\r\n")), frame)


def test_a_byte_order_mark_inside_the_file_is_ignored(read):
    assert read("y\n\ufeff\n\ufeff1\n2\n")["y"].tolist() == [1, 2]


def test_pieces_that_are_parsed_apart_are_joined_in_order(read, monkeypatch):
    monkeypatch.setattr(records, "_PARSE_BYTES", 5000)

    assert read(long_file("2.5").replace("\n99,", "\n\n99,"))["y"].tolist() == [*range(3000), 2.5]
    with pytest.raises(DataError, match='line 3002 holds "TRUE"'):
        read(long_file("TRUE") + "8,TRUE\n" * 1500)
