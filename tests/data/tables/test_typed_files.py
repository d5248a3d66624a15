import datetime
import io
import sys
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

from postbayes import DataError

TABLE = [["x", "y"], [1, 2.5], [2, 3.5]]


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


def ods(*rows):
    body = f'<table:table table:name="data">{"".join(rows)}</table:table>'
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f"<office:spreadsheet>{body}</office:spreadsheet>")
    return file.getvalue()


def ods_row(*cells, copies=1):
    return f'<table:table-row table:number-rows-repeated="{copies}">{"".join(cells)}</table:table-row>'


def ods_cell(shown, value=None, copies=1, note=""):
    kind = (
        'office:value-type="string"' if value is None else f'office:value-type="float" office:value="{value}"'
    )
    start = f'<table:table-cell table:number-columns-repeated="{copies}"'
    return f"{start} {kind}>{note}<text:p>{shown}</text:p></table:table-cell>" if shown else f"{start}/>"


@pytest.mark.quick
def test_a_sheet_as_people_lay_it_out(read):
    rows = [
        ["Harvest"],
        [],
        [None, "farm ", "y", "sown", "organic", "plot"],
        [None, "Lee", 1.234, datetime.datetime(2024, 3, 1), True, "north"],
        [],
        [None, " Ng", "#DIV/0!", datetime.datetime(2024, 3, 2), False, 7],
        [None, "Åby", "2.5", None, True, "south"],
        [None, "Total", 3.734],
    ]

    table = read(workbook(data=rows))

    np.testing.assert_equal(
        table.to_dict("list"),
        {
            "farm": ["Lee", "Ng", "Åby"],
            "y": [1.234, np.nan, 2.5],
            "sown": ["2024-03-01", "2024-03-02", np.nan],
            "organic": [True, False, True],
            "plot": ["north", "7", "south"],
        },
    )
    assert table.attrs["postbayes.read"]["below_table"] == [{"line": 8, "text": "Total | 3.734"}]


def test_a_stray_word_is_named_by_its_row(read):
    with pytest.raises(DataError, match='row 5 holds "oops"'):
        read(workbook(data=[[], *TABLE, [3, "oops"]]))


def test_stored_numbers_say_nothing_about_the_decimal_mark_of_text(read):
    content = workbook(data=[["x", "y"], [1.5, "1,234"], [2.5, 1.234]])

    with pytest.raises(DataError, match="decimal="):
        read(content)
    assert read(content, decimal=",")["y"].tolist() == [1.234, 1.234]


def test_the_only_visible_table_is_found(read):
    table = read(workbook(notes=[["About"], ["Version", 2]], empty=[], hidden=TABLE, data=TABLE))

    assert table.attrs["postbayes.read"]["sheet"] == "data"


def test_several_tables_need_a_choice(read):
    content = workbook(first=TABLE, second=[["z"], [1], [2]])

    with pytest.raises(DataError, match=r'"first" and "second".*--sheet'):
        read(content)
    assert [list(read(content, sheet=sheet)) for sheet in ("second", 2, "2", 1)] == [["z"]] * 3 + [["x", "y"]]
    with pytest.raises(DataError, match='Did you mean "second"'):
        read(content, sheet="secnd")


def test_one_far_cell_is_refused_before_it_fills_the_memory(read):
    with pytest.raises(DataError, match="XFD5003"):
        read(workbook(data=[*TABLE, *[[]] * 4999, {"XFD": 1}]))


def test_a_far_table_is_refused_in_any_kind_of_workbook(read):
    content = ods(ods_row(ods_cell(""), copies=99_999), ods_row(ods_cell("", copies=701), ods_cell("1", 1)))

    with pytest.raises(DataError, match="ZZ100000"):
        read(content)


def test_an_error_that_an_ods_file_stores_as_zero_is_missing(read):
    note = "<office:annotation><text:p>why?</text:p></office:annotation>"
    content = ods(
        ods_row(ods_cell("#x"), ods_cell("y")),
        ods_row(ods_cell("0", 0), ods_cell("#DIV/0!", 0)),
        ods_row(ods_cell("Err:502", 0, note=note), ods_cell("###", 2.5)),
        ods_row(ods_cell("#N/A", 0), ods_cell("#3", 3), copies=2),
    )

    expected = {"#x": [0, np.nan, np.nan, np.nan], "y": [np.nan, 2.5, 3, 3]}
    np.testing.assert_equal(read(content).to_dict("list"), expected)


@pytest.mark.quick
def test_parquet_keeps_types_and_index(read):
    frame = pd.DataFrame(
        {"g": pd.Categorical(["b", "a"], ["b", "a"]), "id": [7, 8], "y": [1.5, np.nan]}, index=["p", "q"]
    )

    pd.testing.assert_frame_equal(read(frame.to_parquet()), frame)
    assert read(frame.to_parquet(), columns="id", text="id").to_dict() == {"id": {"p": "7", "q": "8"}}


def test_parquet_without_pyarrow_says_what_to_install(read, monkeypatch):
    content = pd.DataFrame({"y": [1]}).to_parquet()
    monkeypatch.setitem(sys.modules, "pyarrow", None)

    with pytest.raises(DataError, match="pip install pyarrow"):
        read(content)


@pytest.mark.parametrize("kind", ["xlsx", "parquet"])
def test_damaged_files_end_in_a_table_or_an_error(read, kind):
    whole = workbook(data=TABLE) if kind == "xlsx" else pd.DataFrame({"y": [2.5, 3.5]}).to_parquet()
    rng = np.random.default_rng(0)

    with pytest.raises(DataError, match="damaged"):
        read(whole[: len(whole) // 2])
    refused = 0
    for position in rng.integers(len(whole), size=100):
        content = bytearray(whole)
        content[position] ^= 1 << rng.integers(8)
        try:
            assert len(read(bytes(content))) == 2
        except DataError:
            refused += 1
    assert refused > 10
