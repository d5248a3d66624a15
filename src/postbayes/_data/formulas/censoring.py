"""Read a censored response from a table: which rows were seen exactly, and the bounds of the others."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from postbayes._data.formulas.evaluation import Evaluator
from postbayes._data.formulas.factors import Factor
from postbayes._data.formulas.known import EXACT, INTERVAL, LEFT, RIGHT, Known
from postbayes._data.formulas.response import Censoring, Response
from postbayes._data.formulas.syntax import Node
from postbayes._data.formulas.transforms import State
from postbayes._errors import DataError, listing

_CODES_OF_LABELS = {"left": LEFT, "none": EXACT, "right": RIGHT, "interval": INTERVAL}
_CODES_OF_R = np.array([RIGHT, EXACT, LEFT, INTERVAL])
"""What the statuses 0 to 3 stand for in `Surv(time, time2, event, type="interval")`."""


class CensoredRows(NamedTuple):
    """A censored response. `y` is the value, the bound of a one-sided row, or the middle of an interval."""

    y: np.ndarray
    known: Known


def read_censored(left: Response, evaluator: Evaluator) -> CensoredRows:
    """Evaluate a left side that has `censoring`."""
    censoring = left.censoring
    assert censoring is not None
    if censoring.status is None:
        return _read_two_ends(left, censoring, evaluator)

    y = evaluator.numbers(left.value).copy()
    codes = _read_status(censoring, censoring.status, evaluator)
    if censoring.upper is not None:
        return _with_intervals(left, y, evaluator.open_ended_numbers(censoring.upper), codes, evaluator)
    if (codes == INTERVAL).any():
        raise DataError(
            f'"{censoring.status.name}" marks an interval in {evaluator.columns.describe_rows(codes == INTERVAL)}, '
            f"so give the upper ends too: {left.value.text} | cens({censoring.status.text}, upper). If it holds "
            f"R's 1 for censored and 2 for an event, write Surv({left.value.text}, {censoring.status.text})."
        )
    if censoring.entry is None:
        return CensoredRows(y, Known(censoring=codes))

    entry = evaluator.numbers(censoring.entry).copy()
    if (entry >= y).any():
        raise DataError(
            f'In "{left.name}", "{left.value.name}" must be later than "{censoring.entry.name}", but is not in '
            f"{evaluator.columns.describe_rows(entry >= y)}. Correct or remove those rows. For a time that lies "
            'between two ends, write Surv(lower, upper, type="interval2").'
        )
    return CensoredRows(y, Known(censoring=codes, entry=entry))


def coding_note(left: Response, states: dict[str, State]) -> str | None:
    """A sentence that says so if the events were read in R's coding of 1 and 2."""
    status = left.censoring and left.censoring.status
    if status is None or states.get(_state_key(status), {}).get("event") != 2:
        return None
    return f'"{status.name}" is read as in R: 2 is an event, and 1 is a censored time.'


def _read_status(censoring: Censoring, status: Node, evaluator: Evaluator) -> np.ndarray:
    """Each row's code, as a float."""
    if censoring.kind == "cens":
        return _read_cens(status, evaluator)
    values = _numbers_of_events(status, evaluator)
    if censoring.kind == "interval":
        needs = "0 (right-censored), 1 (an event), 2 (left-censored) or 3 (an interval)"
        _require_codes(status, values, (0, 1, 2, 3), f"{needs}.", evaluator)
        return _CODES_OF_R[values.astype(int)].astype(float)

    if evaluator.learning:
        is_coded_from_one = values.min() >= 1 and (values == 2).any()
        evaluator.state.states[_state_key(status)] = {"event": 2.0 if is_coded_from_one else 1.0}
    event = int(evaluator.state.states[_state_key(status)]["event"])
    advice = (
        f"To say which value is the event, write {status.text} == {values.max(initial=1):.15g} inside Surv()."
    )
    if not evaluator.learning:
        advice = "That is how the fitted rows were coded."
    needs = f"{event} for an event and {event - 1} for a censored time. {advice}"
    _require_codes(status, values, (event - 1, event), needs, evaluator)
    return np.where(values == event, float(EXACT), float(LEFT if censoring.kind == "left" else RIGHT))


def _numbers_of_events(status: Node, evaluator: Evaluator) -> np.ndarray:
    labels = evaluator.labels_or_numbers(status)
    if not isinstance(labels, Factor):
        return labels
    present = labels.present()
    raise DataError(
        f'"{status.name}" holds the labels {listing(present)}, which do not say what an event is. Name it inside '
        f'Surv(), as in {status.text} == "{present[-1] if present else "dead"}".'
    )


def _read_cens(status: Node, evaluator: Evaluator) -> np.ndarray:
    values = evaluator.labels_or_numbers(status)
    if not isinstance(values, Factor):
        needs = "-1 (left-censored), 0 (not censored), 1 (right-censored) or 2 (an interval)."
        _require_codes(status, values, (LEFT, EXACT, RIGHT, INTERVAL), needs, evaluator)
        return values.copy()
    unknown = values.unseen(list(_CODES_OF_LABELS))
    if unknown:
        raise DataError(
            f'cens() needs the labels {listing(_CODES_OF_LABELS)}, but "{status.name}" has {listing(unknown)} in '
            f"{evaluator.columns.describe_rows(values.isin(unknown))}. Rename them, or say which rows are "
            f'right-censored, as in cens({status.text} == "{unknown[0]}").'
        )
    return np.array([_CODES_OF_LABELS.get(level, EXACT) for level in values.levels], float)[values.codes]


def _require_codes(
    status: Node, values: np.ndarray, allowed: tuple[int, ...], needs: str, evaluator: Evaluator
) -> None:
    is_other = ~np.isin(values, allowed)
    if is_other.any():
        others = [f"{value:.15g}" for value in pd.unique(values[is_other])]
        raise DataError(
            f'"{status.name}" has {listing(others, 4)} in {evaluator.columns.describe_rows(is_other)}, but must '
            f"hold {needs}"
        )


def _read_two_ends(left: Response, censoring: Censoring, evaluator: Evaluator) -> CensoredRows:
    """Read `Surv(lower, upper, type="interval2")`, in which an open end is missing or infinite."""
    assert censoring.upper is not None
    lower = evaluator.open_ended_numbers(left.value)
    upper = evaluator.open_ended_numbers(censoring.upper)
    has_lower, has_upper = lower > -np.inf, upper < np.inf
    if not (has_lower | has_upper).all():
        raise DataError(
            f'"{left.value.name}" and "{censoring.upper.name}" are both open in '
            f"{evaluator.columns.describe_rows(~(has_lower | has_upper))}, so nothing is known of the response. "
            "Remove those rows; dropna=True does so if both are missing."
        )
    codes = np.select([~has_lower, ~has_upper, lower == upper], [LEFT, RIGHT, EXACT], INTERVAL).astype(float)
    y = np.where(has_lower, lower, upper)
    if np.isinf(y).any():
        raise _reversed_ends_error(left, np.isinf(y), evaluator)
    return _with_intervals(left, y, upper, codes, evaluator)


def _with_intervals(
    left: Response, y: np.ndarray, upper: np.ndarray, codes: np.ndarray, evaluator: Evaluator
) -> CensoredRows:
    """The rows, of which those coded as intervals run from `y` to `upper`."""
    codes = np.where((codes == INTERVAL) & (upper == np.inf), RIGHT, codes)
    codes = np.where((codes == INTERVAL) & (upper == y), EXACT, codes)
    is_reversed = (codes == INTERVAL) & ~(upper > y)
    if is_reversed.any():
        raise _reversed_ends_error(left, is_reversed, evaluator)
    upper = np.where(codes == INTERVAL, upper, y)
    return CensoredRows(y + (upper - y) / 2, Known(censoring=codes, lower=y, upper=upper))


def _reversed_ends_error(left: Response, is_faulty: np.ndarray, evaluator: Evaluator) -> DataError:
    return DataError(
        f'An interval runs from "{left.value.name}" up to "{left.open_ends[-1].name}", but its upper end is '
        f"missing or below the lower one in {evaluator.columns.describe_rows(is_faulty)}. Correct those rows."
    )


def _state_key(status: Node) -> str:
    """Where a formula's state keeps the value that marks an event."""
    return f"Surv(event={status.text})"
