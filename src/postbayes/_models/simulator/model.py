"""The `Simulator` model, as the user states it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpyro.distributions as dist

from postbayes._data.rows import Rows
from postbayes._engines.runtime.record import Record
from postbayes._errors import ModelError
from postbayes._models import iid
from postbayes._models.model import Capability
from postbayes._models.prediction import Forecaster
from postbayes._models.problem import Anchors, Likelihood, Problem
from postbayes._models.simulator.prediction import SimulatorForecaster
from postbayes._models.simulator.running import Runner


@dataclass(frozen=True, eq=False, repr=False)
class Simulator(iid.IidModel):
    """Independent rows from a distribution that can be simulated, but has no density to write down.

    Fit it with `Robust()`, or with the `MMD` or `Energy` loss.

    Attributes:
        prior: A NumPyro distribution for each parameter, by name.
        simulate: `simulate(key, params)` gives one observation, and takes all its randomness from the key.
            Written in JAX it is compiled, and differentiated if it is smooth in the parameters. In plain NumPy
            it begins with `rng = np.random.default_rng(key)`.

    Examples:
        >>> import jax, numpyro.distributions as dist
        >>> model = Simulator({"mu": dist.Normal(0, 10)}, lambda key, p: p["mu"] + jax.random.normal(key))
    """

    prior: Mapping[str, dist.Distribution]
    simulate: Callable[[Any, Mapping[str, Any]], Any]

    _tag: ClassVar[str] = "Simulator"
    _called: ClassVar[str] = "the Simulator"
    _offers: ClassVar[Capability] = Capability.PARAMETERS | Capability.IDENTIFIED | Capability.SIMULATIONS

    def __post_init__(self) -> None:
        object.__setattr__(self, "prior", iid.checked_prior("Simulator", self.prior))
        if not callable(self.simulate):
            raise ModelError(f"Simulator needs a function simulate(key, params), not {self.simulate!r}.")

    def __repr__(self) -> str:
        return f"Simulator({iid.function_name(self.simulate)})"

    @classmethod
    def _refusal(cls, asker: str) -> str:
        return (
            f"{asker} needs a density, and a Simulator has none. Use Robust(), Gibbs(losses.MMD()) or "
            "Gibbs(losses.Energy())."
        )

    def _problem(self, rows: Rows, record: Record, anchors: Anchors | None) -> Problem:
        y, units = iid.observations(rows, record)
        prior, runner = iid.Prior.of(self.prior), Runner(self.simulate, y.shape[1:])
        family = runner.family(prior.example(0))
        runner.check(family, prior)
        record.choose(model=repr(self))
        on_host = runner.on_host if family.function is None else None
        likelihood = Likelihood("simulations", simulate_on_host=on_host)
        return iid.iid_problem(
            prior, y, units, family, likelihood, SimulatorForecaster(self.simulate, runner.event)
        )

    @classmethod
    def _restore_forecaster(cls, stored: Mapping[str, Any], model: Any, rows: Rows) -> Forecaster:
        simulate = None if model is None else model.simulate
        return SimulatorForecaster(simulate, tuple(stored["state"]["event"]))
