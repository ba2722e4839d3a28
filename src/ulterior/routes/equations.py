"""The recursive logit model of route choice, as plain array code.

A traveller on link k turns into link a for the reward, or utility, r[k, a] = weights · features,
plus a standard Gumbel error, and looks ahead to the destination (Fosgerau, Frejinger and Karlström,
2013). That makes a route's probability proportional to exp(its total reward), among all routes
with the same ends: the maximum entropy model of Ziebart and others (2008).

Here `rewards` is a dense links × links array, with −inf where there is no turn, and every link can
reach the destination. Each function takes O(links³) time, so this is for reading and for testing.
`RouteModel` gives the same numbers from `engine`, which factors I − M once for all destinations.
"""

from collections.abc import Sequence

import numpy as np

from ulterior.core.types import Bools, Floats


def route_sums(rewards: Floats) -> Floats:
    """Return Z = I + M + M² + … = (I − M)⁻¹, where M = exp(r).

    Z[o, d] sums exp(reward) over every route from o to d, loops included. The series converges if
    the spectral radius of M is below 1.
    """
    return np.asarray(np.linalg.inv(np.eye(len(rewards)) - np.exp(rewards)))


def value_function(rewards: Floats, destination: int) -> Floats:
    """Return V(k) = log Z[k, d]: the logsum, or expected utility, of going on from each link.

    It solves the soft Bellman equation V(k) = log(Σ_a exp(r[k, a] + V(a)) + [k = d]), which is
    linear in exp(V). The last term is the choice to stop.
    """
    return np.log(route_sums(rewards)[:, destination])


def choice_probabilities(rewards: Floats, destination: int) -> Floats:
    """Return P[k, a] = exp(r[k, a] + V(a) − V(k)), the chance of turning from k into a.

    The destination's row falls short of 1 by the chance of stopping.
    """
    values = value_function(rewards, destination)
    return np.exp(rewards + values - values[:, None])


def log_probability(rewards: Floats, route: Sequence[int]) -> float:
    """Return log P(route | its ends) = Σ r − V(origin), as the other values cancel along it."""
    earned = rewards[route[:-1], route[1:]].sum()
    return float(earned - value_function(rewards, route[-1])[route[0]])


def link_flows(rewards: Floats, destination: int, demand: Floats) -> Floats:
    """Return each link's expected flow F = demand + Pᵀ F, given the demand that starts on each."""
    turning = choice_probabilities(rewards, destination)
    return np.asarray(np.linalg.solve(np.eye(len(rewards)) - turning.T, demand))


def gradient(features: Floats, weights: Floats, turns: Bools, route: Sequence[int]) -> Floats:
    """Return the gradient of `log_probability`: the route's features, less those expected.

    Args:
        features: Those of each turn, shape (links, links, weights).
        turns: Which turns exist, shape (links, links).
    """
    rewards, start = np.where(turns, features @ weights, -np.inf), np.eye(len(turns))[route[0]]
    turning = choice_probabilities(rewards, route[-1])
    flows = link_flows(rewards, route[-1], start)[:, None] * turning
    return np.asarray(features[route[:-1], route[1:]].sum(axis=0) - np.tensordot(flows, features))


def link_size(rewards: Floats, origin: int, destination: int) -> Floats:
    """Return each link's expected flow for one journey, Z[o, k] Z[k, d] / Z[o, d]; 0 on the last.

    It is large where many routes overlap, so a negative weight on it keeps like routes from being
    counted as if they were distinct. The `rewards` are fixed beforehand.
    """
    sums = route_sums(rewards)
    sizes = sums[origin] * sums[:, destination] / sums[origin, destination]
    return np.where(np.arange(len(sizes)) == destination, 0, sizes)


def nested_value_function(rewards: Floats, scales: Floats, destination: int) -> Floats:
    """Return the V for which V(k) = μ_k log(Σ_a exp((r[k, a] + V(a)) / μ_k) + [k = d]).

    This is the nested recursive logit (Mai, Fosgerau and Frejinger, 2015), whose errors on link k
    have the scale μ_k. It is not linear in exp(V), so the equation is iterated until it settles.
    """
    stopping = np.where(np.arange(len(scales)) == destination, 0, -np.inf)
    values, last = stopping, np.zeros(len(scales))
    while not np.allclose(values, last, rtol=0, atol=1e-14):
        options = np.column_stack([rewards + values, stopping]) / scales[:, None]
        values, last = scales * np.logaddexp.reduce(options, axis=1), values
    return values
