"""A loss written by the user as a plain function of the parameters and the data."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution

from postbayes._engines.runtime.compiling import TRACING
from postbayes._engines.runtime.freezing import Frozen, freeze
from postbayes._errors import ModelError
from postbayes._models.compiled import Blocks, State
from postbayes._models.model import Capability
from postbayes._models.problem import Problem
from postbayes._validation import flag
from postbayes.losses._base import Loss, Scales, Scorer

LossFunction = Callable[[Mapping[str, Any], Mapping[str, Any]], Any]


class Custom(Loss):
    """Any loss that can be written in JAX.

    Attributes:
        fn: `fn(params, data)` takes the parameters by name and the data as a dict (for a formula, the
            numeric columns that it reads), and gives one value a row.
        per_row: False if `fn` gives one total instead. A total cannot be calibrated, so it needs a
            number as its rate.
        smooth: False if it has kinks, as an absolute value has.

    Examples:
        >>> from postbayes import losses
        >>> loss = losses.Custom(lambda params, data: (data["y"] - params["mu"]) ** 2 / 2)
    """

    fn: LossFunction
    per_row: bool
    smooth: bool  # pyright: ignore[reportIncompatibleVariableOverride]
    predictive: ClassVar[bool] = False
    _is_sealed = True
    _reads_parameters = True
    _takes = Capability.PARAMETERS

    def __init__(self, fn: LossFunction, *, per_row: bool = True, smooth: bool = True) -> None:
        if not callable(fn):
            raise ModelError(f"Custom needs a function fn(params, data), not {fn!r}.")
        self.fn, self.per_row = fn, flag("Custom", "per_row", per_row)
        self.smooth = flag("Custom", "smooth", smooth)  # pyright: ignore[reportIncompatibleVariableOverride]

    def __call__(self, distribution: Distribution, y: Array) -> Array:
        raise ModelError("A Custom loss reads the parameters, not a distribution. Call its fn instead.")

    def __repr__(self) -> str:
        switched_off = [f"{name}=False" for name in ("per_row", "smooth") if not getattr(self, name)]
        arguments = [getattr(self.fn, "__name__", "fn"), *switched_off]
        return f"Custom({', '.join(arguments)})"

    @property
    def _has_rows(self) -> bool:
        return self.per_row

    def _bind(self, problem: Problem, scales: Scales) -> Scorer:
        data = problem.data.arrays()

        def losses(values: Blocks) -> Array:
            result = jnp.asarray(self.fn(problem.parameters.name(values), data), dtype=float)
            self._check_shape(result.shape, len(problem.index))
            return result.ravel()

        with TRACING:
            values = jax.eval_shape(lambda theta: problem.model(theta).values, np.zeros(problem.model.size))
        try:
            return _FunctionScorer(freeze(losses, values))
        except ModelError:
            raise
        except Exception as error:
            raise ModelError(
                f"{self!r} failed, given the parameters {list(problem.parameters.coordinates)[:8]} "
                f"and the data {list(data)}. It must be written in jax.numpy. {type(error).__name__}: {error}"
            ) from error

    def _check_shape(self, shape: tuple[int, ...], rows: int) -> None:
        """Refuse a result of the wrong shape. If the model has no rows, any vector will do."""
        fits_rows = np.prod(shape) == rows if rows else len(shape) == 1 and shape[0] > 0
        if not self.per_row:
            if np.prod(shape) != 1:
                raise ModelError(f"{self!r} should give one total, but gave an array of shape {shape}.")
        elif not shape:
            raise ModelError(f"{self!r} gave one number. Return one value a row, or say per_row=False.")
        elif not fits_rows:
            expected = f"each of the {rows} rows" if rows else "each row"
            raise ModelError(
                f"{self!r} should give one value for {expected}, but gave an array of shape {shape}."
            )


class _FunctionScorer(Scorer):
    frozen: Frozen

    def __call__(self, state: State) -> Array:
        return self.frozen(state.values)
