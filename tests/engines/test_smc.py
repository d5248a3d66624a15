"""The particles under each kernel, against a Normal that lies far along the path."""

import numpy as np
import pytest

import postbayes as pb
from postbayes._engines import smc
from postbayes._engines.importance import Student

pytestmark = pytest.mark.quick

BASE = smc.Mixture([Student(np.zeros(2), np.eye(2), 5.0)], np.ones(1))


def particles_towards(log_density):
    def path(points):
        log_base = BASE.log_density(points)
        return log_base, log_density(points) - log_base

    rng = np.random.default_rng(0)
    return smc.Particles(BASE.draw(rng, 2000), path, rng)


@pytest.mark.parametrize("make_kernel", [smc.CrankNicolson, lambda: smc._JumpsAndWalks(BASE)])
def test_tempering_reaches_a_narrow_normal_and_leaves_impossible_points_behind(make_kernel):
    mean, sd = np.array([3.0, -1.0]), np.array([0.1, 0.2])
    particles = particles_towards(
        lambda points: np.where(points[:, 0] > 0, -np.sum(((points - mean) / sd) ** 2, axis=1) / 2, -np.inf)
    )

    assert particles.temper(make_kernel()) > 2

    # Four Monte Carlo errors, at an effective sample size of 1,000.
    np.testing.assert_allclose((particles.points.mean(axis=0) - mean) / sd, 0, atol=0.13)
    np.testing.assert_allclose(particles.points.std(axis=0), sd, rtol=0.09)


def test_a_target_that_is_zero_at_every_particle_is_an_error():
    with pytest.raises(pb.FitError, match="every starting particle"):
        particles_towards(lambda points: np.full(len(points), -np.inf)).temper(smc.CrankNicolson())
