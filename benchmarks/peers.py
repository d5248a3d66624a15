"""The posteriors of the speed benchmarks, written for NumPyro and nutpie without postbayes.

Run as a script, it is the whole process that a NumPyro user would run for Boston's ordinary posterior:
 `python peers.py FILE.csv`.
"""

import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.infer import MCMC, NUTS, init_to_value

RATE = 100.0
"""The loss is read nearer to its minimiser and weighted this much more, which keeps it quadratic."""

CHAINS, DRAWS, WARM_UP = 4, 1000, 400

Sampler = Callable[[int], np.ndarray]
"""From a seed to draws shaped (chain, draw, coordinate)."""


def boston_matrix(homes: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """The predictors and the response, in the order of the formula."""
    h = homes
    columns = [h.nox**2, h.rm**2, h.age, np.log(h.dis), np.log(h.rad), h.tax, h.ptratio, np.log(h.lstat)]
    return np.column_stack([*columns, h.crim, h.zn, h.indus, h.chas]), np.log(h.medv).to_numpy()


def diamonds_matrix(stones: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """The same for the diamonds."""
    levels = pd.get_dummies(stones[["cut", "color", "clarity"]], drop_first=True, dtype=float)
    return np.column_stack([np.log(stones.carat), levels, stones.depth, stones.table]), np.log(
        stones.price
    ).to_numpy()


class CalibratedRegression:
    """A Gaussian regression under a calibrated log loss, on standardised predictors as a careful user would write it.

    The vector holds the intercept at the predictors' means, the standardised slopes and log sigma. The
    priors are N(0, 100²) on the coefficients in their own units and InverseGamma(1, 0.01) on sigma.
    The peers are given the calibration for free: the loss is warped to the mean and covariance of our `draws`.
    """

    def __init__(self, x: np.ndarray, y: np.ndarray, draws: np.ndarray) -> None:
        self.centre, self.scale = x.mean(axis=0), x.std(axis=0)
        self.x, self.y = np.column_stack([np.ones(len(y)), (x - self.centre) / self.scale]), y
        fit = np.linalg.lstsq(self.x, y)[0]
        self.anchor = np.append(fit, np.log(np.std(y - self.x @ fit)))

        slopes = draws[:, 1:-1]
        theta = np.column_stack(
            [draws[:, 0] + slopes @ self.centre, slopes * self.scale, np.log(draws[:, -1])]
        )
        hessian = np.asarray(jax.hessian(lambda at: self.losses(at).sum())(self.anchor))
        root = np.linalg.cholesky(np.linalg.inv(hessian))
        self.warp = root @ np.linalg.inv(np.linalg.cholesky(np.cov(theta.T))) / np.sqrt(RATE)
        self.start = theta.mean(axis=0)

    def losses(self, theta: Any) -> Any:
        """Each row's log loss, less a constant."""
        z = (self.y - self.x @ theta[:-1]) * jnp.exp(-theta[-1])
        return theta[-1] + z**2 / 2

    def parameters(self, theta: Any) -> Any:
        """The intercept, the slopes and sigma, in the data's units."""
        slopes = theta[..., 1:-1] / self.scale
        intercept = theta[..., :1] - (slopes @ self.centre)[..., None]
        return jnp.concatenate([intercept, slopes, jnp.exp(theta[..., -1:])], axis=-1)

    def log_density(self, theta: Any) -> Any:
        """The log posterior of the vector."""
        values = self.parameters(theta)
        log_prior = -jnp.sum((values[:-1] / 100) ** 2) / 2 - theta[-1] - 0.01 / values[-1]
        return log_prior - RATE * self.losses(self.anchor + self.warp @ (theta - self.start)).sum()

    def numpyro_model(self) -> None:
        """The same, as a NumPyro model."""
        theta = numpyro.sample("theta", dist.ImproperUniform(dist.constraints.real, (), self.start.shape))
        numpyro.factor("posterior", self.log_density(theta))


def numpyro_sampler(
    model: Callable[[], None], start: dict[str, Any], **settings: Any
) -> Callable[[int], dict[str, Any]]:
    """NUTS with its chains in parallel, the whole run compiled once."""

    @jax.pmap
    def chain(key: Any) -> dict[str, Any]:
        kernel = NUTS(model, init_strategy=init_to_value(values=start), **settings)
        mcmc = MCMC(kernel, num_warmup=WARM_UP, num_samples=DRAWS, progress_bar=False)
        mcmc.run(key)
        return mcmc.get_samples()

    return lambda seed: jax.tree.map(np.asarray, chain(jax.random.split(jax.random.key(seed), CHAINS)))


def numpyro_run(model: Callable[[], None], **settings: Any) -> Callable[[int], dict[str, Any]]:
    """NUTS through NumPyro's own `MCMC.run`, on one object that is kept between calls."""
    lengths = {"num_warmup": WARM_UP, "num_samples": DRAWS, "num_chains": CHAINS}
    mcmc = MCMC(NUTS(model, **settings), **lengths, progress_bar=False, jit_model_args=True)

    def sample(seed: int) -> dict[str, Any]:
        mcmc.run(jax.random.key(seed))
        return jax.tree.map(np.asarray, mcmc.get_samples(group_by_chain=True))

    return sample


def nutpie_sampler(posterior: CalibratedRegression) -> Sampler:
    """nutpie with its low-rank mass matrix, on the model compiled from PyMC by Numba."""
    import nutpie
    import pymc as pm
    import pytensor.tensor as pt

    p = posterior
    with pm.Model() as model:
        theta = pm.Flat("theta", shape=p.start.size)
        slopes = theta[1:-1] / p.scale
        at = p.anchor + pt.dot(p.warp, theta - p.start)
        z = (p.y - pt.dot(p.x, at[:-1])) * pt.exp(-at[-1])
        loss = len(p.y) * at[-1] + (z**2).sum() / 2
        squares = (slopes**2).sum() + (theta[0] - pt.dot(slopes, p.centre)) ** 2
        pm.Potential("posterior", -squares / 2e4 - theta[-1] - 0.01 * pt.exp(-theta[-1]) - RATE * loss)
    built = nutpie.compile_pymc_model(model, initial_points={"theta": p.start}, jitter_rvs=set())
    settings = {
        "chains": CHAINS,
        "draws": DRAWS,
        "tune": WARM_UP,
        "adaptation": "low_rank",
        "progress_bar": False,
    }
    return lambda seed: np.asarray(nutpie.sample(built, seed=seed + 1, **settings).posterior["theta"])


def nutpie_slopes(
    x: np.ndarray, group: np.ndarray, y: np.ndarray, slope: str, factor: str, priors: dict[str, Any]
) -> Callable[[int], dict[str, Any]]:
    """nutpie on the non-centred model of varying intercepts and slopes, under Normal and half-Normal priors.

    With two columns, LKJ(1) is uniform on the one correlation.
    """
    import nutpie
    import pymc as pm

    with pm.Model() as model:
        a, b = (pm.Normal(name, priors[name].loc, priors[name].scale) for name in ("Intercept", slope))
        positive = "sigma", f"sd(Intercept|{factor})", f"sd({slope}|{factor})"
        sigma, *sds = (pm.HalfNormal(name, priors[name].scale) for name in positive)
        cor = pm.Uniform(f"cor(Intercept,{slope}|{factor})", -1, 1)
        white = pm.Normal("white", shape=(2, group.max() + 1))
        levels = pm.Deterministic(f"Intercept|{factor}", sds[0] * white[0])
        slopes = pm.Deterministic(
            f"{slope}|{factor}", sds[1] * (cor * white[0] + (1 - cor**2) ** 0.5 * white[1])
        )
        pm.Normal("y", a + levels[group] + (b + slopes[group]) * x, sigma, observed=y)
    built = nutpie.compile_pymc_model(model)
    settings = {"chains": CHAINS, "draws": DRAWS, "tune": WARM_UP, "progress_bar": False}
    return lambda seed: nutpie.sample(built, seed=seed + 1, **settings).posterior


def ordinary_regression(x: np.ndarray, y: np.ndarray) -> None:
    """The Normal linear model, on standardised predictors."""
    coefficients = numpyro.sample("coefficients", dist.Normal(0, 10).expand((x.shape[1] + 1,)))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1))
    numpyro.sample("y", dist.Normal(coefficients[0] + x @ coefficients[1:], sigma), obs=y)


def use_all_cores() -> None:
    """Give NumPyro a device for each chain, and double precision. Call it before JAX starts."""
    numpyro.set_host_device_count(CHAINS)
    numpyro.enable_x64()


if __name__ == "__main__":
    use_all_cores()
    predictors, response = boston_matrix(pd.read_csv(sys.argv[1]))
    run = MCMC(
        NUTS(ordinary_regression, dense_mass=True),
        num_warmup=WARM_UP,
        num_samples=DRAWS,
        num_chains=CHAINS,
        progress_bar=False,
    )
    run.run(jax.random.key(0), (predictors - predictors.mean(axis=0)) / predictors.std(axis=0), response)
    run.print_summary()
