"""The `Simulator` model, as the user states it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpyro.distributions as dist

from postbayes._engines.runtime.record import Record
from postbayes._errors import ModelError
from postbayes._models import iid
from postbayes._models.problem import Predictor, Problem, RowOptions
from postbayes._models.simulator.prediction import SimulatorPredictor
from postbayes._models.simulator.running import Runner
from postbayes._models.specification import Specification


@dataclass(frozen=True, eq=False, repr=False)
class Simulator(Specification):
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

    def __post_init__(self) -> None:
        object.__setattr__(self, "prior", iid.checked_prior("Simulator", self.prior))
        if not callable(self.simulate):
            raise ModelError(f"Simulator needs a function simulate(key, params), not {self.simulate!r}.")

    def __repr__(self) -> str:
        return f"Simulator({iid.function_name(self.simulate)})"

    def _private_data(self, data: Any, options: RowOptions) -> Any:
        return iid.private_rows(data)

    def _bind(
        self, data: Any, options: RowOptions, record: Record, anchors: Mapping[str, Any] | None
    ) -> Problem:
        rows, prior = iid.sample_rows(data, options, record), iid.Prior.of(self.prior)
        runner = Runner(self.simulate, rows.values.shape[1:])
        family = runner.family(prior.example(0))
        runner.check(family, prior)
        record.choose(model=repr(self))
        return iid.assemble(
            prior,
            rows,
            family,
            predictor=SimulatorPredictor(self.simulate, runner.event),
            only="simulates",
            simulate_on_host=runner.on_host if family.function is None else None,
        )

    def _stored(self, predictor: Predictor | None) -> dict[str, Any]:
        assert isinstance(predictor, SimulatorPredictor)
        return {"event": list(predictor.event)}

    @classmethod
    def _predictor(cls, stored: Mapping[str, Any], model: Any) -> Predictor:
        return SimulatorPredictor(model and model.simulate, tuple(stored["event"]))
