"""A feature far from zero changes only the constant; and weights that the data leave open."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse
from worlds import expert, grid

import ulterior as ul
from ulterior import analyse

SHIFTS = [2e3, 5e6, 1e9]
NAMES = ["day", "z", "constant"]


def same_but_for_the_constant(shifted, plain, shift, at=0, constant=2):
    change = np.eye(len(plain.names))
    change[constant, at] = -shift
    assert (shifted.converged, shifted.undetermined) == (True, ())
    assert shifted.log_likelihood == pytest.approx(plain.log_likelihood, abs=1e-3)
    np.testing.assert_allclose(shifted.weights, change @ plain.weights, rtol=1e-4)
    errors = np.sqrt((change @ plain.covariance @ change.T).diagonal())
    np.testing.assert_allclose(shifted.std_errors, errors, rtol=5e-3)


def choices(shift, form=np.asarray, counted=False, **options):
    rng = np.random.default_rng(0)
    mdp, features = ul.MDP(rng.dirichlet(np.ones(12), (12, 2)), discount=0.9), np.zeros((12, 2, 3))
    features[:, 1] = np.column_stack([np.arange(12), rng.normal(size=12), np.ones(12)])
    log = ul.simulate(mdp, expert(mdp, features, [0.2, 1, -1]), 200, steps=20, seed=0)
    log = ul.Demonstrations(*zip(*log, strict=True), groups={"half": np.arange(200) % 2})
    features[:, 1, 0] += shift
    mdp = ul.count_mdp(log, discount=0.9) if counted else mdp
    return ul.maxent_irl(mdp, form(features.reshape(24, 3)), log, names=NAMES, **options)


@pytest.mark.parametrize("shift", SHIFTS)
@pytest.mark.parametrize(
    "how", [{}, {"form": sparse.csr_array}, {"counted": True}, {"errors": "robust"}], ids=str
)
def test_steps(shift, how):
    same_but_for_the_constant(choices(shift, **how), choices(0, **how), shift)


def test_a_shifted_feature_may_be_held_or_repeated():
    plain, shifted = (choices(shift, fixed={"day": 0.2}) for shift in (0, 1e9))
    np.testing.assert_allclose(shifted.weights, plain.weights - [0, 0, 2e8], rtol=1e-6)
    twice = choices(1e9)
    twice = twice.refit(features=np.c_[twice.features.matrix, twice.features.matrix[:, 0]])
    assert twice.unidentified == ("x0", "x3")
    assert twice.weights[1] == pytest.approx(choices(0).weights[1], rel=1e-5)


def test_every_question_has_the_same_answer():
    plain, shifted = choices(0), choices(1e9)
    for column in ("change", "high_95", "before_low_95"):
        found, right = (analyse.what_if(f, scale={"z": 2})[column][:3] for f in (shifted, plain))
        np.testing.assert_allclose(found, right, rtol=0.02)
    found, right = (analyse.bootstrap(f, 5).draws[:, :2] for f in (shifted, plain))
    np.testing.assert_allclose(found, right, rtol=1e-5)
    for vary in (None, "z", "constant"):
        found, right = (analyse.by_group(f, "half", vary) for f in (shifted, plain))
        assert found.log_likelihood == pytest.approx(right.log_likelihood, abs=1e-4)
        assert found.weights_of(0)["z"] == pytest.approx(right.weights_of(0)["z"], rel=1e-5)
    with pytest.raises(ul.InputError, match="Let both vary"):
        analyse.by_group(shifted, "half", "day")
    found, right = (analyse.latent_classes(f, vary="z", starts=1) for f in (shifted, plain))
    assert found.log_likelihood == pytest.approx(right.log_likelihood, abs=1e-2)


@pytest.mark.parametrize("discount", [0.9, 1.0])
def test_a_northing_beside_a_cost_for_each_step_that_the_goal_lacks(discount):
    mdp = ul.MDP(grid(4), discount=discount, terminal=15)
    features = np.column_stack([np.arange(16) // 4, np.arange(16) % 3 == 0, np.arange(16) < 15])
    log = ul.simulate(mdp, expert(mdp, features, [0.1, -0.5, -2]), 300, seed=0)
    plain, shifted = (ul.maxent_irl(mdp, features + np.array([c, 0, 0]), log) for c in (0, 1e9))
    same_but_for_the_constant(shifted, plain, 1e9 * discount)


@pytest.mark.parametrize("shift", SHIFTS)
@pytest.mark.parametrize("ends", ["link", "node"])
def test_routes(shift, ends):
    city, rng = ul.routes.generate_city(5, kept=1, seed=0), np.random.default_rng(0)
    north = rng.integers(5, size=len(city.links)) * 1.0

    def network(shift):
        return replace(city, link_attributes=city.link_attributes | {"north": north + shift})

    model = ul.routes.RouteModel.of(network(0), {"north": -0.2, "u_turn": -1, "constant": -1.5})
    routes = list(model.sample(*rng.integers(len(north), size=(2, 300)), seed=0))
    plain, shifted = (
        ul.routes.fit(ul.routes.Trips.of(network(c), routes), "north,u_turn,constant", origin=ends)
        for c in (0, shift)
    )
    same_but_for_the_constant(shifted, plain, shift)
    found, right = (analyse.bootstrap(f, 3).draws[:, :2] for f in (shifted, plain))
    np.testing.assert_allclose(found, right, rtol=1e-4)


def test_a_feature_for_each_state_fixes_only_differences_and_says_what_to_do():
    mdp = ul.MDP(grid(2), [0, 1, 2, -1], discount=0.9)
    log = ul.simulate(mdp, ul.soft_value_iteration(mdp).policy, 200, steps=20, seed=0)
    said = " ".join(ul.maxent_irl(mdp, np.eye(4), log).caveats())
    assert "only the differences" in said
    assert "--fix x0=0" in said
    assert "other weights" not in said
    held = ul.maxent_irl(mdp, np.eye(4), log, fixed={"x0": 0})
    assert (np.abs(held.weights - [0, 1, 2, -1])[1:] < 3 * held.std_errors[1:]).all()


@pytest.mark.parametrize("shift", SHIFTS)
def test_a_feature_beside_its_own_shifted_copy_is_unidentified(shift):
    plain = choices(0)
    matrix = plain.features.matrix
    fit = plain.refit(features=np.c_[matrix, matrix[:, 0] + shift * matrix[:, 2]])
    assert fit.unidentified == ("x0", "x2", "x3")
    assert fit.weights[1] == pytest.approx(plain.weights[1], rel=1e-5)
    with pytest.raises(ul.InputError, match="did not fix"):
        analyse.what_if(fit, scale={"x0": 2})


def test_tests_and_ratios_of_the_constant_keep_their_precision():
    plain, shifted = choices(0), choices(1e9)
    found, right = (analyse.by_group(f, "half", "constant").differences() for f in (shifted, plain))
    assert found == pytest.approx(right, rel=1e-3)
    found, right = (analyse.ratios(f, "day")["std_error"] for f in (shifted, plain))
    np.testing.assert_allclose(found, right, rtol=1e-3)


@pytest.mark.parametrize("ends", ["link", "node"])
def test_an_attribute_of_turns(ends):
    city, rng = ul.routes.generate_city(5, kept=1, seed=0), np.random.default_rng(0)
    delay = rng.integers(5, size=city.turns.shape[1]) * 1.0
    networks = [replace(city, turn_attributes={"delay": delay + c}) for c in (0, 1e6)]
    model = ul.routes.RouteModel.of(networks[0], {"delay": -0.2, "u_turn": -1, "constant": -1.5})
    routes = list(model.sample(*rng.integers(len(city.links), size=(2, 300)), seed=0))
    plain, shifted = (
        ul.routes.fit(ul.routes.Trips.of(each, routes), "delay,u_turn,constant", origin=ends)
        for each in networks
    )
    same_but_for_the_constant(shifted, plain, 1e6)
