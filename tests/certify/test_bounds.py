"""The bounds against values from a separate float64 implementation, and against identities between them."""

import math

import numpy as np
import pytest
from scipy import optimize, special, stats

from postbayes import ModelError, bounds

FAMILY = [
    bounds.seeger,
    bounds.mcallester,
    bounds.quadratic,
    bounds.thiemann,
    bounds.majority_vote,
    bounds.tandem,
]


def random_cases(count=60):
    rng = np.random.default_rng(0)
    for _ in range(count):
        yield rng.uniform(0, 0.4), rng.exponential(5), int(rng.integers(200, 10**5)), rng.uniform(0.001, 0.2)


@pytest.mark.parametrize(
    ("case", "rate", "expected"),
    [
        ((0.1, 5.0, 1000, 0.05), 1.0, (0.1531096282, 0.1779190512, 0.1628970472, 0.2242855142, 0.1619446976)),
        (
            (0.02, 50, 10000, 0.025),
            1.0,
            (0.03913527542, 0.074308009, 0.04235301034, 0.05179743936, 0.03962820279),
        ),
        (
            (0.0, 0.0, 100, 0.05),
            1.0,
            (0.05815507912, 0.1730818383, 0.1198292909, 0.1198292909, 0.04668895703),
        ),
        (
            (0.45, 5.0, 1000, 0.05),
            0.3,
            (0.5278658862, 0.5279190512, 0.5673849916, 0.9242855142, 0.5140879593),
        ),
    ],
)
@pytest.mark.quick
def test_reference_values(case, rate, expected):
    values = [bound(*case) for bound in FAMILY[:3]]
    values += [bounds.thiemann(*case, rate=1), bounds.catoni(*case, rate=rate)]
    assert values == pytest.approx(expected, abs=1e-8)


@pytest.mark.quick
def test_reference_values_of_the_other_bounds():
    risk = bounds.monte_carlo(0.05, 10000, 0.01)
    pairs = [
        (bounds.kl_inverse(0.1, 0.03), 0.1889029089),
        (risk, 0.05689186015),
        (bounds.seeger(risk, 20, 5000, 0.04), 0.0848353892),
        (bounds.split_kl([1, 0.97, 0.01], 2, 1000, 0.05, levels=[-1, 0, 1]), 0.01901021881),
        (bounds.unexpected_bernstein(0.1, 5, 1000, 0.05, mean_square=0.02, rate=0.5), 0.1237173518),
        (bounds.sub_gaussian(1.2, 5, 1000, 0.05, rate=0.1, scale=2), 1.479957323),
        (bounds.tandem(0.03, 2, 1000, 0.05), 0.2507553493),
        (bounds.majority_vote(0.1, 5, 1000, 0.05), 2 * 0.1531096282),
        (bounds.holdout(10, 200, 0.05), 0.08333515107),
    ]
    assert [value for value, _ in pairs] == pytest.approx([expected for _, expected in pairs], abs=1e-8)


def test_kl_inverse_at_its_edges():
    assert bounds.kl_inverse(0, 0.3) == pytest.approx(1 - math.exp(-0.3), abs=1e-15)
    assert bounds.kl_inverse(0.2, 0) == 0.2
    assert bounds.kl_inverse(1, 0.1) == bounds.kl_inverse(0.2, math.inf) == 1


def test_the_bounds_are_related_as_theory_says():
    for risk, kl, n, delta in random_cases():
        case = (risk, kl, n, delta)
        seeger = bounds.seeger(*case)
        assert risk < seeger <= min(bounds.mcallester(*case), bounds.quadratic(*case))
        assert bounds.thiemann(*case) == pytest.approx(bounds.quadratic(*case))
        assert bounds.split_kl([1, risk], *case[1:], levels=[0, 1]) == pytest.approx(seeger)
        best = optimize.minimize_scalar(
            lambda rate, case=(risk, kl, n, delta / (2 * n**0.5)): bounds.catoni(*case, rate=rate),
            bounds=(1e-3, 5),
        )
        assert best.fun == pytest.approx(seeger, abs=1e-6)


@pytest.mark.parametrize("bound", FAMILY)
def test_bounds_rise_with_risk_and_kl_and_fall_with_delta(bound):
    for risk, kl, n, delta in random_cases(20):
        value = bound(risk / 8, kl, n, delta)
        assert bound(risk / 7, kl, n, delta) > value > bound(risk / 8, kl, n, 2 * delta)
        assert bound(risk / 8, kl + 1, n, delta) > value
    assert bound(0.1, math.inf, 100, 0.05) == bound(0.9, 500, 100, 0.05) == 1


def test_the_gibbs_posterior_minimises_catoni():
    risks, n = np.array([0.1, 0.12, 0.2, 0.35, 0.5]), 200
    best = bounds.catoni_gibbs(special.logsumexp(-n * risks, b=0.2), n, 0.05, rate=1)
    assert best == pytest.approx(0.1830014012, abs=1e-8)
    for q in np.random.default_rng(0).dirichlet(np.full(5, 0.2), 100):
        assert bounds.catoni(q @ risks, special.rel_entr(q, 0.2).sum(), n, 0.05, rate=1) >= best


def test_picking_the_best_of_many_coins_is_paid_for_by_the_kl():
    errors = np.arange(101)
    least = -np.diff(stats.binom.sf(np.arange(-1, 101), 100, 0.5) ** 5000)

    def failure(kl):
        return least[[bounds.seeger(count / 100, kl, 100, 0.05) < 0.5 for count in errors]].sum()

    assert failure(math.log(5000)) == pytest.approx(0.000138, rel=0.01)
    assert failure(0) == pytest.approx(0.64, abs=0.005)


def test_holdout_inverts_the_binomial_tail():
    assert stats.binom.cdf(7, 90, bounds.holdout(7, 90, 0.01)) == pytest.approx(0.01)
    assert bounds.holdout(5, 5, 0.05) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bounds.seeger(12, 1, 100, 0.05), "mean, not the sum"),
        (lambda: bounds.seeger(math.nan, 1, 100, 0.05), "risk must"),
        (lambda: bounds.seeger(0.1, -1, 100, 0.05), "kl must"),
        (lambda: bounds.seeger(0.1, 1, 0.05, 0.05), "n must"),
        (lambda: bounds.seeger(0.1, 1, 100.5, 0.05), "whole"),
        (lambda: bounds.quadratic(0.1, 1, 100, 95), "0.05"),
        (lambda: bounds.thiemann(0.1, 1, 100, 0.05, rate=2), "rate must"),
        (lambda: bounds.catoni_gibbs(3, 100, 0.05, rate=1), "log_evidence"),
        (lambda: bounds.unexpected_bernstein(0.1, 1, 100, 0.05, mean_square=0.1, rate=1), "rate must"),
        (lambda: bounds.unexpected_bernstein(0.5, 1, 100, 0.05, mean_square=0.1, rate=0.5), "mean_square"),
        (lambda: bounds.split_kl([0.1, 0.8, 0.1], 1, 100, 0.05, levels=[-1, 0, 1]), "starts at 1"),
        (lambda: bounds.split_kl([1, 0.5], 1, 100, 0.05, levels=[1, 0]), "rising"),
        (lambda: bounds.split_kl(0.5, 1, 100, 0.05, levels=[0, 1]), "shares must be a list"),
        (lambda: bounds.holdout(11, 10, 0.05), "11 errors in 10"),
    ],
)
def test_invalid_arguments_are_refused(call, message):
    with pytest.raises(ModelError, match=message):
        call()
