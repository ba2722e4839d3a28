"""The equations against their definitions, and the engine against the equations."""

import numpy as np
import pytest
from routes.oracles import WITH_TURNS, Dense, random_network
from scipy.special import logsumexp

from ulterior.routes import Ends, RouteModel, Trips, equations

WEIGHTS, GOAL = np.array(list(WITH_TURNS.values())), 3
ROUTE = [0, 1, 2, GOAL]  # Along the ring.


@pytest.fixture(params=range(3))
def network(request):
    return random_network(request.param)


def arrays_of(network, weights=WEIGHTS):
    """Return the features, turns and rewards, in the order of `WITH_TURNS`."""
    turns = network.heads[:, None] == network.tails
    columns = network.link_attributes["length"], 1.0, network.tails[:, None] == network.heads
    features = np.stack(np.broadcast_arrays(*columns), axis=-1)
    return features, turns, np.where(turns, features @ weights, -np.inf)


def test_the_value_function_solves_the_soft_bellman_equation(network):
    rewards = arrays_of(network)[2]
    values = equations.value_function(rewards, GOAL)
    stopping = np.where(np.arange(len(values)) == GOAL, 0, -np.inf)
    np.testing.assert_allclose(np.logaddexp(logsumexp(rewards + values, axis=1), stopping), values)


def test_link_choices_multiply_to_the_probabilities_of_listed_routes(network):
    rewards = arrays_of(network)[2]
    turning = equations.choice_probabilities(rewards, GOAL)
    routes = Dense(network, WITH_TURNS, Ends(), 0, GOAL).routes(1e-4)
    assert sum(routes.values()) > 0.99
    for route, chance in routes.items():
        stepwise = turning[route[:-1], route[1:]].prod() * (1 - turning[GOAL].sum())
        assert stepwise == pytest.approx(chance)
        assert equations.log_probability(rewards, route) == pytest.approx(np.log(chance))


def test_the_gradient_matches_finite_differences(network):
    def value(weights):
        return equations.log_probability(arrays_of(network, weights)[2], ROUTE)

    features, turns, _ = arrays_of(network)
    expected = [(value(WEIGHTS + step) - value(WEIGHTS - step)) / 2e-6 for step in 1e-6 * np.eye(3)]
    found = equations.gradient(features, WEIGHTS, turns, ROUTE)
    np.testing.assert_allclose(found, expected, atol=1e-8)


def test_the_engine_gives_what_the_equations_do(network):
    features, turns, rewards = arrays_of(network)
    model, links = RouteModel.of(network, WITH_TURNS), np.arange(len(turns))
    found = model.flows(links, GOAL, 1.0 + links)
    values = equations.value_function(rewards, GOAL)
    np.testing.assert_allclose(found.pairs["expected_utility"], values, atol=1e-12)
    np.testing.assert_allclose(
        found.links["flow"], equations.link_flows(rewards, GOAL, 1.0 + links)
    )
    logs = model.log_probabilities(Trips.of(network, [ROUTE]))
    np.testing.assert_allclose(logs, equations.log_probability(rewards, ROUTE))
    expected = list(model.flows(ROUTE[0], GOAL).features.values())
    surplus = features[ROUTE[:-1], ROUTE[1:]].sum(axis=0) - expected
    np.testing.assert_allclose(surplus, equations.gradient(features, WEIGHTS, turns, ROUTE))
