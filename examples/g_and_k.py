"""The g-and-k distribution has no density in closed form. Fit it from its simulator, with 10% outliers."""

from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist

import postbayes as pb

TRUTH = {"a": 3.0, "b": 1.0, "g": 1.0, "k": 0.5}


def simulate(key: jax.Array, p: dict) -> jax.Array:
    z = jax.random.normal(key)
    return p["a"] + p["b"] * (1 + 0.8 * jnp.tanh(p["g"] * z / 2)) * z * (1 + z**2) ** p["k"]


y = np.array(jax.vmap(simulate, (0, None))(jax.random.split(jax.random.key(0), 500), TRUTH))
y[:50] += np.tile([-50, 50], 25)

prior = {"a": dist.Normal(0, 10), "b": dist.LogNormal(0, 2), "g": dist.Normal(0, 3), "k": dist.HalfNormal(1)}
posterior = pb.fit(pb.Simulator(prior, simulate), y, pb.Robust(), draws=2000, seed=0)
print(posterior)

figure, axes = plt.subplots(1, 4, figsize=(9, 2.6), layout="constrained")
for panel, (name, truth) in zip(axes, TRUTH.items(), strict=True):
    panel.hist(posterior.draws[name], 30, density=True, label="posterior")
    panel.axvline(truth, color="black", label="truth")
    panel.set(xlabel=name, yticks=[])
axes[-1].legend(frameon=False, fontsize="small")
figure.suptitle("g-and-k from its simulator: 500 rows, of which 50 are outliers")
figure.savefig(Path(__file__).parent.parent / "docs" / "figures" / "g_and_k.png", dpi=110)
