"""The command that certifies a predictor."""

from typing import Annotated, Any, Literal

from cyclopts import Parameter

import postbayes as pb
from postbayes._cli import files, results
from postbayes._cli.console import show, tell
from postbayes._cli.flags import MODEL, OUTPUT, Fitting, Reading, Source, Switch

_READING = Reading()
_FIGURES = ("bound", "risk", "kl", "n", "delta", "holdout_bound", "is_vacuous")


def certify(
    table: Source,
    formula: str,
    /,
    *,
    delta: float = 0.05,
    prior_share: float = 0.5,
    seed: int | None = None,
    family: Annotated[str | None, Parameter(group=MODEL)] = None,
    hidden: Annotated[list[int] | None, Parameter(group=MODEL)] = None,
    loss: Annotated[Literal["absolute", "squared"] | None, Parameter(group=MODEL)] = None,
    cap: Annotated[float | None, Parameter(group=MODEL)] = None,
    frequency: Annotated[str | None, Parameter(group=MODEL)] = None,
    cluster: Annotated[str | None, Parameter(group=MODEL)] = None,
    dropna: Annotated[bool, Parameter(group=MODEL)] = False,
    reading: Reading = _READING,
    predict: Annotated[str | None, Parameter(group=OUTPUT)] = None,
    json: Switch = False,
) -> None:
    """Fit a predictor, and prove a bound on its error rate or its mean loss over new rows.

    For example: `postbayes certify tumours.csv "diagnosis ~ ." --seed 1`

    Args:
        table: A CSV, TSV, workbook or Parquet file, or `-` for standard input.
        formula: An R formula, in quotes.
        delta: The chance that the bound is false; 0.05 by default.
        prior_share: The share of the rows that fit the prior; 0.5 by default.
        seed: The same seed gives the same certificate. Without one, a seed is drawn and printed.
        family: As for fit. By default labels, or only 0 and 1, are classes. For numbered classes give categorical.
        hidden: Certify a neural network with a hidden layer this wide. Can be repeated.
        loss: For a regression: the error to bound.
        cap: For a regression: where that error is cut off. It must not be read off the data.
        frequency: The column that says how many independent observations each row stands for.
        cluster: The column that names the independent unit.
        dropna: Leave out rows with a missing value. Otherwise they are an error.
        predict: Print the certified predictions for this table as CSV, and the certificate on standard error.
        json: Print one JSON object instead of text.
    """
    from postbayes._data.tables import as_table

    model = formula if family is None else pb.Regression(formula, family=family)
    if hidden:
        if family is None and loss is None:
            raise pb.ModelError(
                "--hidden needs --family bernoulli or categorical or, for a regression, --loss and --cap."
            )
        model = pb.Network(formula, hidden=hidden, family=family or "gaussian")
    # The rows are split at random, so even a large file is read whole.
    rows = as_table(files.read_for(formula, table, reading, Fitting(frequency=frequency, cluster=cluster)))
    with files.explaining_rows(rows):
        found = pb.certify(
            model,
            rows,
            delta=delta,
            seed=seed,
            loss=loss,
            cap=cap,
            prior_share=prior_share,
            frequency=frequency,
            cluster=cluster,
            dropna=dropna,
        )
    result: dict[str, Any] = {name: getattr(found, name) for name in _FIGURES} | {"info": found.info}
    predictions = None
    if predict is not None:
        new = found._formula.design.read(files.unread(predict, reading), response=False)
        with files.explaining_rows(new):
            predictions = found.predict(new)
        result |= {"rows": predictions.index, "predictions": predictions}
    if json:
        results.show_json(result)
    elif predictions is None:
        show(found._text(warnings=[]))
    else:
        tell(found._text(warnings=[]))
        results.show_csv(predictions.map(results.as_text).to_frame())
