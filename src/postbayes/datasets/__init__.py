"""Small classic tables for examples and tests. CREDITS.md, beside them, gives their sources in full."""

from importlib import resources

import pandas as pd

from postbayes._errors import DataError, listing

__all__ = ["load"]

_NAMES = ("boston", "engel", "galaxies", "hbk", "newcomb", "phones", "sleepstudy", "stars", "warpbreaks")
_ALIASES = {"starscyg": "stars"}
# The columns that are factors in R. Tension keeps R's order, so that "L" is the baseline here too.
_FACTORS = {"wool": "category", "tension": pd.CategoricalDtype(["L", "M", "H"]), "Subject": "category"}


def load(name: str) -> pd.DataFrame:
    """Load an example table.

    | Name | Rows | Holds | From the R package | Original authors |
    |---|---|---|---|---|
    | `boston` | 506 | house values (`medv`) by census tract | MASS | Harrison and Rubinfeld (1978) |
    | `engel` | 235 | `foodexp` and `income` of households | quantreg | Engel; Koenker and Bassett (1982) |
    | `galaxies` | 82 | `velocity` in km/s | MASS | Postman, Huchra and Geller (1986); Roeder (1990) |
    | `hbk` | 75 | `Y`, `X1` to `X3`; ten bad rows come first | robustbase | Hawkins, Bradu and Kass (1984) |
    | `newcomb` | 66 | passage `time` of light, in ns above 24,800 | MASS | Newcomb (1882); Stigler (1977) |
    | `phones` | 24 | millions of `calls` in Belgium by `year` | MASS | Rousseeuw and Leroy (1987) |
    | `sleepstudy` | 180 | `Reaction` in ms by `Days` and `Subject` | lme4 | Belenky and others (2003) |
    | `stars` | 47 | `log.light` and `log.Te` in CYG OB1 | robustbase | Doom; Rousseeuw and Leroy (1987) |
    | `warpbreaks` | 54 | `breaks` in yarn by `wool` and `tension` | datasets | Tippett (1950) |

    `boston` comes without the column `black`. That column transforms each town's share of Black residents in
    a way that builds in an assumption about race and house prices, and the share cannot be recovered from it.

    Args:
        name: A name above, in any letter case. `stars` also answers to its name in R, `starsCYG`.

    Returns:
        A new DataFrame, with rows numbered from 0.

    Examples:
        >>> load("phones").shape
        (24, 2)
    """
    key = str(name).casefold()
    key = _ALIASES.get(key, key)
    if key not in _NAMES:
        raise DataError(f'There is no example table "{name}". The choices are {listing(_NAMES, 20)}.')
    with resources.files(__name__).joinpath(f"{key}.csv").open("rb") as file:
        table = pd.read_csv(file, dtype={"Subject": str})
    return table.astype({column: kind for column, kind in _FACTORS.items() if column in table})
