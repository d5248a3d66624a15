"""Reading tables and building formulas needs no slow or optional package."""

import subprocess
import sys

SCRIPT = """
import sys
sys.modules["pyarrow"] = None

import polars as pl
from postbayes import datasets
from postbayes._data.formulas import FittedFormula, Formula
from postbayes._data.tables import as_table, plain_column

frame = pl.DataFrame({"n": [1, None], "b": [True, None], "s": ["a", None], "e": ["a", "z"]})
table = as_table(frame.cast({"e": pl.Enum(["z", "a"])}))
print([plain_column(table[name]).tolist() for name in table], list(table["e"].cat.categories))

FittedFormula.learn(Formula("log(breaks) ~ wool * tension + (1|wool)"), datasets.load("warpbreaks"))
print(sorted({"formulaic", "jax", "scipy.interpolate"} & set(sys.modules)))
"""


def test_polars_needs_no_pyarrow_and_a_formula_imports_neither_jax_nor_splines():
    run = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True)

    columns, slow_imports = run.stdout.splitlines()

    assert columns == "[[1.0, nan], [True, <NA>], ['a', nan], ['a', 'z']] ['z', 'a']"
    assert slow_imports == "[]"
