"""A file read in batches gives the table, the notes and the errors of the file read whole."""

import gzip

import numpy as np
import pandas as pd
import pytest

import postbayes as pb

ROWS = 4500


def table():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "plot": [f"p{each}" for each in range(ROWS)],
            "x": rng.normal(100, 30, ROWS).round(3),
            "n": rng.poisson(20, ROWS),
            "soil": np.sort(rng.choice(["clay", "sand", "tourbe séchée", 'loam, "wet"\nor dry'], ROWS)),
        }
    )


def lines():
    return table().drop(columns="soil").to_csv(index=False).splitlines()


def in_batches(path, **options):
    notes = {}
    batches = list(pb.read_table(path, batch_rows=1000, **options).read(notes))
    assert len(batches) >= 2
    return pd.concat(batches), notes


def assert_alike(path, **options):
    whole, (joined, notes) = pb.read_table(path, **options), in_batches(path, **options)
    pd.testing.assert_frame_equal(joined, whole, check_index_type=False)
    assert notes == whole.attrs["postbayes.read"]


def with_totals(label):
    return [*lines(), f"{label},{table().x.sum():.3f},{table().n.sum()}"]


@pytest.mark.parametrize(
    "content",
    [
        lambda: table().to_csv(index=False).encode(),
        lambda: table().to_csv(sep=";", decimal=",", lineterminator="\r\n").encode("cp1252"),
        lambda: table().to_csv(index=False, sep="\t").encode("utf-16"),
        lambda: gzip.compress(table().to_csv(index=False).encode("utf-8-sig")),
        lambda: "\r".join(lines()).encode(),
        lambda: "\n".join(
            ["Harvest", "", *lines()[:50], "", *lines()[50:3000], "", *lines()[3000:]]
        ).encode(),
        lambda: "\n".join([*with_totals("Total"), "", "Source: a survey"]).encode(),
        lambda: "\n".join(["x", *("" if each % 3 else str(each) for each in range(6001))]).encode(),
        lambda: "\n".join(each.replace("p777,", '5" pipe,') for each in lines()).encode(),
    ],
    ids=["quoted", "european", "utf-16", "gzip", "returns", "title", "totals", "one column", "bare quote"],
)
def test_batches_join_into_the_whole_table(tmp_path, content):
    (path := tmp_path / "table.csv").write_bytes(content())
    assert_alike(path)


def test_options_apply_to_every_batch(tmp_path):
    rows = lines()
    rows[1], rows[3000], rows[3500] = "name,kg,count", "p,-999,4", "broken"
    (path := tmp_path / "table.csv").write_text("\n".join(rows))
    assert_alike(path, skip=[2, 3501], missing=-999, columns=["x", "n"])
    with pytest.raises(pb.DataError, match="skip has 9000"):
        in_batches(path, skip=[2, 3501, 9000])


@pytest.mark.parametrize(
    "index", [None, pd.RangeIndex(10, 10 + 2 * ROWS, 2), pd.Index(table()["plot"], name="id")]
)
def test_parquet_batches_keep_the_rows_labels(tmp_path, index):
    (table() if index is None else table().set_axis(index)).to_parquet(
        path := tmp_path / "t", row_group_size=1700
    )
    assert_alike(path, columns=["x", "soil"])


@pytest.mark.parametrize("fault", ["p,oops,3", "p,1.5", 'p,"1.5,3', "p,1.5,3,4", "NA,1.5,3", None])
def test_a_fault_deep_in_the_file_gets_the_same_error(tmp_path, fault):
    rows = with_totals("") if fault is None else [*lines()[:3300], fault, *lines()[3300:]]
    (path := tmp_path / "table.csv").write_text("\n".join(rows))
    with pytest.raises(pb.DataError, match=r"ine (3301|4502)") as whole:
        pb.read_table(path)
    with pytest.raises(pb.DataError) as batched:
        in_batches(path)
    assert str(batched.value) == str(whole.value)


def test_batches_that_are_written_differently_are_refused(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text(
        "\n".join(["a,b", *["1,5"] * 900, *["1,$5"] * 50, *["1,5"] * 3000, *["1,€5"] * 50]), "utf-8"
    )
    with pytest.raises(pb.DataError, match='"b" mixes'):
        in_batches(path)
    path.write_bytes(b"a,b\n" + "1,é\n".encode() * 500 + b"1,e\n" * 4000 + "1,é\n".encode("cp1252") * 9)
    with pytest.raises(pb.DataError, match="encoding changes"):
        in_batches(path)


def test_what_cannot_be_read_in_batches_is_refused(tmp_path):
    with pytest.raises(pb.DataError, match="batch_rows must be"):
        pb.read_table("table.csv", batch_rows=10)
    with pytest.raises(pb.DataError, match="Standard input"):
        pb.read_table("-", batch_rows=1000)
    with pytest.raises(pb.DataError, match="no such file"):
        pb.fit("y ~ x", pb.read_table(tmp_path / "absent.csv", batch_rows=1000))
    table().head().to_excel(tmp_path / "table.xlsx")
    with pytest.raises(pb.DataError, match="Only a text table"):
        pb.fit("x ~ n", pb.read_table(tmp_path / "table.xlsx", batch_rows=1000))
