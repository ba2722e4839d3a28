"""The vector `exp` and `log`, and the bit operations under them, against NumPy."""

import numpy as np
import pytest

import ulterior as ul
from ulterior.core.native import simd
from ulterior.core.native.jit import inner
from ulterior.plan.soft.finite import FiniteSweeps

TINY, HUGE = np.finfo(float).tiny, np.finfo(float).max
RNG = np.random.default_rng(0)


def by_vectors(function):
    @inner
    def apply(values):
        for at in range(0, len(values), simd.WIDTH):
            simd.store(values, at, function(simd.load(values, at)))

    def on_any_length(values):
        room = np.resize(np.array(values, float), simd.padded(len(values)))
        apply(room)
        return room[: len(values)]

    return on_any_length


def one_by_one(function):
    apply = inner(lambda value: function(value))
    return lambda values: np.array([apply(float(value)) for value in values])


exp, log = by_vectors(simd.exp), by_vectors(simd.log)


def test_exp_is_within_two_ulps():
    small = np.geomspace(1e-320, 1, 10_000)
    halfway = (np.arange(-1021, 1022) + 0.5) * np.log(2)
    x = np.concatenate([RNG.uniform(-708.7, 709.4, 200_000), small, -small, halfway])
    np.testing.assert_array_max_ulp(exp(x), np.exp(x), 2)


def test_exp_at_the_edges():
    assert exp([0.0, -0.0, 5e-324]).tolist() == [1, 1, 1]
    assert not exp([-708.8, -720, -746, -1e18, -HUGE, -np.inf]).any()
    assert (exp([709.5, 710, 1e18, HUGE, np.inf]) == np.inf).all()


def test_log_is_within_four_ulps():
    near_one = np.geomspace(1e-16, 0.5, 10_000)
    anywhere = 2 ** RNG.uniform(-1022, 1022, 100_000)
    powers = 2.0 ** np.arange(-1022, 1023)
    x = np.concatenate([anywhere, RNG.uniform(0.5, 9, 100_000), 1 + near_one, 1 - near_one, powers])
    np.testing.assert_array_max_ulp(log(x), np.log(x), 4)
    assert log([1.0]) == 0


def test_log_is_never_a_wrong_number_outside_its_range():
    assert np.isnan(log([0.0, -0.0, 5e-324, TINY / 2, -1, -np.inf, HUGE, np.inf])).all()


@pytest.mark.parametrize("function", [exp, log], ids=["exp", "log"])
def test_nan_stays_nan_and_keeps_to_its_lane(function):
    places = np.eye(simd.WIDTH, dtype=bool).ravel()
    found = function(np.where(places, np.nan, 2.0))
    np.testing.assert_array_equal(found, np.where(places, np.nan, function([2.0])))


@pytest.mark.parametrize("applied", [one_by_one, by_vectors])
def test_powers_of_two_and_exponents_are_exact(applied):
    two_to, exponent_of = applied(simd.two_to), applied(simd.exponent_of)
    powers = np.arange(-1022, 1024)
    np.testing.assert_array_equal(two_to(powers), np.ldexp(1.0, powers))
    assert two_to([-1023, -1e15, -np.inf, 1024]).tolist() == [0, 0, 0, np.inf]
    for mantissa in (1.0, -1.5, np.nextafter(2, 0)):
        np.testing.assert_array_equal(exponent_of(np.ldexp(mantissa, powers)), powers)
    assert exponent_of([0.0, TINY / 2]).tolist() == [-1023, -1023]


@pytest.mark.parametrize("pair", range(3))
def test_a_reward_of_nan_is_not_taken_for_an_unavailable_action(pair):
    sweeps = FiniteSweeps(ul.MDP(np.ones((1, 3, 1)), horizon=2), 2)
    assert sweeps.solve(np.where(np.arange(3) == pair, np.nan, 1.0)) is None
