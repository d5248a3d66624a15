"""The `Copula` rule: check the rows, choose the bandwidths, and pass over the rows in several orders.

The mathematics is in `copula_recursion`, and what the fit can then be asked is in `copula_draws`.
"""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
from scipy import optimize, special

from postbayes._engines.run import Run
from postbayes._engines.runtime.record import Record
from postbayes._errors import DataError, ModelError, listing, plural
from postbayes._models.problem import Problem
from postbayes._updates.martingale import copula_draws
from postbayes._updates.martingale import copula_recursion as recursion
from postbayes._updates.martingale.rows import (
    ExpandedRows,
    Future,
    Horizon,
    check_row_count,
    new_seed,
    read_rows,
)
from postbayes._updates.martingale.rules import BuiltIn
from postbayes._validation import number, whole_number

_MIN_RHO = 0.8
"""On Normal data the score is best at 0, but the sd's own sd is under 2ρ² times its standard error."""

_MAX_RHO = 0.999
_MIN_RHO_X = 0.1
_FLAT_RHO_X = 0.3
_INITIAL_LOGITS_X = (-2.0, -0.75, 0.5, 2.0)
_SEARCH_EFFORT = 2e6
_MAX_ROWS = 10_000
_MAX_ROWS_CLASSIFIED = 1000
_MAX_COLUMNS_FORWARD = 3
_MAX_SDS_FROM_MEAN = 25
_MIN_DISTINCT_VALUES = 10
_MIN_CLOUD_POINTS = 4096


@dataclass(frozen=True, repr=False)
class Copula(BuiltIn):
    r"""A smooth density that each row bends towards itself through a Gaussian copula.

    $p_i(y) = p_{i-1}(y)\,[1 - \alpha_i + \alpha_i c_\rho(P_{i-1}(y), P_{i-1}(y_i))]$, with
    $\alpha_i = (2 - 1/i)/(i + 1)$. Bare values get a density, joint if there are several columns. A formula
    gets the density of its response given the predictors, or the probability of a binary one. The work grows
    as the square of the rows, of which it takes up to 10,000.

    Attributes:
        rho: The bandwidth, between 0 and 1: the higher, the less smooth. One number, or one for each column.
            By default the one that best predicts each row from those before it.
        rho_x: The same for a formula's predictors: one number, or one for each column of the design.
        orders: Over how many random orders of the rows the fit is averaged.

    References:
        Fong, Holmes and Walker (2023).
    """

    rho: float | Sequence[float] | None = None
    _: KW_ONLY
    rho_x: float | Sequence[float] | None = None
    orders: int = 10

    def __post_init__(self) -> None:
        for name in ("rho", "rho_x"):
            given = getattr(self, name)
            if isinstance(given, list | tuple) or (isinstance(given, np.ndarray) and given.ndim):
                object.__setattr__(self, name, tuple(number("Copula", name, rho, 0, 0.9999) for rho in given))
            elif given is not None:
                object.__setattr__(self, name, number("Copula", name, given, 0, 0.9999))
        object.__setattr__(self, "orders", whole_number("Copula", "orders", self.orders, 1))

    def _fit_columns(self, problem: Problem, horizon: Horizon, run: Run) -> copula_draws.CopulaFit:
        rows = read_rows(self, problem, _MAX_ROWS)
        count, width = rows.y.shape
        future, is_binary = horizon.after(count), bool(rows.columns.levels)
        self._check_rows(rows, future)
        run.record.choose(orders=self.orders)
        table = np.hstack([rows.x, rows.y])
        centre, scale = table.mean(axis=0), table.std(axis=0)
        x, y = np.split((table - centre) / scale, [rows.x.shape[1]], axis=1)
        if is_binary:
            y = untied = rows.y
            learn, log_jacobian = recursion.learn_classifier, 0.0
        else:
            self._check_extremes(rows, y)
            untied = _jitter_ties(y, run.rng)
            learn, log_jacobian = recursion.learn_density, float(np.log(scale[-width:]).sum())

        orders = rows.random_orders(self.orders, run.rng)
        # With more rows their order matters less, so the search takes fewer orders.
        searched = orders[: max(1, round(_SEARCH_EFFORT / count**2))]
        rho, rho_x = self._choose_bandwidths(
            lambda *rhos: learn(untied[searched], x[searched], *rhos)[1], rows, run
        )
        self._report_bandwidths(rho, rho_x, run.record)
        if not is_binary:
            _report_ties(rows, rho[0] if self.rho is None else None, run.record)
        tick = run.progress.stage("Fitting the predictive")
        scores, log_score = learn(y[orders], x[orders], rho, rho_x, tick)
        run.record.choose(prequential_score=log_score - log_jacobian)

        predictor_fields = (rows.columns, future, new_seed(run.rng), run.draws)
        copula_fields = (*predictor_fields, centre, scale, x, orders, rho, rho_x)
        future.report(run.record, "equal steps" if is_binary else "blocks of equal steps")
        if is_binary:
            return copula_draws.CopulaClassifier(*copula_fields, y[:, 0], scores)
        extremes = np.array([y[:, -1].min(), y[:, -1].max()])
        if width == 1:
            return copula_draws.CopulaDensity(*copula_fields, scores, extremes)
        z = _quasi_random_normals(max(_MIN_CLOUD_POINTS, 2 * count), width, run.rng)
        nodes = _quasi_random_normals(_MIN_CLOUD_POINTS, width, run.rng)
        points = recursion.invert(z, scores, rho, run.progress.stage("Sampling the predictive"))
        cloud = copula_draws.CopulaCloud(*predictor_fields, centre + scale * points, z, nodes, rho)
        if not future.forward:
            run.record.note(
                "With several columns, the draws of means, sds, margins and minimisers are right to first order in "
                "1/n, and are not paired with the draws of the density."
            )
        return copula_draws.CopulaJoint(*copula_fields, scores, extremes, cloud)

    def _check_rows(self, rows: ExpandedRows, future: Future) -> None:
        count, width = rows.y.shape
        if rows.columns.levels:
            check_row_count(self, count, _MAX_ROWS_CLASSIFIED, " to classify")
        check_row_count(self, count, _MAX_ROWS // width, f" of {width} columns")
        if future.forward and width > _MAX_COLUMNS_FORWARD:
            raise ModelError(
                f"The forward simulation weighs a fixed set of points, which is too coarse beyond "
                f"{_MAX_COLUMNS_FORWARD} columns. Leave out forward=True."
            )
        rows.require_variation(self)

    def _check_extremes(self, rows: ExpandedRows, standardised: np.ndarray) -> None:
        sds = np.abs(standardised)
        row, column = np.unravel_index(sds.argmax(), sds.shape)
        if sds[row, column] > _MAX_SDS_FROM_MEAN:
            raise DataError(
                f'"{rows.columns.names[column]}" has the value {rows.y[row, column]:.6g}, which is '
                f"{sds[row, column]:.0f} sds from its mean, and {self!r} starts from a Normal that cannot reach it. "
                "Transform the column, as by a logarithm, or use predictives.Urn()."
            )

    def _choose_bandwidths(
        self, log_score: Callable[[np.ndarray, np.ndarray], float], rows: ExpandedRows, run: Run
    ) -> tuple[np.ndarray, np.ndarray]:
        """A bandwidth for each column and each predictor. Where the user gave none, they share the best one."""
        given = _broadcast_bandwidth("rho", self.rho, rows.columns.names)
        given_x = _broadcast_bandwidth("rho_x", self.rho_x, rows.predictors)
        if given is not None and given_x is not None:
            return given, given_x

        def bandwidths(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """The search is over one or two logits, that of rho first."""
            shared = special.expit(logits)
            rho = np.full(rows.y.shape[1], shared[0]) if given is None else given
            rho_x = np.full(rows.x.shape[1], shared[-1]) if given_x is None else given_x
            return rho, rho_x

        def loss(logits: np.ndarray) -> float:
            return -log_score(*bandwidths(logits))

        run.progress.stage("Choosing the bandwidth")
        is_free = [given is None, given_x is None]
        bounds = special.logit([[_MIN_RHO, _MAX_RHO], [_MIN_RHO_X, _MAX_RHO]])[is_free]
        start = np.full(len(bounds), 2.0)
        if given_x is None:
            # With many predictors the score has a second peak near rho_x = 1, where no row informs another.
            start = min([np.r_[start[:-1], logit] for logit in _INITIAL_LOGITS_X], key=loss)
        options = {"eps": 1e-5, "gtol": 1e-4, "ftol": 1e-7}
        return bandwidths(optimize.minimize(loss, start, bounds=bounds, options=options).x)

    def _report_bandwidths(self, rho: np.ndarray, rho_x: np.ndarray, record: Record) -> None:
        for name, values in [("rho", rho), ("rho_x", rho_x)]:
            if values.size:
                record.choose(**{name: values.tolist() if np.ptp(values) else float(values[0])})
        if self.rho is not None and rho.min() < 0.5:
            record.warn(
                f"With rho={rho.min():g} new rows hardly move the predictive, so the intervals are too narrow: "
                "the mean's sd is about 2 × rho times its standard error. Use 0.7 or more, or leave rho out."
            )
        if self.rho is None and rho[0] < _MIN_RHO + 1e-4:
            record.note(
                f"rho is held at {_MIN_RHO:.2f}. The data would take a smoother predictive, but its intervals would be "
                "narrower than the data justify."
            )
        # The kernel is a product over the predictors, so many small bandwidths act as one larger.
        if self.rho_x is None and rho_x.size and np.linalg.norm(rho_x) < _FLAT_RHO_X:
            record.note(
                f"rho_x is {rho_x[0]:.2f}, so rows count nearly alike wherever their predictors lie. That all but "
                "rules out an effect of the predictors, and the intervals do not allow for one."
            )


def _broadcast_bandwidth(
    argument: str, given: float | Sequence[float] | None, columns: Sequence[str]
) -> np.ndarray | None:
    """The user's bandwidth for each of these columns, or None if one is to be chosen."""
    if given is None:
        return None if columns else np.zeros(0)
    if not columns:
        raise ModelError(
            f"Copula: {argument} is the bandwidth of a formula's predictors, and there are none."
        )
    if isinstance(given, Sequence) and len(given) != len(columns):
        raise ModelError(
            f"Copula: {argument} has {plural(len(given), 'number')}. Give one, or one for each of {listing(columns)}."
        )
    return np.full(len(columns), given, dtype=float)


def _jitter_ties(y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Spread each column's tied values over the usual gap between values, as if they had not been rounded."""
    jittered = y.copy()
    for column in jittered.T:
        distinct, codes, copies = np.unique(column, return_inverse=True, return_counts=True)
        column += (copies[codes] > 1) * np.median(np.diff(distinct)) * rng.uniform(-0.5, 0.5, len(column))
    return jittered


def _report_ties(rows: ExpandedRows, chosen_rho: float | None, record: Record) -> None:
    """Say whether the values suit a density. Rounded ones do, but not a few separate ones or a point mass."""
    count, faults, rounded = len(rows.y), [], []
    for name, column in zip(rows.columns.names, rows.y.T, strict=True):
        values, copies = np.unique(column, return_counts=True)
        mode = copies.argmax()
        neighbours = np.pad(copies, 1)[[mode, mode + 2]]  # Rounding would give these about as many copies.
        if len(values) < min(_MIN_DISTINCT_VALUES, count / 2):
            faults.append(f'"{name}" takes only {len(values)} values')
        elif copies[mode] > max(5, 0.05 * count, 5 * np.median(copies), 4 * neighbours.max()):
            faults.append(f'"{name}" is {values[mode]:.6g} in {copies[mode]:,} of {count:,} rows')
        elif len(values) < 0.9 * count:
            rounded.append(name)
    if rounded and chosen_rho is not None:
        record.note(f"In choosing rho, the ties in {listing(rounded)} were taken to come from rounding.")
    if faults:
        text = (
            f"{' and '.join(faults)}. A density does not describe such ties, and its peaks there depend on rho "
            "alone. predictives.Urn() suits discrete values."
        )
    elif chosen_rho is not None and chosen_rho > _MAX_RHO - 1e-5:
        text = (
            f"rho reached its bound of {_MAX_RHO}: the values have ties, or lie in clusters that are "
            "tight beside their sd. The density is too smooth there. Transform them, or use predictives.Urn()."
        )
    else:
        record.assess("ties", 0, "pass", "The values suit a density.", assumption="A1")
        return
    record.assess("ties", len(faults), "warn", text, assumption="A1")
    record.warn(text)


def _quasi_random_normals(count: int, width: int, rng: np.random.Generator) -> np.ndarray:
    """At least so many standard Normal points from a Sobol sequence, whose length must be a power of 2."""
    from scipy.stats import qmc

    sequence = qmc.Sobol(width, seed=rng)  # pyright: ignore[reportCallIssue]
    return special.ndtri(np.clip(sequence.random(1 << (count - 1).bit_length()), 1e-9, 1 - 1e-9))
