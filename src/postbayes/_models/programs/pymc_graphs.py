"""Translate PyMC for JAX: its graphs into functions, and its observed variables into NumPyro distributions."""

import importlib
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pymc as pm
from jax import Array
from jax.core import Tracer
from pymc.logprob.basic import transformed_conditional_logp
from pymc.logprob.utils import replace_rvs_by_values
from pymc.pytensorf import constant_fold
from pytensor.compile import mode
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.configdefaults import config
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors
from pytensor.scalar import Cast, Sigmoid
from pytensor.tensor.basic import constant
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.type import TensorType

from postbayes._engines.runtime.compiling import TRACING, PyTree, float64
from postbayes._errors import DataError, ModelError
from postbayes._models.compiled import Site
from postbayes._models.programs.program import check_observed, report_failures

Variable: TypeAlias = Any
"""A PyTensor variable, which stands for the graph that computes it. Its class leaves `name` and `owner` optional."""

SharedValues: TypeAlias = dict[Variable, np.ndarray]
"""Values to use in place of those that the model's shared variables hold, so that the model is never changed."""

_BACKEND = "pytensor.link.jax.dispatch"
_IS_OUR_CONVERSION = ContextVar("is_our_conversion", default=False)


@contextmanager
def jax_backend() -> Iterator[None]:
    """Make PyTensor's JAX backend available in float64, and report its failures as the model's."""
    failures = report_failures("The PyMC model cannot be run in JAX on these data.")
    with TRACING, float64(), warnings.catch_warnings(), config.change_flags(cxx=""), failures:
        warnings.filterwarnings("ignore", message="Skipping .* Op")
        if _BACKEND not in sys.modules:
            _import_backend()
        token = _IS_OUR_CONVERSION.set(True)
        try:
            yield
        finally:
            _IS_OUR_CONVERSION.reset(token)


def _import_backend() -> None:
    """Import the backend, and put off its change of JAX's precision until someone else uses it.

    The import sets the precision for the whole process, which a fit must not do. But PyMC's own JAX samplers
    count on it, and a module is imported only once, so they would run in float32 after a fit. They all begin by
    converting a graph, so the first conversion that is not ours makes the change.
    """
    with ThreadPoolExecutor(1) as pool:  # A new thread sees the global setting, not this thread's.
        users_setting = pool.submit(jax.config.read, "jax_enable_x64").result()
    try:
        jax_funcify = importlib.import_module(_BACKEND).jax_funcify
    finally:
        jax.config.update("jax_enable_x64", users_setting)
    convert = jax_funcify.dispatch(FunctionGraph)

    @jax_funcify.register(FunctionGraph)
    def set_precision_and_convert(*args: object, **kwargs: object) -> Callable[..., PyTree]:
        if not _IS_OUR_CONVERSION.get():
            jax.config.update("jax_enable_x64", config.floatX == "float64")
            jax_funcify.register(FunctionGraph, convert)
        return convert(*args, **kwargs)


def to_jax(inputs: Sequence[Variable], outputs: PyTree, values: SharedValues) -> Callable[..., PyTree]:
    """A JAX function from the inputs to a pytree of outputs. Call this inside `jax_backend`."""
    leaves, structure = jax.tree.flatten(outputs)
    graph = FunctionGraph(list(inputs), _replace_shared(leaves, values), clone=True)
    # As in PyMC's own samplers, parameters outside their range give a log density of minus infinity.
    mode.JAX.including("local_check_parameter_to_ninf_switch").optimizer.rewrite(graph)  # pyright: ignore
    function = importlib.import_module(_BACKEND).jax_funcify(graph)
    return lambda *arrays: structure.unflatten(function(*arrays))


def find_shapes(variables: Sequence[Variable], values: SharedValues) -> list[tuple[int, ...]]:
    """The shape of each variable, found without drawing from it."""
    shapes = constant_fold(_replace_shared([variable.shape for variable in variables], values))
    return [tuple(np.asarray(shape).tolist()) for shape in shapes]


def _replace_shared(graphs: list[Variable], values: SharedValues) -> list[Variable]:
    """Copies of the graphs, with a constant in place of each shared array."""
    constants: dict[Variable, Variable] = {}
    for variable in ancestors(graphs):
        if isinstance(variable, SharedVariable) and isinstance(variable.type, TensorType):
            value = values[variable] if variable in values else variable.get_value()
            constants[variable] = constant(np.array(value), dtype=variable.type.dtype)
    return clone_replace(graphs, constants)


class Substitution(NamedTuple):
    """The variable that stands for each random variable in a graph, and the transform between the two."""

    values: dict[Variable, Variable]
    transforms: dict[Variable, Any]

    def apply(self, graphs: Sequence[Variable]) -> list[Variable]:
        """The graphs, with no random variable left in them."""
        return list(
            replace_rvs_by_values(list(graphs), rvs_to_values=self.values, rvs_to_transforms=self.transforms)
        )

    def log_densities(self, variables: Sequence[Variable], *, jacobian: bool = False) -> list[Variable]:
        """PyMC's own log density of each variable, not summed."""
        return transformed_conditional_logp(
            list(variables), rvs_to_values=self.values, rvs_to_transforms=self.transforms, jacobian=jacobian
        )


# Observed variables. Each becomes a site in two steps: a dict of graphs is chosen, and then made into the site
# once JAX has evaluated it.


def observed_graphs(variable: Variable, substitution: Substitution) -> dict[str, PyTree]:
    """The graphs for `observed_site`: a variable's parameters and values, or else just its log density."""
    translation = _translate(variable)
    if translation is None:
        return {"log_density": substitution.log_densities([variable])[0]}
    y = substitution.values[variable]
    if _applies(Cast, y):
        y = y.owner.inputs[0]  # PyMC would round a count of 2.5 down.
    return {"parameters": substitution.apply(translation.parameters), "y": y}


def observed_site(variable: Variable, arrays: Mapping[str, PyTree]) -> Site:
    """The site of a variable with observed values, which are checked."""
    if "log_density" in arrays:
        return Site.of_log_density(arrays["log_density"])
    distribution, y = _make_distribution(variable, arrays["parameters"]), arrays["y"]
    batch, rows = distribution.batch_shape, np.shape(y)[: np.ndim(y) - len(distribution.event_shape)]
    trailing_axes = zip(reversed(batch), reversed(rows), strict=False)
    if len(batch) > len(rows) or any(length not in (1, wanted) for length, wanted in trailing_axes):
        raise DataError(
            f'The observed variable "{variable.name}" has rows of shape {rows}, but its distribution has '
            f"shape {batch}. Make the shapes agree."
        )
    if not isinstance(y, Tracer):
        check_observed(variable.name, y, distribution.support)
    return Site(distribution, jnp.asarray(y, dtype=_value_type(distribution)))


def predictive_graphs(variable: Variable, substitution: Substitution) -> dict[str, PyTree]:
    """The graphs for `predictive_site`: a variable's parameters and its declared size."""
    node, translation = variable.owner, _translate(variable)
    if translation is None:
        raise ModelError(
            f'Only the log density of "{variable.name}" ({type(node.op).__name__}) is known, '
            "so the fit gives log_score but cannot predict. Use pm.sample_posterior_predictive on to_arviz()."
        )
    size, axes = node.op.size_param(node), range(variable.ndim - node.op.ndim_supp)
    lengths = [size[axis] if isinstance(size.type, TensorType) else constant(1) for axis in axes]
    return {"parameters": substitution.apply(translation.parameters), "size": substitution.apply(lengths)}


def predictive_site(variable: Variable, arrays: Mapping[str, PyTree]) -> Site:
    """The site of new rows: as many as the parameters have, since the declared size is often the fitted one."""
    node, distribution = variable.owner, _make_distribution(variable, arrays["parameters"])
    shape = [int(length) for length in arrays["size"]]
    for parameter, core_ndim in zip(node.op.dist_params(node), node.op.ndims_params, strict=True):
        batch = parameter.type.shape[: parameter.ndim - core_ndim]
        for axis in range(-len(batch), 0):
            if batch[axis] != 1:
                shape[axis] = distribution.batch_shape[axis]
    return Site(distribution, jnp.zeros((*shape, *distribution.event_shape), dtype=_value_type(distribution)))


def _value_type(distribution: dist.Distribution) -> type:
    """The type of a distribution's values: `int` for categories, which index an array, and otherwise `float`."""
    return int if isinstance(distribution, dist.CategoricalProbs) else float


# PyMC's distributions as NumPyro's, for the losses that need more than a log density. A parameter that PyMC would
# refuse becomes NaN, so that no formula gives a density there by accident.

_Maker: TypeAlias = Callable[..., dist.Distribution]

_TRUSTED: dict[str, Any] = {"validate_args": False}


def _positive(value: Array) -> Array:
    return jnp.where(value > 0, value, jnp.nan)


def _unit(value: Array) -> Array:
    return jnp.where((value >= 0) & (value <= 1), value, jnp.nan)


def _simplex(value: Array) -> Array:
    return jnp.where(jnp.isclose(value.sum(axis=-1, keepdims=True), 1), _unit(value), jnp.nan)


def _location_scale(family: _Maker) -> _Maker:
    return lambda loc, scale: family(loc, _positive(scale), **_TRUSTED)


def _all_positive(family: _Maker) -> _Maker:
    return lambda *parameters: family(*map(_positive, parameters), **_TRUSTED)


# Each takes the parameters of PyTensor's operation, which are not always those that the user wrote.
_MAKERS: dict[Any, _Maker] = {
    pm.Normal: _location_scale(dist.Normal),
    pm.Laplace: _location_scale(dist.Laplace),
    pm.Cauchy: _location_scale(dist.Cauchy),
    pm.Logistic: _location_scale(dist.Logistic),
    pm.Gumbel: _location_scale(dist.Gumbel),
    pm.LogNormal: _location_scale(dist.LogNormal),
    pm.StudentT: lambda nu, loc, scale: dist.StudentT(_positive(nu), loc, _positive(scale), **_TRUSTED),
    pm.Gamma: lambda shape, scale: dist.Gamma(_positive(shape), 1 / _positive(scale), **_TRUSTED),
    pm.InverseGamma: _all_positive(dist.InverseGamma),
    pm.Exponential: lambda scale: dist.Exponential(1 / _positive(scale), **_TRUSTED),
    pm.HalfNormal: lambda _, scale: dist.HalfNormal(_positive(scale), **_TRUSTED),
    pm.HalfCauchy: _all_positive(dist.HalfCauchy),
    pm.Beta: _all_positive(dist.Beta),
    pm.Weibull: lambda shape, scale: dist.Weibull(_positive(scale), _positive(shape), **_TRUSTED),
    pm.MvNormal: lambda loc, cov: dist.MultivariateNormal(loc, cov, **_TRUSTED),
    pm.Bernoulli: lambda p: dist.BernoulliProbs(_unit(p), **_TRUSTED),
    pm.Binomial: lambda n, p: dist.BinomialProbs(_unit(p), n.astype(int), **_TRUSTED),
    pm.BetaBinomial: lambda n, a, b: dist.BetaBinomial(_positive(a), _positive(b), n.astype(int), **_TRUSTED),
    pm.Categorical: lambda p: dist.CategoricalProbs(_simplex(p), **_TRUSTED),
    pm.Poisson: lambda mean: dist.Poisson(jnp.where(mean >= 0, mean, jnp.nan), **_TRUSTED),
    pm.NegativeBinomial: lambda n, p: dist.GammaPoisson(_positive(n), _unit(p) / (1 - p), **_TRUSTED),
}
# A probability rounds to 1 at a logit of 37, so the logit is used where the user gave one.
_MAKERS_FROM_LOGITS: dict[Any, _Maker] = {
    pm.Bernoulli: lambda logits: dist.BernoulliLogits(logits, **_TRUSTED),
    pm.Binomial: lambda n, logits: dist.BinomialLogits(logits, n.astype(int), **_TRUSTED),
    pm.NegativeBinomial: lambda n, logits: dist.GammaPoisson(_positive(n), jnp.exp(logits), **_TRUSTED),
}
_FAMILY_OF_OPERATION = {family.rv_type: family for family in _MAKERS}


class _Translation(NamedTuple):
    make: _Maker
    parameters: list[Variable]


def _translate(variable: Variable) -> _Translation | None:
    """How to make a variable's NumPyro distribution, and from which graphs; None if it is not in the table."""
    node = variable.owner
    family = _FAMILY_OF_OPERATION.get(type(node.op))
    if family is None:
        return None
    *leading, last = node.op.dist_params(node)
    logits = _find_logits(last) if family in _MAKERS_FROM_LOGITS else None
    if logits is None:
        return _Translation(_MAKERS[family], [*leading, last])
    return _Translation(_MAKERS_FROM_LOGITS[family], [*leading, logits])


def _make_distribution(variable: Variable, parameters: Sequence[Array]) -> dist.Distribution:
    translation = _translate(variable)
    assert translation is not None
    return translation.make(*(jnp.asarray(parameter, dtype=float) for parameter in parameters))


def _find_logits(probability: Variable) -> Variable | None:
    """The x in a probability that was written as sigmoid(x), perhaps with axes added afterwards."""
    node = probability.owner
    if node is not None and isinstance(node.op, DimShuffle):
        logits = _find_logits(node.inputs[0])
        return None if logits is None else node.op(logits)
    return probability.owner.inputs[0] if _applies(Sigmoid, probability) else None


def _applies(scalar_operation: type, variable: Variable) -> bool:
    """Whether the last step of a graph is this operation on each element."""
    node = variable.owner
    return node is not None and isinstance(getattr(node.op, "scalar_op", None), scalar_operation)
